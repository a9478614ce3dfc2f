"""The rule for giving up on a watcher that makes no progress."""

from collections import Counter


class Setbacks:
    """What has gone wrong since a hook last handled an event, or a message other than SYNCED."""

    def __init__(self, limit: int) -> None:
        self.latest: str | None = None
        self.stops = 0
        self._limit = limit
        self._by_worker: Counter[int] = Counter()
        self._objects: set[str] = set()

    def clear(self) -> None:
        if self.latest or self.stops:
            self.latest, self.stops = None, 0
            self._by_worker.clear()
            self._objects.clear()

    def failed(self, worker: int) -> None:
        self._by_worker[worker] += 1

    def lost(self, uid: str) -> None:
        self._objects.add(uid)

    @property
    def count(self) -> int:
        # One message reaches every worker, and is one failure however many it crashes.
        return max(self._by_worker.values(), default=0) + len(self._objects)

    @property
    def too_many(self) -> bool:
        one_bad_object = not self._by_worker and len(self._objects) <= 1
        return self.count >= self._limit and not one_bad_object
