"""The parts of a batch that has failed, which its worker tries one after another. Pure."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from watcher.journal.records import Entry
from watcher.journal.waiting import PendingAction


class Parts:
    """Their keys stay lent to the worker, so each object's later events wait."""

    def __init__(self, backoff: Callable[[int], float]) -> None:
        self.not_before = 0.0
        """When the worker may make its next call, with these parts or with a new batch."""
        self._backoff = backoff
        self._parts: deque[Sequence[Entry]] = deque()
        self._failures = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def take(self) -> Sequence[Entry]:
        return self._parts.popleft()

    def take_all(self) -> list[Entry]:
        entries = [entry for part in self._parts for entry in part]
        self._parts.clear()
        return entries

    def retry(self, entries: Sequence[Entry], at: float) -> None:
        self._parts.appendleft(entries)
        self.not_before = at

    def halve(self, entries: Sequence[Entry]) -> None:
        middle = len(entries) // 2
        self._parts.extendleft((entries[middle:], entries[:middle]))

    def drop(self, key: str) -> None:
        """Forget an object's events, because its key has gone back to the queue."""
        parts = ([entry for entry in part if entry.key != key] for part in self._parts)
        self._parts = deque(filter(None, parts))

    def hurry(self, asks: Mapping[int, PendingAction]) -> None:
        """Put first the events that someone has asked for. Each must be the first of its object."""
        asked = [entry for part in self._parts for entry in part if entry.seq in asks]
        # The next part is tried as it is. A skip must not wait for that to succeed.
        stay = (
            {entry.seq for entry in self._parts[0] if asks.get(entry.seq) is PendingAction.RETRY}
            if asked
            else set()
        )
        if moved := {entry.seq: entry for entry in asked if entry.seq not in stay}:
            rest = ([entry for entry in part if entry.seq not in moved] for part in self._parts)
            self._parts = deque([list(moved.values()), *filter(None, rest)])
        if asked or not self._parts:
            self.not_before = 0.0

    def failed(self, now: float) -> None:
        """While nothing at all succeeds, the fault is likely the sink's, and each step waits longer."""
        self.not_before = now + (self._backoff(self._failures) if self._failures else 0.0)
        self._failures += 1

    def progressed(self) -> None:
        self._failures = 0
