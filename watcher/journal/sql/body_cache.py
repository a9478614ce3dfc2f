"""The bodies that events are about to need, so that an event costs no query of its own."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BodyCache:
    """Bounded in bytes, for all the watchers of one journal. The oldest go first. Safe from any thread.

    A body's number means something only to the `owner` that has loaded the watcher's rows.
    """

    def __init__(self, capacity: int) -> None:
        self.portion = capacity // 4
        """The bytes that are worth adding at once. More would push out what other workers need next."""
        self._room = capacity
        self._lock = threading.Lock()
        self._bodies: OrderedDict[tuple[Hashable, Hashable], bytes] = OrderedDict()

    def get(self, owner: Hashable, body: Hashable) -> bytes | None:
        return self._bodies.get((owner, body))

    def add(self, owner: Hashable, bodies: Iterable[tuple[int, bytes]], most: int) -> None:
        """Keep these bodies, up to `most` bytes of them."""
        with self._lock:
            for body, raw in bodies:
                if (most := most - len(raw)) < 0:
                    break
                self._room += len(self._bodies.pop((owner, body), b"")) - len(raw)
                self._bodies[owner, body] = raw
            while self._room < 0:
                self._room += len(self._bodies.popitem(last=False)[1])

    def remove(self, owner: Hashable, bodies: Iterable[Hashable]) -> None:
        with self._lock:
            for body in bodies:
                self._room += len(self._bodies.pop((owner, body), b""))

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for key in [key for key in self._bodies if key[0] == owner]:
                self._room += len(self._bodies.pop(key))
