"""`self.cluster` for a watcher with caches: the same calls, which also tell what they read and wrote."""

import builtins
from collections.abc import Callable
from typing import Any

from watcher.cluster.client import Cluster, plain_object, session_of
from watcher.cluster.session import Session
from watcher.reconciler.server import Object


class ObservedCluster(Cluster):
    """`saw(obj)` gets each object that is sent or returned, and `wrote(reply, body)` each write."""

    def __init__(
        self, inner: Cluster, saw: Callable[[Any], None], wrote: Callable[[Object, object], None]
    ) -> None:
        self._inner, self._saw, self._wrote = inner, saw, wrote

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @property
    def _session(self) -> Session:
        return session_of(self._inner)

    def get(self, *arguments: Any, **options: Any) -> Object | None:
        self._saw(obj := super().get(*arguments, **options))
        return obj

    def list(self, *arguments: Any, **options: Any) -> builtins.list[Object]:
        objects = super().list(*arguments, **options)
        for obj in objects:
            self._saw(obj)
        return objects

    def create(self, obj: Any) -> Object:
        self._saw(body := plain_object(obj))
        return self._written(super().create(body), body)

    def patch(self, kind: str, name: str, patch: Any, *arguments: Any, **options: Any) -> Object:
        self._saw(patch)
        return self._written(super().patch(kind, name, patch, *arguments, **options), patch)

    def request(self, *arguments: Any, **options: Any) -> Any:
        reply = super().request(*arguments, **options)
        self._saw(reply)
        if isinstance(reply, dict) and reply.get("kind") == "SecretList":
            for item in reply.get("items") or ():
                self._saw({**item, "kind": "Secret"})
        return reply

    def _written(self, reply: Object, body: object) -> Object:
        self._saw(reply)
        self._wrote(reply, body)
        return reply
