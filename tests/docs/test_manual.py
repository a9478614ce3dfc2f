import dataclasses
import re
import shlex

import click
import pytest

import watcher
import watcher.testing
from tests.support.manual import PAGES, ROOT, blocks, write_examples
from watcher.cli.app import commands
from watcher.model.options import declared

REFERENCE = (ROOT / "docs" / "reference.md").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def leaves(command, words):
    if not isinstance(command, click.Group):
        yield words, command
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        yield from leaves(command.get_command(context, name), (*words, name))


COMMANDS = dict(leaves(commands, ("watcher",)))


def test_the_reference_has_every_option_and_no_other():
    tables = REFERENCE[REFERENCE.index("## Options") : REFERENCE.index("## Names")]
    assert set(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE)) == set(declared(watcher.FunctionInvoker))


def test_the_reference_has_every_public_name():
    fields = [
        field.name for cls in (watcher.Status, watcher.SupervisorStatus) for field in dataclasses.fields(cls)
    ]
    names = [*watcher.__all__, *watcher.testing.__all__, *fields]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_reference_has_every_command_with_its_flags(words):
    (row,) = re.findall(rf"^\| `{' '.join(words)}\b.*", REFERENCE, re.MULTILINE)
    shared = REFERENCE[REFERENCE.index("### Shared flags") :]
    flags = [max(param.opts, key=len) for param in COMMANDS[words].params if isinstance(param, click.Option)]
    assert [flag for flag in flags if f"`{flag}" not in row + shared] == []
    known = {flag for param in COMMANDS[words].params for flag in param.opts}
    assert set(re.findall(r"`(--[a-z-]+)`", row)) <= known


def test_every_command_in_the_manual_parses():
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    parsed = 0
    for line in lines:
        line = re.sub(r"^(\w+=\S+ )*", "", re.split(" [|>&]", line)[0])
        typed = shlex.split(line.replace("python -m watcher.run", "watcher run"), comments=True)
        if typed[:1] == ["watcher"]:
            (words,) = [words for words in COMMANDS if tuple(typed[: len(words)]) == words]
            COMMANDS[words].make_context(line, typed[len(words) :])
            parsed += 1
    assert parsed > 10


@each_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_annotated_examples_pass_strict_mypy_and_the_rest_compile(tmp_path, python):
    examples = write_examples(tmp_path)
    for example in examples:
        compile(example.read_text(), example.name, "exec")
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
