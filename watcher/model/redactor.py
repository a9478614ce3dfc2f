"""Cutting the values of many Secrets out of a text, without keeping the values or reading every Secret.

Each spelling of a value is kept as a fingerprint: its length, a hash of a short piece from its middle, and a
hash of the whole. A window slides over the text. Where the window's hash is that of a piece, the length says
which stretch of the text the value would fill, and the hash of the whole says whether it does.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from watcher.model.secrets import HIDDEN, SHORTEST_VALUE, cut, is_secret, spellings

# A hook can hold an event's object, its `old` and the cache's newer copy, all at once.
_VERSIONS_KEPT = 4
_PIECE = 16
# A long run of one character matches a piece at every position. These bound the characters hashed.
_BASE_EFFORT = 50_000_000
_EFFORT_PER_CHARACTER = 100


class _Fingerprint(NamedTuple):
    piece: int
    length: int
    whole: int


def _fingerprint(value: str) -> _Fingerprint:
    width = _PIECE if len(value) >= _PIECE else SHORTEST_VALUE
    # The middle, since PEM files, tokens and JSON all begin alike.
    start = (len(value) - width) // 2
    return _Fingerprint(hash(value[start : start + width]), len(value), hash(value))


class Redactor:
    """Hides the values of the Secrets that hooks have seen. Any thread may call any method.

    `lookup` gives the newest object for a key. It is called only for Secrets that a text quotes, with no
    lock held.
    """

    def __init__(self, lookup: Callable[[str], dict[str, Any] | None]) -> None:
        self._lookup = lookup
        self._lock = threading.Lock()
        self._versions: dict[str, dict[int, tuple[_Fingerprint, ...]]] = {}
        # For each piece, the number of fingerprints of each length.
        self._lengths: dict[int, dict[int, int]] = {}
        # For each whole, the keys of the Secrets that have it, once for each version.
        self._holders: dict[int, list[str]] = {}

    def saw(self, key: str, obj: Mapping[str, Any]) -> None:
        """Note an object before a hook gets it. The last four versions seen of each Secret stay hidden."""
        if not is_secret(obj):
            return
        metadata = obj.get("metadata", {})
        resource_version = metadata.get("resourceVersion")
        version = hash((metadata.get("uid"), resource_version or frozenset(spellings(obj))))
        if version in self._versions.get(key, ()):
            return
        fingerprints = tuple(map(_fingerprint, spellings(obj)))
        with self._lock:
            versions = self._versions.setdefault(key, {})
            if version not in versions:
                self._add(key, fingerprints)
                versions[version] = fingerprints
            if len(versions) > _VERSIONS_KEPT:
                self._remove(key, versions.pop(next(iter(versions))))

    def forget(self, key: str) -> None:
        with self._lock:
            for fingerprints in self._versions.pop(key, {}).values():
                self._remove(key, fingerprints)

    def hide(self, text: str) -> str:
        """Return the text without the values. One that is too repetitive to search is hidden whole."""
        effort = _BASE_EFFORT + _EFFORT_PER_CHARACTER * len(text)
        values: set[str] = set()
        keys: set[str] = set()
        for stretch in self._candidates(text):
            effort -= len(stretch)
            if effort < 0:
                return HIDDEN
            with self._lock:
                if holders := self._holders.get(hash(stretch)):
                    values.add(stretch)
                    keys.add(holders[-1])
        # A hook that quotes a Secret may also have fetched a newer version of it from the cluster.
        for key in keys:
            # The failure must still be logged, and the values that were seen are cut in any case.
            with contextlib.suppress(Exception):
                values |= spellings(self._lookup(key) or {})
        return cut(text, values)

    def _candidates(self, text: str) -> Iterator[str]:
        for width in (SHORTEST_VALUE, _PIECE) if self._lengths else ():
            for position in range(len(text) - width + 1):
                if found := self._lengths.get(hash(text[position : position + width])):
                    with self._lock:
                        lengths = list(found)
                    for length in lengths:
                        start = position - (length - width) // 2
                        if 0 <= start <= len(text) - length:
                            yield text[start : start + length]

    def _add(self, key: str, fingerprints: tuple[_Fingerprint, ...]) -> None:
        for piece, length, whole in fingerprints:
            lengths = self._lengths.setdefault(piece, {})
            lengths[length] = lengths.get(length, 0) + 1
            self._holders.setdefault(whole, []).append(key)

    def _remove(self, key: str, fingerprints: tuple[_Fingerprint, ...]) -> None:
        for piece, length, whole in fingerprints:
            lengths, holders = self._lengths[piece], self._holders[whole]
            lengths[length] -= 1
            if not lengths[length]:
                del lengths[length]
            if not lengths:
                del self._lengths[piece]
            holders.remove(key)
            if not holders:
                del self._holders[whole]
