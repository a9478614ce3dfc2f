"""The newest objects read, as hooks see them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from watcher.journal.journal import Journal
from watcher.model.errors import WatcherError
from watcher.model.events import decode, object_key, with_resource
from watcher.model.kinds import is_named
from watcher.model.observations import Resource
from watcher.model.scope import DNS_LABEL


class Cache:
    """Copies of the newest objects read. It can be ahead of the event in hand. A first `init` finds none.

    An object that cannot be decoded is a dead letter. It counts in `len`, and is otherwise left out.
    """

    def __init__(self, _saw: Callable[[Any], None] = lambda obj: None) -> None:
        self._journal: Journal | None = None
        self._home: str | None = None
        self._saw = _saw

    def get(
        self, name: str, namespace: str | None = None, *, kind: str | None = None
    ) -> dict[str, Any] | None:
        """Return an object, or None. `namespace` and `kind` can be left out when only one is watched."""
        if (journal := self._journal) is None:
            return None
        if kind is None and not journal.subject.has_one_kind:
            raise WatcherError(
                'this watcher has several kinds. Say which, as in cache.get(name, kind="Pod").'
            )
        if kind is None and journal.subject.kind == journal.bare_kind:
            return self._read(object_key(name, namespace or self._home))
        resource = self._resource(journal, kind or journal.subject.kind)
        if resource is None:
            return None
        key = object_key(name, (namespace or self._home) if resource.namespaced else None)
        return self._read(with_resource(journal.prefix(str(resource)), key))

    def _resource(self, journal: Journal, kind: str) -> Resource | None:
        if resource := journal.resources.get(kind):
            return resource
        found = [resource for resource in journal.resources.copy().values() if is_named(resource, kind)]
        if len(found) > 1 and all(resource.group for resource in found):
            raise WatcherError(
                f"several groups have the kind {kind!r}. Write {' or '.join(map(str, found))}."
            )
        # A pattern may yet come to match it.
        if not found and not any(sign in journal.subject.kind for sign in "*?"):
            raise WatcherError(
                f"the cache has {journal.subject.kind}, and not {kind!r}. Use self.cluster.get."
            )
        return min(found, key=lambda resource: resource.group, default=None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return filter(None, map(self._read, self._journal.keys() if self._journal is not None else ()))

    def __len__(self) -> int:
        return 0 if self._journal is None else len(self._journal)

    def _read(self, key: str) -> dict[str, Any] | None:
        if self._journal is not None and (raw := self._journal.newest(key)):
            with contextlib.suppress(RecursionError, ValueError):
                self._saw(obj := decode(raw))
                return obj
        return None

    def _attach(self, journal: Journal) -> None:
        scopes = journal.subject.namespaces
        self._journal, self._home = (
            journal,
            scopes[0] if len(scopes) == 1 and DNS_LABEL.fullmatch(scopes[0]) else None,
        )
