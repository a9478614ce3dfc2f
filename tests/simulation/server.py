"""An API server in memory, with history and compaction, and a reader's connection to it."""

import contextlib
import io
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

from tests.simulation.scheduler import Scheduler
from watcher.model.errors import ApiError, Unreachable
from watcher.model.observations import Observation, Watched
from watcher.watch.wire import Page

PAGE = 3


@dataclass(frozen=True)
class Change:
    """One write. An object's UID is the version at which it was created."""

    key: str
    uid: int
    version: int
    gone: bool

    def observation(self) -> Observation:
        namespace, name = self.key.split("/")
        uid, version = str(self.uid), str(self.version)
        metadata = {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version}
        return Observation(self.key, uid, version, json.dumps({"metadata": metadata}).encode(), self.gone)

    def is_in(self, namespace: str) -> bool:
        return namespace in ("", self.key.partition("/")[0])


class Server:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        """All that were ever made. Clients can read only those after `compacted`."""
        self.objects: dict[str, Change] = {}
        self.compacted = 0
        self.disconnects = 0
        self.down = False

    @property
    def version(self) -> int:
        return len(self.changes)

    def write(self, key: str, delete: bool = False) -> None:
        """Create the object, or else modify or delete it."""
        known, version = self.objects.pop(key, None), self.version + 1
        change = Change(key, known.uid if known else version, version, bool(known and delete))
        self.changes.append(change)
        if not change.gone:
            self.objects[key] = change

    def compact(self) -> None:
        self.compacted = self.version

    def snapshot(self, namespace: str, version: int) -> list[Change]:
        newest = {change.key: change for change in self.changes[:version] if change.is_in(namespace)}
        return [change for _, change in sorted(newest.items()) if not change.gone]


class Witness(Protocol):
    def list_began(self, namespace: str, version: int) -> None: ...
    def list_taken(self, namespace: str, version: int) -> None: ...
    def position_taken(self, namespace: str, version: int) -> None: ...


class Connection:
    """Stands for `stream.source.Source`. It can list and watch, so any other request fails the run."""

    def __init__(
        self, server: Server, namespace: str, scheduler: Scheduler, rng: random.Random, witness: Witness
    ) -> None:
        self.namespace = namespace
        self.session = io.BytesIO()
        self.body = SimpleNamespace(has_begun=True)
        self.aborted = False
        self._server = server
        self._scheduler = scheduler
        self._rng = rng
        self._witness = witness
        self._listed: int | None = None

    def page(self, token: str | None, exact: str | None) -> Page:
        self._request()
        version, start = map(int, token.split()) if token else (self._server.version, 0)
        self._need_history(version)
        if not token:
            self._witness.list_began(self.namespace, version)
        rest = self._server.snapshot(self.namespace, version)[start:]
        following = f"{version} {start + PAGE}" if rest[PAGE:] else None
        self._listed = None if following else version
        return Page([change.observation() for change in rest[:PAGE]], str(version), following, 0)

    def check(self, position: str) -> None:
        self._request()

    @contextlib.contextmanager
    def watch(self, position: str, window: int, patience: float | None = None) -> Iterator[Iterator[Watched]]:
        if self._listed is not None:
            self._witness.list_taken(self.namespace, self._listed)
            self._listed = None
        self._witness.position_taken(self.namespace, int(position))
        self._request()
        yield self._batches(int(position), self._scheduler.now() + window)

    def explain(self, error: Exception) -> Exception:
        return error

    def _batches(self, position: int, end: float) -> Iterator[Watched]:
        server, disconnects = self._server, self._server.disconnects

        def cut() -> bool:
            return self.aborted or server.disconnects > disconnects

        def has_news() -> bool:
            return cut() or server.version > position

        while self._scheduler.wait(has_news, end - self._scheduler.now()):
            if cut():
                raise Unreachable("the connection broke")
            self._need_history(position)
            changes = server.changes[position : position + self._rng.choice((1, 3, 50))]
            position = changes[-1].version
            # With nothing from this namespace, it is a bookmark.
            seen = [change.observation() for change in changes if change.is_in(self.namespace)]
            yield Watched(self.namespace, seen, str(position))
            self._witness.position_taken(self.namespace, position)

    def _request(self) -> None:
        self._scheduler.sleep(self._rng.choice((0.001, 0.01, 0.3)))
        if self._server.down or self.aborted:
            raise Unreachable("the server does not answer")

    def _need_history(self, version: int) -> None:
        if version < self._server.compacted:
            raise ApiError(410, "too old resource version")
