"""An API server in memory, with history, compaction and selectors, and the requests that it answers."""

import json
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tests.simulation.scenario import COLOURS, SELECTORS, TIERS
from tests.simulation.scheduler import Scheduler
from watcher.model.errors import ApiError, Interrupted, Unreachable

PAGE = 3
_KINDS = [
    {"name": "things", "kind": "Thing", "namespaced": True, "verbs": ["list", "watch"]},
    {"name": "namespaces", "kind": "Namespace", "namespaced": False, "verbs": ["list", "watch"]},
]
_EXPIRED = {"kind": "Status", "status": "Failure", "code": 410, "message": "too old resource version"}


@dataclass(frozen=True)
class Change:
    """One write. An object's UID is the version at which it was created. A namespace's key is its name."""

    key: str
    uid: int
    version: int
    before: str | None
    colour: str | None
    """The object's label, or None once it is gone."""

    @property
    def namespace(self) -> str:
        return self.key.rpartition("/")[0]

    def is_in(self, namespace: str | None) -> bool:
        """Whether a request has it. One for all things has no text, and one for the namespaces None."""
        return namespace in ("", self.namespace) if self.namespace else namespace is None

    def json(self, colour: str | None) -> dict[str, Any]:
        about = {
            "name": self.key.rpartition("/")[2],
            "uid": str(self.uid),
            "resourceVersion": str(self.version),
        }
        if not self.namespace:
            return {"metadata": {**about, "labels": {"tier": colour}}}
        return {"metadata": {**about, "namespace": self.namespace, "labels": {"colour": colour}}}

    def event(self, colours: set[str]) -> dict[str, Any] | None:
        """An object that stops matching a selector is deleted, in its last state that matched."""
        if self.colour in colours:
            return {
                "type": "MODIFIED" if self.before in colours else "ADDED",
                "object": self.json(self.colour),
            }
        return {"type": "DELETED", "object": self.json(self.before)} if self.before in colours else None


class Server:
    """It has things and namespaces. `is_aborted` says whether the client has given a request up."""

    def __init__(self, scheduler: Scheduler, rng: random.Random) -> None:
        self.changes: list[Change] = []
        """All that were ever made. Clients can read only those after `compacted`."""
        self.objects: dict[str, Change] = {}
        self.compacted = 0
        self.disconnects = 0
        self.bookmarks = 0
        """When it rises, each watch sends a bookmark."""
        self.down = False
        self.on_list: Callable[[str, int], None] = lambda namespace, version: None
        """Told when a list of the present state begins."""
        self.scheduler = scheduler
        self.rng = rng
        for namespace, tier in TIERS.items():
            self.write(namespace, tier)

    @property
    def version(self) -> int:
        return len(self.changes)

    def is_gold(self, namespace: str) -> bool:
        return self.objects[namespace].colour == "gold"

    def write(self, key: str, colour: str | None) -> None:
        known, version = self.objects.pop(key, None), self.version + 1
        change = Change(key, known.uid if known else version, version, known and known.colour, colour)
        self.changes.append(change)
        if colour:
            self.objects[key] = change

    def get(self, path: str, params: Mapping[str, Any], is_aborted: Callable[[], bool]) -> bytes:
        self._request(is_aborted)
        match path.split("/")[1:]:
            case ["api", "v1"]:
                reply = {"resources": _KINDS}
            case ["apis"]:
                reply = {"kind": "APIGroupDiscoveryList", "items": []}
            case ["api", "v1", "namespaces", name]:
                reply = {"metadata": {"name": name, "uid": name}}
            case _:
                reply = self._page(_namespace_in(path), params)
        return json.dumps(reply).encode()

    def watch(self, path: str, params: Mapping[str, Any], is_aborted: Callable[[], bool]) -> "Watch":
        self._request(is_aborted)
        return Watch(self, _namespace_in(path), params, is_aborted)

    def _page(self, namespace: str | None, params: Mapping[str, Any]) -> dict[str, Any]:
        version, start = self.version, 0
        if "continue" in params:
            version, start = map(int, params["continue"].split())
        elif params.get("resourceVersionMatch") == "Exact":
            version = int(params["resourceVersion"])
        elif "resourceVersion" not in params and namespace is not None:
            self.on_list(namespace, version)
        if version < self.compacted:
            raise ApiError(410, _EXPIRED["message"])
        colours, size = _labels(params), min(PAGE, params["limit"])
        newest = {change.key: change for change in self.changes[:version] if change.is_in(namespace)}
        rest = [change for _, change in sorted(newest.items()) if change.colour in colours][start:]
        token = f"{version} {start + size}" if rest[size:] else None
        items = [change.json(change.colour) for change in rest[:size]]
        return {"metadata": {"resourceVersion": str(version), "continue": token}, "items": items}

    def _request(self, is_aborted: Callable[[], bool]) -> None:
        if self.scheduler.wait(is_aborted, self.rng.choice((0.001, 0.01, 0.01, 0.3))):
            raise Interrupted("the request was aborted")
        if self.down:
            raise Unreachable("the server does not answer")


class Watch:
    """Stands for the `Body` of a watch."""

    has_begun = False

    def __init__(
        self, server: Server, namespace: str | None, params: Mapping[str, Any], is_aborted: Callable[[], bool]
    ) -> None:
        self._server = server
        self._namespace = namespace
        self._colours = _labels(params)
        self._position = int(params["resourceVersion"])
        self._is_aborted = is_aborted
        self._disconnects, self._bookmarks = server.disconnects, server.bookmarks
        self._end = server.scheduler.now() + params["timeoutSeconds"]

    def socket(self) -> bool:
        """Whether there is something to read."""
        server = self._server
        return (
            server.version > self._position
            or (server.disconnects, server.bookmarks) != (self._disconnects, self._bookmarks)
            or server.scheduler.now() >= self._end
            or self._is_aborted()
        )

    def __iter__(self) -> Iterator[bytes]:
        server = self._server
        while server.scheduler.now() < self._end:
            if self._is_aborted():
                raise Interrupted("the request was aborted")
            if server.disconnects > self._disconnects:
                raise Unreachable("the connection broke")
            wants_bookmark, self._bookmarks = server.bookmarks > self._bookmarks, server.bookmarks
            events = self._events(wants_bookmark)
            yield b"".join(json.dumps(event).encode() + b"\n" for event in events)

    def _events(self, wants_bookmark: bool) -> list[dict[str, Any]]:
        server = self._server
        if self._position < server.compacted:
            return [{"type": "ERROR", "object": _EXPIRED}]
        changes = server.changes[self._position : self._position + server.rng.choice((1, 3, 50))]
        self._position += len(changes)
        ours = (change.event(self._colours) for change in changes if change.is_in(self._namespace))
        events = list(filter(None, ours))
        if wants_bookmark:
            events.append(
                {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self._position)}}}
            )
        return events


def _namespace_in(path: str) -> str | None:
    if path == "/api/v1/namespaces":
        return None
    assert path.endswith("/things"), path
    return path.split("/")[4] if "/namespaces/" in path else ""


def _labels(params: Mapping[str, Any]) -> set[str]:
    """Return the values that a request selects."""
    assert "fieldSelector" not in params
    return SELECTORS[params["labelSelector"]] if "labelSelector" in params else {*COLOURS, *TIERS.values()}
