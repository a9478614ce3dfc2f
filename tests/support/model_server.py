"""A model of the API server, which writes, forgets and fails at random. It stands in for a Session."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from watcher.model.errors import ApiError, Interrupted, Unreachable

Object = dict[str, Any]


class Change(NamedTuple):
    type: str
    obj: Object


class FakeTime:
    """A Clock, and a stop Event whose waits take no time."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def now(self) -> float:
        return self.seconds

    wall = now

    def is_set(self) -> bool:
        return False

    def wait(self, seconds: float) -> bool:
        self.seconds += max(0.0, seconds)
        return False


class _Body:
    """A body with no socket, whose reads do the waiting."""

    socket, has_begun = None, True

    def __init__(self, arrivals: Iterator[bytes]) -> None:
        self._arrivals = arrivals

    def __iter__(self) -> Iterator[bytes]:
        return self._arrivals


class ModelServer:
    """After so many requests it calms down, and it raises Interrupted once a watch has caught up.

    `states[n]` is the store at version n. Only objects whose `shown` is true match the selector.
    `position` tells where the client is: a restore goes back to before that, and the store does not reach
    it again until the client has been told. No client could notice any other restore.
    """

    server = "model"

    def __init__(self, seed: int, requests: int, position: Callable[[], str | None]) -> None:
        self.random = random.Random(seed)
        self.time = FakeTime()
        self.states: list[dict[str, Object]] = [{}, {}]
        self.caught_up = False
        self.may_list = True
        """Whether the client has been given a reason to list since its last watch began."""
        self.needless_lists = 0
        self._left = requests
        self._position = position
        self._oldest = 1
        self._writes = 0
        self._ceiling: int | None = None
        self._garbled = 0
        for _ in range(self.random.randrange(12)):
            self._write()

    @property
    def version(self) -> int:
        return len(self.states) - 1

    def shown(self, version: int) -> dict[str, Object]:
        return {name: obj for name, obj in sorted(self.states[version].items()) if obj["shown"]}

    def change(self, version: int) -> Change | None:
        """Return what a watch shows of the write that made this version."""
        before, after = self.shown(version - 1), self.shown(version)
        for name in before.keys() - after.keys():
            metadata = {**before[name]["metadata"], "resourceVersion": str(version)}
            return Change("DELETED", {**before[name], "metadata": metadata})
        for name, obj in after.items():
            if before.get(name) != obj:
                return Change("MODIFIED" if name in before else "ADDED", obj)
        return None

    def read(self, method: str, path: str, **request: Any) -> bytes:
        with self.open(method, path, **request) as response:
            return b"".join(response.iter_raw())

    @contextmanager
    def open(self, method: str, path: str, params: dict[str, Any], **request: Any) -> Iterator[Any]:
        self._admit()
        pieces = [self._list(params)]
        yield SimpleNamespace(headers={}, iter_raw=lambda: pieces)

    @contextmanager
    def stream(self, path: str, *limits: Any, params: dict[str, Any], **request: Any) -> Iterator[Any]:
        self._admit()
        yield _Body(self._watch(params))

    def close(self) -> None:
        pass

    def _admit(self) -> None:
        self._left -= 1
        if self._left < -50:
            raise Interrupted("the client goes round in circles")
        self._live()
        if self._chance(0.15):
            raise self.random.choice([Unreachable("reset"), ApiError(500, "no"), ApiError(429, "no")])

    def _chance(self, probability: float) -> bool:
        return self._left > 0 and self.random.random() < probability

    def _live(self) -> None:
        self.time.wait(0.02)
        while self._chance(0.6):
            self._write()
        if self._chance(0.1):
            self._oldest = self.random.randint(self._oldest, self.version)

    def _write(self) -> None:
        if self.version + 1 == self._ceiling:
            return
        state, name, luck = dict(self.states[-1]), self.random.choice("abcdefg"), self.random.random()
        self._writes += 1
        if name in state and luck < 0.25:
            del state[name]
        elif luck < 0.9:
            uid = state[name]["metadata"]["uid"] if name in state else f"uid-{self._writes}"
            metadata = {"name": name, "uid": uid, "resourceVersion": str(self.version + 1)}
            head = {"kind": "Thing", "apiVersion": "v1", "metadata": metadata}
            state[name] = {**head, "write": self._writes, "text": "é\x85", "shown": luck < 0.8}
        self.states.append(state)

    def _list(self, params: dict[str, Any]) -> bytes:
        if int(params.get("resourceVersion", 0)) > self.version:
            raise ApiError(504, "too large", causes=["ResourceVersionTooLarge"])
        if "resourceVersion" in params and self._chance(0.2):
            # A cache that lags.
            raise ApiError(504, "too large", causes=["ResourceVersionTooLarge"])
        is_check = params["limit"] == 1
        if is_check and self._ceiling and "resourceVersion" not in params:
            self._ceiling, self.may_list = None, True
            return json.dumps({"metadata": {"resourceVersion": str(self.version)}, "items": []}).encode()
        self.needless_lists += not is_check and not self.may_list
        version, after = json.loads(params["continue"]) if "continue" in params else (self.version, "")
        if version < self._oldest:
            raise ApiError(410, "the token has expired")
        rest = [obj for name, obj in self.shown(version).items() if name > after]
        page, metadata = rest[: self.random.randint(1, 4)], {"resourceVersion": str(version)}
        if len(page) < len(rest):
            metadata["continue"] = json.dumps([version, page[-1]["metadata"]["name"]])
        items = [{key: obj[key] for key in obj if key not in ("kind", "apiVersion")} for obj in page]
        body = json.dumps({"metadata": metadata, "items": items}).encode()
        return self.random.choice([body[:-1], b"<html>", b"{}"]) if self._chance(0.1) else body

    def _watch(self, params: dict[str, Any]) -> Iterator[bytes]:
        position = int(params["resourceVersion"])
        self.may_list = position < self._oldest
        if self.may_list and self._chance(0.5):
            raise ApiError(410, "too old")
        return self._arrivals(position, self.time.now() + params["timeoutSeconds"])

    def _arrivals(self, position: int, end: float) -> Iterator[bytes]:
        arrived = b""
        try:
            for line in self._lines(position, end):
                first, second = sorted(self.random.sample(range(len(line)), 2))
                for piece in (line[:first], line[first:second], line[second:]):
                    if self._chance(0.03):
                        yield arrived
                        yield from self._break()
                        return
                    arrived += piece
                    if self.random.random() < 0.3:
                        self.time.wait(0.02)
                        yield arrived
                        arrived = b""
        except Interrupted:
            yield arrived
            raise
        yield arrived

    def _break(self) -> Iterator[bytes]:
        """End the watch early: cleanly, with nonsense, with a reset, or because of a restore."""
        luck = self.random.random()
        if luck < 0.25:
            return
        if luck < 0.5:
            self._garbled += 1
            self.may_list |= self._garbled >= 3
            yield b"<html>\n"
            return
        if luck < 0.75 and 1 < (position := int(self._position() or 0)) <= self.version:
            del self.states[self.random.randint(max(2, position - 8), position) :]
            self._oldest, self._ceiling = self.version, position
        raise Unreachable("reset")

    def _lines(self, position: int, end: float) -> Iterator[bytes]:
        def line(type: str, obj: Object) -> bytes:
            return json.dumps({"type": type, "object": obj}, ensure_ascii=False).encode() + b"\n"

        if position < self._oldest:
            yield line("ERROR", {"kind": "Status", "code": 410})
            return
        while True:
            while position < self.version:
                position += 1
                if change := self.change(position):
                    yield line(*change)
            if position == self.version and self._chance(0.3):
                yield line("BOOKMARK", {"metadata": {"resourceVersion": str(position)}})
            if not self._chance(0.6):
                break
            self._live()
        if self._left <= 0 and position == self.version:
            self.caught_up = True
            raise Interrupted("there is no more to come")
        self.time.wait(end - self.time.now())
