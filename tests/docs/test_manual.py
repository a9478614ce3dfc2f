import dataclasses
import re

import click
import pytest

import watcher
import watcher.testing
from tests.support.manual import ROOT, write_examples
from tests.support.shell_lines import all_commands
from watcher.model.options import declared

REFERENCE = (ROOT / "docs" / "reference.md").read_text()
COMMANDS = {words: command for words, command in all_commands() if not isinstance(command, click.Group)}


def test_the_reference_has_every_option_and_no_other():
    tables = REFERENCE[REFERENCE.index("## Options") : REFERENCE.index("## Names")]
    classes = (watcher.BatchWatcher, watcher.Reconciler, watcher.FunctionInvoker)
    options = {name for cls in classes for name in declared(cls)}
    assert set(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE)) == options


def test_the_reference_has_every_public_name():
    fields = [
        field.name for cls in (watcher.Status, watcher.SupervisorStatus) for field in dataclasses.fields(cls)
    ]
    names = [*watcher.__all__, *watcher.testing.__all__, *fields]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_reference_has_every_command_with_its_flags(words):
    (row,) = re.findall(rf"^\| `{' '.join(words)}\b.*", REFERENCE, re.MULTILINE)
    shared = REFERENCE[REFERENCE.index("### Shared flags") : REFERENCE.index("## Environment variables")]
    flags = [max(param.opts, key=len) for param in COMMANDS[words].params if isinstance(param, click.Option)]
    assert [flag for flag in flags if f"`{flag}" not in row + shared] == []
    known = {flag for param in COMMANDS[words].params for flag in param.opts}
    assert set(re.findall(r"`(--[a-z-]+)`", row)) <= known


def test_the_reference_has_every_variable_that_the_code_names():
    code = "".join(file.read_text() for file in (ROOT / "watcher").rglob("*.py"))
    variables = set(re.findall(r'environ\.get\("(\w+)"', code)) - {"PATH"}
    assert variables and [name for name in variables if f"`{name}`" not in REFERENCE] == []


def test_the_page_for_on_call_has_every_alert_and_no_other():
    shipped = re.findall(r"- alert: (\w+)", (ROOT / "docs" / "monitoring.md").read_text())
    covered = re.findall(r"`(Watcher[A-Z]\w+)`", (ROOT / "docs" / "on-call.md").read_text())
    assert shipped and set(covered) == set(shipped)


def test_annotated_examples_pass_strict_mypy(tmp_path, python):
    examples = write_examples(tmp_path)
    annotated = [example for example in examples if " -> " in example.read_text()]
    assert len(annotated) >= 5
    checker = python(
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        *annotated,
        "embedded.py",
        cwd=tmp_path,
        env={"MYPYPATH": str(ROOT)},
    )
    assert checker.wait(150) == 0, checker.output
