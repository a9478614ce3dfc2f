"""The newest objects read, as hooks see them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from watcher.journal.journal import Journal
from watcher.model.events import decode, object_key
from watcher.model.redactor import Redactor


class Cache:
    """Copies of the newest objects read. It can be ahead of the event in hand. A first `init` finds none.

    An object that cannot be decoded is a dead letter. It counts in `len`, and is otherwise left out.
    """

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._home: str | None = None
        self._redactor = Redactor(self._decode)

    def get(self, name: str, namespace: str | None = None) -> dict[str, Any] | None:
        """Return an object, or None. `namespace` can be left out when only one is watched."""
        return self._read(object_key(name, namespace or self._home))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return filter(None, map(self._read, self._journal.keys() if self._journal is not None else ()))

    def __len__(self) -> int:
        return 0 if self._journal is None else len(self._journal)

    def _read(self, key: str) -> dict[str, Any] | None:
        if obj := self._decode(key):
            self._redactor.saw(key, obj)
        return obj

    def _decode(self, key: str) -> dict[str, Any] | None:
        if self._journal is not None and (raw := self._journal.newest(key)):
            with contextlib.suppress(RecursionError, ValueError):
                return decode(raw)
        return None

    def _attach(self, journal: Journal) -> None:
        scopes = journal.subject.namespaces
        self._journal, self._home = journal, scopes[0] if len(scopes) == 1 else None
