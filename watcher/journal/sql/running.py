"""Which events may be running. The set is stored with every write, and is the suspects after a kill.

An event may begin only once the stored set has its number. A commit for each event would be slow, so events
that are likely to begin soon are marked ahead, and unmarked again if they do not.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterable

MOST_AHEAD = 256
# How many new events are marked ahead when none has begun lately.
FEW_AHEAD = 4
PACE_WINDOW = 0.25
AHEAD_LIFETIME = 1.0


class RunningSet:
    """Event numbers. Not safe from several threads, and at most one write may be under way."""

    def __init__(self, suspects: Iterable[int] = ()) -> None:
        # The last process's suspects stay so until they have had their turn, however often we die first.
        self._begun = set(suspects)
        self._ahead: dict[int, float] = {}
        """When each was marked."""
        self._stored = frozenset(self._begun)
        self._covered = set(self._begun)
        """What is stored, and stays so whether or not a write that is under way succeeds."""
        self._begin_times: deque[float] = deque(maxlen=MOST_AHEAD)

    def begin(self, seqs: Iterable[int], now: float) -> None:
        for seq in seqs:
            self._ahead.pop(seq, None)
            self._begun.add(seq)
            self._begin_times.append(now)

    def covers(self, seqs: Collection[int]) -> bool:
        return self._covered.issuperset(seqs)

    def pace(self, now: float) -> int:
        """How many have begun lately, which is how many are worth marking ahead."""
        while self._begin_times and self._begin_times[0] < now - PACE_WINDOW:
            self._begin_times.popleft()
        return len(self._begin_times)

    def mark_ahead(self, seqs: Iterable[int], now: float) -> None:
        self._ahead.update((seq, now) for seq in seqs if seq not in self._begun)

    def mark_new(self, seqs: Iterable[int], now: float) -> None:
        room = max(FEW_AHEAD, self.pace(now)) - len(self._ahead)
        self.mark_ahead(itertools.islice(seqs, max(0, room)), now)

    def unmark(self, seq: int) -> None:
        self._begun.discard(seq)
        self._ahead.pop(seq, None)
        self._covered.discard(seq)

    def expire(self, now: float) -> None:
        for seq in [seq for seq, since in self._ahead.items() if now - since >= AHEAD_LIFETIME]:
            self.unmark(seq)

    @property
    def has_ahead(self) -> bool:
        return bool(self._ahead)

    def to_store(self) -> frozenset[int]:
        return frozenset(self._begun.union(self._ahead))

    @property
    def last_stored(self) -> frozenset[int]:
        return self._stored

    @property
    def changed(self) -> bool:
        return self.to_store() != self._stored

    def stored(self, seqs: frozenset[int]) -> bool:
        """Note that what `to_store` returned has been committed, and return whether that changed anything."""
        before, self._stored = self._stored, seqs
        self._covered = set(seqs & self.to_store())
        return seqs != before
