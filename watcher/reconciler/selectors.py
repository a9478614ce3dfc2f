"""Label selectors, as `kubectl -l` takes them. Pure."""

import functools
import re
from collections.abc import Callable, Mapping

Labels = Mapping[str, str]

_KEY = r"\s*([\w./-]+)\s*"
_EXISTS = re.compile(rf"\s*(!?){_KEY}")
_EQUALS = re.compile(rf"{_KEY}(==?|!=)\s*([\w.-]*)\s*")
_IN = re.compile(rf"{_KEY}\s(in|notin)\s*\(([\w\s.,-]*)\)\s*")
_COMPARES = re.compile(rf"{_KEY}([<>])\s*(\d+)\s*")


@functools.lru_cache(maxsize=1024)
def matcher(selector: str) -> Callable[[Labels], bool]:
    """Raise ValueError for text that is no selector. An empty one matches everything."""
    terms = re.split(r",(?![^()]*\))", selector) if selector.strip() else ()
    tests = list(map(_test, terms))
    return lambda labels: all(test(labels) for test in tests)


def _test(term: str) -> Callable[[Labels], bool]:
    if found := _EXISTS.fullmatch(term):
        negated, key = found.groups()
        return lambda labels: (key in labels) != bool(negated)
    if found := _EQUALS.fullmatch(term) or _IN.fullmatch(term):
        key, operator, listed = found.groups()
        values = {value.strip() for value in listed.split(",")}
        return lambda labels: (labels.get(key) in values) != (operator in ("!=", "notin"))
    if found := _COMPARES.fullmatch(term):
        key, operator, limit = found.groups()
        sign = 1 if operator == ">" else -1
        return lambda labels: labels.get(key, "").isdecimal() and sign * (int(labels[key]) - int(limit)) > 0
    raise ValueError(f"{term!r} is not a label selector, such as env=prod, !canary or tier in (web,api)")
