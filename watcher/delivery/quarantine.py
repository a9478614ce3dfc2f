"""Events that may have killed the last process run one at a time, so that no other is blamed. Pure."""

from collections.abc import Iterable

from watcher.journal.records import Entry

# An event that runs for longer neither holds the others back nor is waited for.
GRACE = 2.0


class Quarantine(dict[int, int]):
    """The number of each suspect, and how many more tries it must make alone."""

    def __init__(self, suspects: Iterable[int] = (), tries: int = 0) -> None:
        super().__init__(dict.fromkeys(suspects, tries))
        self._began: dict[int, float] = {}
        self._alone: int | None = None
        self.until = 0.0
        """When the worker that has a suspect, or the others, may go on at the latest."""

    def holds_back(self, worker: int, now: float) -> bool:
        """Whether another worker has a suspect, which it runs alone or is about to."""
        return self._alone not in (None, worker) and (self._alone not in self._began or now < self.until)

    def may_begin(self, worker: int, entry: Entry, now: float) -> bool:
        """A suspect waits for the events that are running."""
        if entry.seq in self:
            self._alone = worker
            self.until = max(self._began.values(), default=now - GRACE) + GRACE
            if self._began and now < self.until:
                return False
            self.until = now + GRACE
        self._began[worker] = now
        return True

    def survived(self, entry: Entry) -> bool:
        """Note a Retry, and return whether that clears the event. The next try may be the one that kills."""
        if entry.seq in self:
            self[entry.seq] -= 1
        return self.get(entry.seq, 0) <= 0

    def released(self, worker: int, cleared: Entry | None) -> None:
        """Note that a worker no longer has an event."""
        self._began.pop(worker, None)
        if self._alone == worker:
            self._alone, self.until = None, 0.0
        if cleared:
            self.pop(cleared.seq, None)
