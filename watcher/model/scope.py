"""Which kinds and namespaces the options `kind` and `namespace` stand for."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import ClassVar

import msgspec

from watcher.model.errors import ConfigError
from watcher.model.observations import Resource
from watcher.model.options import wrong_value
from watcher.model.selectors import LabelSelector, label_meaning

DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")

# Secrets must not be read by accident, and the others change all the time without saying anything new.
NEVER_MATCHED = frozenset({"secrets", "events", "events.events.k8s.io", "leases.coordination.k8s.io"})

_SELECTOR = "selector="
_KIND_PATTERN = re.compile(r"[-a-z0-9.*?]{1,320}")
_NAMESPACE_PATTERN = re.compile(r"[-a-z0-9*?]{1,126}")


def selector_text(selector: str | Mapping[str, str] | None) -> str:
    if isinstance(selector, Mapping):
        return ",".join(f"{key}={value}" for key, value in sorted(selector.items()))
    return (selector or "").strip()


def namespaces_meaning(terms: Sequence[str]) -> object:
    """Return a value that is equal for two spellings of the same `NamespaceScope.terms`."""
    return {label_meaning(t.removeprefix(_SELECTOR)) if t.startswith(_SELECTOR) else t for t in terms}


@dataclass(frozen=True, init=False)
class Namespaces:
    """A value for `namespace`: the namespaces whose labels match, as in `Namespaces(selector="env=prod")`.

    With `names`, which may be patterns and exclusions, a namespace must match those too.
    """

    names: tuple[str, ...]
    selector: str

    def __init__(self, *names: str, selector: str | Mapping[str, str]) -> None:
        if not isinstance(selector, str | Mapping) or not all(isinstance(name, str) for name in names):
            raise ConfigError('Namespaces takes text, as in Namespaces("team-*", selector="env=prod").')
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "selector", selector_text(selector))

    def __str__(self) -> str:
        """Return it as `--namespace` and `--set namespace=` take it."""
        return ",".join((*self.names, _SELECTOR + self.selector))


class _Terms(msgspec.Struct, frozen=True):
    """A name counts whatever the exclusions say, since those only narrow the patterns."""

    option: ClassVar[str]

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    exclusions: tuple[str, ...]

    @property
    def terms(self) -> tuple[str, ...]:
        return (*self.names, *self.patterns, *(f"!{term}" for term in self.exclusions))

    def _refuse_exclusions_alone(self) -> None:
        if not self.names and not self.patterns:
            given = ",".join(self.terms)
            raise ConfigError(
                f"option {self.option!r} only leaves things out: {given!r}.\n"
                f"Say what to leave them out of, as in '*,{given}'."
            )


class KindScope(_Terms, frozen=True):
    option = "kind"

    @classmethod
    def parse(cls, value: str | Sequence[str]) -> "KindScope":
        terms = _split(value)
        if not terms or not all(term and term.isprintable() for term in terms):
            raise wrong_value("kind", "printable text that is not empty, or a list of such", value)
        names, patterns, exclusions = _sort(terms)
        for term in (*patterns, *exclusions):
            if not _KIND_PATTERN.fullmatch(term.lower()):
                expected = "a kind, a pattern such as '*.example.com', or '!' and one of those"
                raise wrong_value("kind", expected, f"!{term}" if term in exclusions else term)
        scope = cls(names, tuple(map(str.lower, patterns)), tuple(map(str.lower, exclusions)))
        scope._refuse_exclusions_alone()
        return scope

    @property
    def several(self) -> bool:
        """Whether it is anything but one named kind."""
        return len(self.names) > 1 or bool(self.patterns)

    def matches(self, resource: Resource, namespaced_only: bool) -> bool:
        """Whether a pattern takes this kind."""
        return (
            str(resource) not in NEVER_MATCHED
            and (resource.namespaced or not namespaced_only)
            and any(is_called(resource, pattern) for pattern in self.patterns)
            and not any(is_called(resource, pattern) for pattern in self.exclusions)
        )


def is_called(resource: Resource, pattern: str) -> bool:
    """Compare with the plural and the kind, each with its group or, if the pattern has none, without."""
    words = (resource.plural, resource.kind.lower())
    if "." in pattern:
        return any(fnmatchcase(f"{word}.{resource.group}", pattern) for word in words)
    return any(fnmatchcase(word, pattern) for word in words)


class NamespaceScope(_Terms, frozen=True, dict=True):
    option = "namespace"

    selector: str = ""

    @classmethod
    def parse(cls, value: str | Sequence[str] | Namespaces) -> "NamespaceScope":
        selector: str | None = None
        if isinstance(value, Namespaces):
            terms, selector = _split(value.names), value.selector
        elif isinstance(value, str) and (parts := re.fullmatch(rf"(?:(.*?),)?\s*{_SELECTOR}(.*)", value)):
            terms, selector = _split(parts[1] or ()), parts[2].strip()
        else:
            terms = _split(value)
        names, patterns, exclusions = _sort(terms)
        if not all(map(DNS_LABEL.fullmatch, names)) or (not terms and selector is None):
            expected = "a namespace's name, a list of them, a pattern such as 'team-*', or None for all"
            raise wrong_value("namespace", expected, value)
        for term in (*patterns, *exclusions):
            if not _NAMESPACE_PATTERN.fullmatch(term):
                expected = "a name, a pattern such as 'team-*', or '!' and one of those"
                raise wrong_value("namespace", expected, f"!{term}" if term in exclusions else term)
        if selector is not None:
            try:
                LabelSelector(selector or ",")
            except ValueError as error:
                raise ConfigError(
                    f"the namespace selector must be {error}; got {selector[:100]!r}."
                ) from None
        scope = cls(
            names, patterns if names or patterns or not selector else ("*",), exclusions, selector or ""
        )
        scope._refuse_exclusions_alone()
        return scope

    @property
    def is_filter(self) -> bool:
        """Whether it takes one watch of all namespaces, and not one for each name."""
        return bool(self.patterns or self.selector)

    @property
    def terms(self) -> tuple[str, ...]:
        return (*super().terms, *([_SELECTOR + self.selector] if self.selector else []))

    def allows_name(self, name: str) -> bool:
        return name in self.names or (
            any(fnmatchcase(name, pattern) for pattern in self.patterns)
            and not any(fnmatchcase(name, pattern) for pattern in self.exclusions)
        )

    def includes(self, name: str, labels: Mapping[str, str] | None) -> bool:
        return self.allows_name(name) and self._labels.matches(labels)

    @cached_property
    def _labels(self) -> LabelSelector:
        return LabelSelector(self.selector)


def _split(value: str | Sequence[str]) -> list[str]:
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(msgspec.DecodeError):
            value = msgspec.json.decode(value, type=list[str])
    return [
        term.strip() for text in ([value] if isinstance(value, str) else value) for term in text.split(",")
    ]


def _sort(terms: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Return the names, the patterns and the exclusions. A stray bracket makes a malformed pattern."""
    unique = sorted(set(terms))
    included = [term for term in unique if not term.startswith("!")]
    patterns = tuple(term for term in included if re.search(r"[*?!\[\]]", term))
    names = tuple(term for term in included if term not in patterns)
    return names, patterns, tuple(term[1:] for term in unique if term.startswith("!"))
