"""Reading a rules file, and reporting everything that is wrong with it at once."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from watcher.invoker.sender import checked_url
from watcher.model.durations import seconds
from watcher.model.errors import ConfigError, suggestion
from watcher.model.events import EventType
from watcher.model.scope import KindScope, NamespaceScope, selector_text
from watcher.model.secrets import hide_urls
from watcher.model.selectors import LabelSelector
from watcher.model.text import printable
from watcher.rules import document
from watcher.rules.definitions import STDOUT, Destination, Rule, RulesFile, Secret
from watcher.rules.document import Node
from watcher.rules.expressions import Condition, ExpressionError, Template, shorten
from watcher.rules.field_selector import FieldSelector
from watcher.rules.signature import signing_key

T = TypeVar("T")

FILE_KEYS = ("$schema", "destinations", "rules")
DESTINATION_TYPES = ("slack", "webhook", "alertmanager")
DESTINATION_KEYS = (*DESTINATION_TYPES, "signing_secret")
RULE_KEYS = (
    *("name", "kind", "namespace", "label_selector", "field_selector"),
    *("events", "when", "for", "keep_firing_for", "message", "resolved", "to"),
)
MOST_RULES = 1000
MOST_DESTINATIONS = 100
# The states of one object's rules must fit in its memo.
MOST_STATE_RULES_FOR_A_KIND = 100

# No dot, since a name is part of an id, and Standard Webhooks allows none there.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_KIND = re.compile(r"[A-Za-z0-9./-]+")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LARGEST_SECRET = 8192


def load(path: Path, secrets: bool = True) -> RulesFile:
    """Raise ConfigError with every problem. Without `secrets`, no variable or secret file is read."""
    data = document.read(path)
    reader = _Reader(path, secrets)
    try:
        file = RulesFile(path, data, *reader.file(document.parse(data)))
    except document.Unreadable as error:
        reader.problems.append((error.line, error.problem))
    if reader.problems:
        problems = sorted(dict.fromkeys(reader.problems), key=lambda problem: problem[0])
        lines = [printable(hide_urls(f"{path}:{line}: {text.rstrip('.')}")) for line, text in problems]
        count = f"{len(lines)} problems" if len(lines) > 1 else "a problem"
        ended = (line if line.endswith("?") else f"{line}." for line in lines)
        raise ConfigError("\n".join((f"{printable(str(path))} has {count}:", *ended)))
    return file


class _Wrong(Exception):
    """A value is wrong. The text follows its key."""


class _Reader:
    def __init__(self, path: Path, secrets: bool) -> None:
        self.problems: list[tuple[int, str]] = []
        self._path = path
        self._secrets = secrets
        self._subject = ""

    def file(self, root: Node) -> tuple[tuple[Destination, ...], tuple[Rule, ...]]:
        if root.pairs is None:
            self._report(root, "the file must have the key `rules`. See `watcher rules example`")
            return (), ()
        values = self._mapping(root, FILE_KEYS)
        if "rules" not in values:
            self._report(root, "the key `rules` is missing. See `watcher rules example`")
        named = self._get(values, "destinations", self._named) or {}
        nodes = self._get(values, "rules", _rule_nodes) or []
        destinations = [self._destination(name, node) for name, node in named.items()]
        lines: dict[str, int] = {}
        counts = Counter[str]()
        rules = [self._rule(number, node, named, lines, counts) for number, node in enumerate(nodes, 1)]
        return tuple(filter(None, destinations)), tuple(filter(None, rules))

    def _report(self, node: Node, problem: str) -> None:
        self.problems.append((node.line, self._subject + problem))

    def _mapping(self, node: Node, known: Collection[str] | None) -> dict[str, Node]:
        values: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, value in node.pairs or ():
            name = key.text or ""
            if name in values:
                first = f"first on line {lines[name]}"
                self._report(key, f"the key {_quote(name)} is repeated ({first}). Keep one of them")
            elif known is not None and name not in known:
                cure = suggestion(name[:100], known) or f" The keys are {', '.join(known)}"
                self._report(key, f"unknown key {_quote(name)}.{cure}")
            else:
                values[name], lines[name] = value, key.line
        return values

    def _get(self, values: dict[str, Node], key: str, read: Callable[[Node], T]) -> T | None:
        if key not in values:
            return None
        node = values[key]
        try:
            if any(part.tagged for part in (node, *(node.items or ()))):
                raise _Wrong("begins with `!`, which YAML takes for a tag. Put the value in quotes")
            return read(node)
        except _Wrong as error:
            self._report(node, f"`{key}` {error}")
        except ExpressionError as error:
            self._report(node, f"`{key}` does not compile: {error}")
        except ConfigError as error:
            self._report(node, " ".join(str(error).replace(f"option {key!r}", f"`{key}`").split()))
        return None

    # Destinations.

    def _named(self, node: Node) -> dict[str, Node]:
        if node.pairs is None and not node.is_null:
            raise _Wrong("must give each a name, as in `oncall: {slack: {env: SLACK_URL}}`")
        if len(node.pairs or ()) > MOST_DESTINATIONS:
            raise _Wrong(f"has more than the limit of {MOST_DESTINATIONS}. Split the file")
        return self._mapping(node, None)

    def _destination(self, name: str, node: Node) -> Destination | None:
        self._subject = f"destination {_quote(name)}: "
        if not _NAME.fullmatch(name):
            self._report(node, "its name must be up to 63 letters, digits, `-` and `_`")
        values = self._mapping(node, DESTINATION_KEYS)
        types = [type for type in DESTINATION_TYPES if type in values]
        if len(types) != 1:
            self._report(node, f"it needs exactly one of {', '.join(DESTINATION_TYPES)}, with a URL")
            return None
        if "signing_secret" in values and types != ["webhook"]:
            self._report(values["signing_secret"], "only a webhook is signed. Remove `signing_secret`")
        url = self._get(values, types[0], partial(self._secret, _check_url))
        key = self._get(values, "signing_secret", partial(self._secret, _check_key))
        return Destination(name, types[0], url, key) if url else None

    def _secret(self, check: Callable[[str, str], None], node: Node) -> Secret:
        if node.text is not None:
            check(node.text.strip(), "")
            return Secret(node.line, node.text.strip())
        source = self._mapping(node, ("env", "file"))
        if len(source) != 1 or not (name := next(iter(source.values())).text):
            raise _Wrong("must be text, {env: NAME} or {file: PATH}")
        if "env" in source and not _VARIABLE.fullmatch(name):
            raise _Wrong("needs the name of a variable after `env`, with no `$`, as in {env: SLACK_URL}")
        value = ""
        if self._secrets:
            value = _read_variable(name) if "env" in source else _read_file(self._path.parent, name)
            check(value, f" (from {name})")
        return Secret(node.line, value, env=name) if "env" in source else Secret(node.line, value, file=name)

    # Rules.

    def _rule(
        self, number: int, node: Node, named: Collection[str], lines: dict[str, int], counts: Counter[str]
    ) -> Rule | None:
        given = next((value.text for key, value in node.pairs or () if key.text == "name"), None)
        self._subject = f"rule {_quote(given) if given else number}: "
        if node.pairs is None:
            self._report(node, "it must be a mapping with `name`, `kind` and `when`")
            return None
        values = self._mapping(node, RULE_KEYS)
        is_change = "events" in values
        for key, example in (("name", "pod-pending"), ("kind", "Pod")):
            if key not in values:
                self._report(node, f"`{key}` is missing. Add it, as in `{key}: {example}`")
        if "when" not in values and not is_change:
            self._report(node, "it needs `when` to describe a state, or `events` to describe a change")
        for key in ("for", "keep_firing_for", "resolved"):
            if key in values and is_change:
                self._report(values[key], f"`{key}` is for a state. Remove either `{key}` or `events`")
        get = partial(self._get, values)
        name, kinds = get("name", _name), self._get(values, "kind", _kinds)
        if name in lines:
            self._report(values["name"], f"the rule on line {lines[name]} has this name too. Rename one")
        elif name:
            lines[name] = node.line
        rule = Rule(
            name or "",
            kinds or KindScope((), (), ()),
            self._get(values, "namespace", _namespaces),
            self._get(values, "label_selector", partial(self._selector, LabelSelector)) or "",
            self._get(values, "field_selector", partial(self._selector, FieldSelector)) or "",
            self._get(values, "events", _events),
            self._get(values, "when", lambda n: Condition(_text(n), is_change)),
            self._get(values, "for", _duration) or 0.0,
            self._get(values, "keep_firing_for", _duration) or 0.0,
            self._get(values, "message", lambda n: Template(_text(n), is_change)),
            self._get(values, "resolved", lambda n: Template(_text(n), is_change)),
            self._get(values, "to", partial(self._to, named)) or (STDOUT,),
        )
        for kind in () if is_change else rule.watched_kinds:
            counts[kind] += 1
            if counts[kind] == MOST_STATE_RULES_FOR_A_KIND + 1:
                limit = f"the limit of {MOST_STATE_RULES_FOR_A_KIND} state rules"
                self._report(node, f"{kind} has more than {limit}. Move some to another file")
        return rule

    def _selector(self, check: Callable[[str], object], node: Node) -> str:
        if node.pairs is None:
            text = _text(node).strip()
        else:
            pairs = {key: value.text or "" for key, value in self._mapping(node, None).items()}
            is_plain = all(value.text is not None for _, value in node.pairs)
            if not is_plain or any(re.search(r"[,=!]", key + value) for key, value in pairs.items()):
                raise _Wrong("must be text, or a mapping to plain values, as in {app: web}")
            text = selector_text(pairs)
        try:
            check(text)
        except ValueError as expected:
            raise _Wrong(f"must be {expected}; got {_quote(text)}") from None
        return text

    def _to(self, named: Collection[str], node: Node) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(_texts(node)))
        for name in names:
            if name not in named:
                cure = suggestion(name[:100], named) or " Add it under `destinations`"
                self._report(node, f"unknown destination {_quote(name)}.{cure}")
        return names


def _quote(text: str) -> str:
    return f"`{shorten(hide_urls(text), 70)}`"


def _rule_nodes(node: Node) -> list[Node]:
    if node.items is None:
        raise _Wrong("must be a list. Begin each rule with `- name:`, or write [] for none")
    if len(node.items) > MOST_RULES:
        raise _Wrong(f"has more than the limit of {MOST_RULES:,}. Split the file")
    return node.items


def _text(node: Node) -> str:
    if node.text is None and not node.is_null:
        raise _Wrong("must be text. Put quotes around a value that begins with { or [, or has `: `")
    if not node.text or not node.text.strip():
        raise _Wrong("is empty. Give it a value, or remove it")
    return node.text


def _texts(node: Node) -> list[str]:
    if node.items == []:
        raise _Wrong("is an empty list. Give it a value, or remove it")
    return [part.strip() for item in node.items or [node] for part in _text(item).split(",")]


def _name(node: Node) -> str:
    if not _NAME.fullmatch(name := _text(node)):
        raise _Wrong("must be up to 63 letters, digits, `-` and `_`, as in pod-pending")
    return name


def _kinds(node: Node) -> KindScope:
    kinds = KindScope.parse(_texts(node))
    for name in kinds.names:
        if not _KIND.fullmatch(name):
            raise _Wrong(f"must be a name in ASCII letters, such as Pod or jobs.batch; got {_quote(name)}")
    return kinds


def _namespaces(node: Node) -> NamespaceScope:
    return NamespaceScope.parse(_texts(node))


def _events(node: Node) -> frozenset[EventType]:
    valid, names = [type.value for type in EventType], _texts(node)
    for name in names:
        if name not in valid:
            raise _Wrong(f"takes {', '.join(valid)}; got {_quote(name)}.{suggestion(name.lower(), valid)}")
    return frozenset(map(EventType, names))


def _duration(node: Node) -> float:
    text = _text(node).strip()
    try:
        return seconds(text)
    except ValueError:
        raise _Wrong(f"is not a duration: {_quote(text)}. Write it as 30s, 5m or 1h30m") from None


def _read_variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise _Wrong(f"needs the variable {name}, which is not set. Set it where the rules run")
    return value


def _read_file(directory: Path, name: str) -> str:
    try:
        with (directory / name).open(encoding="utf-8-sig", errors="replace") as file:
            value = file.read(_LARGEST_SECRET + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it is not a path"
        raise _Wrong(f"cannot read {name}: {cause}. Put the secret there, or correct the path") from None
    if len(value) > _LARGEST_SECRET:
        raise _Wrong(f"cannot read {name}: it is longer than any secret. Correct the path")
    return value.strip()


def _check_url(value: str, source: str) -> None:
    try:
        checked_url("", value)
    except ConfigError:
        cure = "" if source else ", {env: NAME} or {file: PATH}"
        raise _Wrong(f"must be a URL that begins with http or https{source}{cure}") from None


def _check_key(value: str, source: str) -> None:
    try:
        signing_key(value)
    except ValueError:
        raise _Wrong(
            f"must be whsec_ and then base64{source}. Make one with: echo whsec_$(openssl rand -base64 32)"
        ) from None
