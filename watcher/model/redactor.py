"""Finding secret values in a text, however they were quoted or cut. Pure, and linear in text and values.

A value is known by its pieces: the hash of each run of 12 characters, or of the whole if it is shorter. A
window slides over the text, and whatever a known piece covers is hidden. Quoting is undone in the text, one
layer at a time, so no value needs a spelling for each language.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

HIDDEN = "[hidden]"

Span = tuple[int, int]
Finder = Callable[[str], Iterable[Span]]
"""Gives the stretches to hide, in a text whose blanks have been made single spaces."""

_PIECE = 12
# Beyond these, a value's pieces lie end to end and do not overlap, which takes a twelfth of the memory.
_LONGEST_DENSE_VALUE = 2048
_MOST_DENSE_PIECES = 100_000
# Such as the repr of an error, in which Go has quoted JSON that holds JSON.
_DEEPEST_QUOTING = 4

# Errors are put on one line, and made printable, by the server and by us.
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]{2,}|[^\S ]|[\x00-\x1f\x7f-\x9f]")
_ESCAPE = re.compile(
    r"""\\(?: u[dD][89abAB]H{2} \\u[dD][c-fC-F]H{2} | uH{4} | U00(?:0H|10)H{4}
            | x[cd]H TAIL | xeH TAIL{2} | xf[0-4] TAIL{3} | xH{2} | [abfnrtv\\'"/] )""".replace(
        "TAIL", r"(?:\\x[89ab]H)"
    ).replace("H", "[0-9a-fA-F]"),
    re.VERBOSE,
)
_STRAY_BYTES = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}
_WORD = re.compile(r"[\w.-]{2,}")
_RUN_ON = re.compile(rf"[\w+/-]{{0,{_PIECE - 1}}}")


class Redactor:
    """Values to hide. One that is added under a scope is found only by who asks for that scope."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._pieces: set[int] = set()
        self._widths: dict[Hashable, set[int]] = {}
        self._sparse: set[Hashable] = set()
        self.add(values)

    def add(self, values: Iterable[str], plain: Iterable[str] = (), scope: Hashable = None) -> None:
        """A part of a value stays visible if it has only `plain` words, as the host in a URL has."""
        pieces = self._pieces
        pieces.update(hash((scope, "plain", word)) for text in plain for word in _WORD.findall(text))
        for value in filter(None, map(squeezed, values)):
            width = min(len(value), _PIECE)
            last = len(value) - width
            step = 1 if len(value) <= _LONGEST_DENSE_VALUE and len(pieces) < _MOST_DENSE_PIECES else _PIECE
            pieces.update(hash((scope, value[at : at + width])) for at in (*range(0, last, step), last))
            pieces.update(hash((scope, *mark)) for mark in _marks(value))
            self._widths.setdefault(scope, set()).add(width)
            if step > 1:
                self._sparse.add(scope)

    def hide(self, text: str) -> str:
        return hide(text, self.find) if self._widths else text

    def find(self, text: str, scopes: Collection[Hashable] = (None,)) -> Iterator[Span]:
        pieces = self._pieces
        for scope in scopes:
            for width in self._widths.get(scope, ()):
                starts = range(len(text) - width + 1)
                found = ((at, at + width) for at in starts if hash((scope, text[at : at + width])) in pieces)
                if width < _PIECE:
                    yield from found
                else:
                    runs = (self._widened(text, run, scope) for run in _joined(found))
                    yield from (run for run in runs if not self._is_plain(text[slice(*run)], scope))

    def _widened(self, text: str, run: Span, scope: Hashable) -> Span:
        """A value that was cut between two pieces goes on for a few characters that no piece covers."""
        start, end = run
        if scope in self._sparse:
            if hash((scope, "first", text[start : start + _PIECE])) not in self._pieces:
                start -= _run_on(text[max(0, start - _PIECE) : start][::-1])
            if hash((scope, "last", text[end - _PIECE : end])) not in self._pieces:
                end += _run_on(text[end : end + _PIECE])
        return start, end

    def _is_plain(self, part: str, scope: Hashable) -> bool:
        words = _WORD.findall(part)
        is_whole = hash((scope, "whole", part)) in self._pieces
        return bool(words) and not is_whole and all(hash((scope, "plain", w)) in self._pieces for w in words)


def hide(text: str, find: Finder) -> str:
    spans = [(places[start], places[end]) for layer, places in _layers(text) for start, end in find(layer)]
    if not spans:
        return text
    # So that a text can be hidden twice, even if a value is a part of the marker.
    spans += (marker.span() for marker in re.finditer(re.escape(HIDDEN), text))
    kept, at = [], 0
    for start, end in _joined(sorted(spans)):
        kept.append(text[at:start])
        at = end
    return HIDDEN.join([*kept, text[at:]])


def hide_within(value: Any, hide: Callable[[str], str]) -> Any:
    """Return a copy of JSON values with each text hidden. What identifies a condition stays as it is."""
    if isinstance(value, str):
        return hide(value)
    if isinstance(value, list):
        return [hide_within(item, hide) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("status") in ("True", "False", "Unknown") and "type" in value:
        spared = ("type", "status", "reason", "lastTransitionTime")
        return {name: item if name in spared else hide_within(item, hide) for name, item in value.items()}
    return {hide_within(name, hide): hide_within(item, hide) for name, item in value.items()}


def squeezed(text: str) -> str:
    return _BLANKS.sub(" ", text).strip()


def as_text(data: bytes) -> str:
    """Read bytes as their escapes are read: as UTF-8, and a byte that is not that as Latin-1."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape").translate(_STRAY_BYTES)


def _marks(value: str) -> Iterable[tuple[str, str]]:
    return ("whole", value), ("first", value[:_PIECE]), ("last", value[-_PIECE:])


def _run_on(text: str) -> int:
    return len(match[0]) if (match := _RUN_ON.match(text)) else 0


def _joined(spans: Iterable[Span]) -> list[Span]:
    """The spans come in order."""
    runs: list[Span] = []
    for start, end in spans:
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((start, end))
    return runs


def _layers(text: str) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield the text with ever less quoting, and where in the original each of its characters begins."""
    places: Sequence[int] = range(len(text) + 1)
    for _ in range(_DEEPEST_QUOTING + 1):
        text, places = _replaced(text, places, _BLANKS, lambda blanks: " ")
        yield text, places
        if not _ESCAPE.search(text):
            return
        text, places = _replaced(text, places, _ESCAPE, _unescaped)


def _replaced(
    text: str, places: Sequence[int], pattern: re.Pattern[str], replace: Callable[[str], str]
) -> tuple[str, Sequence[int]]:
    parts, moved, at = list[str](), list[int](), 0
    for match in pattern.finditer(text):
        parts += (text[at : match.start()], new := replace(match[0]))
        moved += (*places[at : match.start()], *[places[match.start()]] * len(new))
        at = match.end()
    return ("".join(parts) + text[at:], [*moved, *places[at:]]) if parts else (text, places)


def _unescaped(escape: str) -> str:
    how = escape[1]
    if how == "x":
        return as_text(bytes.fromhex(escape.replace("\\x", "")))
    if how == "u":
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")
    if how == "U":
        return chr(int(escape[2:], 16))
    return " " if how.isalpha() else how
