"""When each object is to be delivered again, as `event.revisit` asked."""

import heapq
import math
import threading
from typing import Protocol

from watcher.journal.journal import Journal
from watcher.journal.records import Entry, Remembered
from watcher.runtime.clock import Clock

_LOOK_AGAIN = 1.0


class Freshness(Protocol):
    """Whether what the journal knows of an object can be trusted."""

    def is_failing(self, key: str) -> bool:
        """Whether the object's stream is failing now."""

    def has_had_a_gap(self, key: str, since: float) -> bool:
        """Whether its stream has started, or come back from an outage, since that time."""

    def confirm(self, key: str) -> bool:
        """Ask the server, and return whether the journal has its present version. This blocks."""


class AlwaysFresh:
    """For a journal that is fed with no server."""

    def is_failing(self, key: str) -> bool:
        return False

    def has_had_a_gap(self, key: str, since: float) -> bool:
        return False

    def confirm(self, key: str) -> bool:
        return True


class Revisits:
    """Safe from any thread. The journal has the truth, and this is an index of it by time.

    A revisit that is due becomes an event, and stays in the journal until that event has been delivered. So
    an event that turns out to be stale is simply dropped, and its revisit timed again.
    """

    def __init__(self, journal: Journal, clock: Clock, freshness: Freshness) -> None:
        self._journal = journal
        self._clock = clock
        self._freshness = freshness
        self._lock = threading.Lock()
        self._heap: list[tuple[float, str, str]] = []
        self._sweep_at = 64
        under_way = {entry.salt for entry in journal.recovered if entry.origin == "revisit"}
        for uid, remembered in journal.memos.by_uid.items():
            if remembered.revisit_id not in under_way:
                self.schedule(uid)

    def schedule(self, uid: str) -> float:
        """Time the object's revisit as the journal has it, and return that time."""
        remembered = self._journal.memos.by_uid.get(uid)
        if remembered is None or remembered.revisit_id is None or remembered.revisit_at is None:
            return math.inf
        at = self._clock.now() + remembered.revisit_at - self._clock.wall()
        return self._push(at, uid, remembered.revisit_id)

    def put_off(self, entry: Entry, seconds: float = _LOOK_AGAIN) -> float:
        """Time again the revisit of an event that was dropped, and return that time."""
        wanted = self._wanted(entry.uid, entry.salt)
        return self._push(self._clock.now() + seconds, entry.uid, entry.salt) if wanted else math.inf

    def next_due(self) -> float:
        with self._lock:
            return self._heap[0][0] if self._heap else math.inf

    def take_due(self, now: float, most: int) -> list[tuple[str, str, str]]:
        """Return the key, the UID and the id of each revisit that is to become an event."""
        due: list[tuple[str, str, str]] = []
        with self._lock:
            while self._heap and self._heap[0][0] <= now and len(due) < most:
                _, uid, id = heapq.heappop(self._heap)
                if (remembered := self._wanted(uid, id)) is None:
                    continue
                if self._freshness.is_failing(remembered.key):
                    heapq.heappush(self._heap, (now + _LOOK_AGAIN, uid, id))
                else:
                    due.append((remembered.key, uid, id))
        return due

    def holds(self, entry: Entry) -> bool:
        """Whether a revisit's event may go to the hook. This may ask the server."""
        remembered, freshness = self._wanted(entry.uid, entry.salt), self._freshness
        if remembered is None or freshness.is_failing(entry.key):
            return False
        if not freshness.has_had_a_gap(entry.key, remembered.set_at):
            return True
        asked_at = self._clock.now()
        if not freshness.confirm(entry.key):
            return False
        remembered.set_at = asked_at
        # What changed during the gap is pending behind this event, and must be handled first.
        return self._journal.version(entry.key) == entry.version

    def _wanted(self, uid: str, id: str) -> Remembered | None:
        remembered = self._journal.memos.by_uid.get(uid)
        return remembered if remembered and remembered.revisit_id == id else None

    def _push(self, at: float, uid: str, id: str) -> float:
        with self._lock:
            heapq.heappush(self._heap, (at, uid, id))
            if len(self._heap) >= self._sweep_at:
                self._heap = sorted(item for item in self._heap if self._wanted(item[1], item[2]))
                self._sweep_at = 64 + 2 * len(self._heap)
        return at
