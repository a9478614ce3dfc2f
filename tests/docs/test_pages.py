"""Every block of code, command, path and link on every page. A new page needs no entry here."""

import configparser
import json
import re
import sys
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
import yaml
from psycopg.errors import UndefinedTable

from tests.support.manual import PAGES, ROOT, examples, tokens
from tests.support.python_blocks import check_python, definitions
from tests.support.shell_lines import check_line, check_path, check_script
from watcher import ConfigError
from watcher.cli.app import commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
COMMAND = re.compile(r"(\w+=\S+ )*(\S*/)?(watcher|make|python3?|pytest|pip|kubectl) ")
DOCKER = {"ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "LABEL", "RUN", "USER", "WORKDIR"}


@pytest.fixture(scope="module")
def importable_examples(tmp_path_factory):
    directory, written = tmp_path_factory.mktemp("examples"), examples()
    for name, code in written.items():
        (directory / name).write_text(definitions(code))
    yield directory
    for name in written:
        sys.modules.pop(Path(name).stem, None)


@pytest.fixture
def check_code(importable_examples, control_plane_programs, monkeypatch, request):
    monkeypatch.chdir(importable_examples)
    monkeypatch.syspath_prepend(importable_examples)
    kubectl = control_plane_programs["kube-apiserver"].with_name("kubectl")
    kubectl = kubectl if kubectl.exists() else control_plane_programs["kubectl"]

    def check_output(text):
        for line in text.replace("\\\n", "").splitlines():
            if line.startswith("$ ") or COMMAND.match(line):
                check_line(line.removeprefix("$ "), kubectl)

    def check_sql(text):
        # A query may be about a table that another block makes.
        with suppress(UndefinedTable):
            request.getfixturevalue("postgres").execute(text)

    checks = {
        "python": check_python,
        **dict.fromkeys(("sh", "bash"), lambda script: check_script(script, kubectl)),
        **dict.fromkeys(("text", "console"), check_output),
        "yaml": check_yaml,
        "json": json.loads,
        "toml": tomllib.loads,
        "sql": check_sql,
        "ini": check_ini,
        "dockerfile": check_dockerfile,
    }

    def check(page):
        for token in tokens(page):
            try:
                if token.type in ("fence", "code_block"):
                    assert token.info in checks, f"fence the block as one of {', '.join(checks)}"
                    checks[token.info](token.content)
                elif token.type == "code_inline":
                    check_path(token.content)
                    if COMMAND.match(token.content):
                        check_line(token.content, kubectl, whole=False)
            except Exception as error:
                error.add_note(f"in {page.name}:\n{token.content}")
                raise

    return check


def check_yaml(text):
    for document in yaml.safe_load_all(text):
        if isinstance(document, dict) and "rules" in document and "apiVersion" not in document:
            Path("block.yaml").write_text(text)
            commands.main(["rules", "check", "--no-secrets", "block.yaml"], standalone_mode=False)


def check_ini(text):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read_string(text)
    for value in (value for section in parser.values() for value in section.values()):
        if COMMAND.match(value):
            check_line(value)


def check_dockerfile(text):
    for instruction, rest in re.findall(r"^([^#\s]+) *(.*)", text.replace("\\\n", ""), re.MULTILINE):
        assert instruction in DOCKER
        if instruction == "RUN":
            check_script(rest)
        elif rest.startswith("["):
            json.loads(rest)


def anchors(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    found, seen, stream = set(), Counter(), tokens(page)
    for token in stream:
        if token.type == "heading_open":
            parts = (part.content for part in next(stream).children if part.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w -]", "", "".join(parts)).lower().replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def links(page):
    for token in tokens(page):
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href", token.attrs.get("src"))
        elif token.type in ("html_inline", "html_block"):
            yield from re.findall(r"""(?:href|src)=["']([^"']*)""", token.content)
        elif token.type == "text":
            assert not re.search(r"\]\(|\]\[", token.content), f"this is not shown as a link: {token.content}"


def check_links(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            assert url.scheme in ("https", "http") and re.fullmatch(r"[\w-]+(\.[\w-]+)+", url.hostname), link
            continue
        path = page.parent / unquote(url.path) if url.path else page
        assert link and not link.startswith("/") and path.exists(), f"{link!r} leads nowhere"
        assert not url.fragment or unquote(url.fragment) in anchors(path), f"{link} has no such heading"


@each_page
def test_all_code_and_commands_are_sound(page, check_code):
    check_code(page)


@each_page
def test_every_link_leads_somewhere(page):
    check_links(page)


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - linked - {ROOT / "README.md"} == set()


WATCHER = "```python\nfrom watcher import Watcher\nclass W(Watcher):\n  kind = 'Pod'\n  {}\n```"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```\nunlabelled\n```", "fence the block"),
        ("```sh\necho 'open\n```", "EOF"),
        ("```sh\ntrue | watcher run x --jornal a.db > log\n```", "--jornal"),
        ("```sh\nwatcher journal migrate\n```", "journal"),
        ("```sh\nwatcher run handlers.pod_loger\n```", "pod_loger"),
        ("```sh\nA=b python -m watcher.run handlers.pod_logger --set retry=1\n```", "no option 'retry'"),
        ("```sh\nkubectl run web --imag=nginx\n```", "--imag"),
        ("```text\n$ watcher journal stats\n```", "no command 'stats'"),
        ("```ini\n[Service]\nExecStart=/opt/bin/watcher rnu\n```", "no command 'rnu'"),
        ("```dockerfile\nRUN pip install '/src[postgress]'\n```", "no such extra"),
        ("Use `watcher pending list --wide`.", "--wide"),
        ("| a |\n|---|\n| `make dmeo` |", "no target dmeo"),
        ('`make simulate ARGS="--sead 1"`', "no flag --sead"),
        ('`make test ARGS="tests/test_imports.py::test_gone"`', "there is no tests"),
        ("See `watch/gone.py`.", "there is no watch"),
        ("```python\nif True\n```", "expected ':'"),
        ("```python\nfrom watcher import Gone\n```", "cannot import"),
        (WATCHER.format("workers = 'many'"), "workers"),
        (WATCHER.format("namespce = 'a'"), "namespce"),
        (WATCHER.format("def handle_event(self, obj): pass"), "handle_event"),
        (WATCHER.format("def init(self, arg): self.cluster.fetch()"), "no self.cluster.fetch"),
        ("```yaml\na: [\n```", "while parsing"),
        ("```yaml\nrules: [{name: a, kind: Pod, when: 'object.('}]\n```", "when"),
        ("```json\n{a}\n```", "Expecting"),
        ("[a](gone.md)", "leads nowhere"),
        ('<img src="gone.svg">', "leads nowhere"),
        ("[a](#comment)\n```sh\n# comment\n```", "no such heading"),
        ("[a][undefined]", "not shown as a link"),
        ("[a](htps://example.com)", "htps"),
    ],
)
def test_each_kind_of_mistake_is_caught(text, complaint, check_code, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    faults = (AssertionError, ConfigError, ImportError, SyntaxError, ValueError)
    with pytest.raises((*faults, click.UsageError, yaml.YAMLError)) as caught:
        check_code(page)
        check_links(page)
    assert complaint in str(caught.value)
