"""Which event goes next. Pure: it takes the time as an argument, and its owner holds the lock.

Each worker has a queue in order of arrival. An object that must wait, for a retry or for its burst to end,
gets a lane, and its later events step out of the queue into that lane.
"""

import heapq
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from watcher.journal.records import Entry
from watcher.model.events import EventType
from watcher.model.outcomes import Retry
from watcher.model.settings import Settings

# A wait that was cut to fit `retry_for` must use it up, however the sum is rounded.
_ROUNDING = 1e-6


@dataclass(slots=True, eq=False)
class _Lane:
    entries: list[Entry]
    due: float = 0.0
    changed_at: float = 0.0
    """When its newest event arrived. That event itself has the time at which its burst began."""
    ticket: tuple[float, int] | None = None
    """Its place among the timers, which is never later than `due`."""
    failed: bool = False
    """The first entry has been tried, so `due` is its next try."""
    retried_at: float | None = None
    """When the first entry last raised Retry."""
    counted: bool = False
    """Whether the time since then may count towards `retry_for`."""
    spared: tuple[int, int] = (0, 0)


@dataclass(slots=True)
class _Queue:
    arrivals: deque[Entry] = field(default_factory=deque)
    timers: list[tuple[tuple[float, int], _Lane]] = field(default_factory=list)
    in_hand: Entry | None = None
    awaited: int = 0
    lanes_first: bool = True


class Backlog:
    """`merge(earlier, later, why)` is told when an entry comes to stand for the one before it."""

    def __init__(self, settings: Settings, merge: Callable[[Entry, Entry, str], None]) -> None:
        self.pending = 0
        self._settings = settings
        self._merge = merge
        self._queues: dict[int, _Queue] = {0: _Queue()}
        self._lanes: dict[str, _Lane] = {}
        self._crowded: set[_Lane] = set()
        self._held: dict[str, float] = {}
        self._tickets = itertools.count()
        self._bytes = self._in_lanes = self._bytes_in_lanes = self._spared = self._bytes_spared = 0

    def add(self, entries: Sequence[Entry]) -> set[int]:
        """Return the workers that have got something."""
        workers, reached = self._settings.workers, set()
        for entry in entries:
            # Not hash(), which differs from one process to the next.
            worker = zlib.crc32(entry.key.encode()) % workers if workers > 1 else 0
            queue = self._queues.get(worker) or self._queues.setdefault(worker, _Queue())
            queue.arrivals.append(entry)
            entry.awaited = entry.origin == "initial" and entry.attempts <= entry.crashes
            queue.awaited += entry.awaited
            self._bytes += entry.size
            reached.add(worker)
        self.pending += len(entries)
        return reached

    def room(self) -> int:
        """How many more events may be read.

        The first and the newest event of each waiting object that still exists are not counted. The index
        bounds their number, and they would otherwise hold up every other object.
        """
        if self._bytes - self._bytes_spared >= self._settings.max_pending_bytes:
            return 0
        return max(0, self._settings.max_pending - self.pending + self._spared)

    def awaits(self, worker: int) -> bool:
        """Whether SYNCED must still wait for objects of the first list."""
        return worker in self._queues and self._queues[worker].awaited > 0

    def has_work(self, worker: int) -> bool:
        queue = self._queues.get(worker)
        return queue is not None and bool(queue.in_hand or queue.arrivals or queue.timers)

    def next_due(self, worker: int) -> float | None:
        queue = self._queues.get(worker)
        return queue.timers[0][0][0] if queue and queue.timers else None

    def busy_keys(self) -> set[str]:
        return {entry.key for entry in self._heads(None)}

    def entries(self) -> set[Entry]:
        return {*self._heads(None), *(entry for lane in self._lanes.values() for entry in lane.entries)}

    def oldest(self) -> float | None:
        return min((entry.arrived for entry in self._heads(1)), default=None)

    def _heads(self, depth: int | None) -> Iterator[Entry]:
        for queue in self._queues.values():
            yield from itertools.islice(queue.arrivals, depth)
            if queue.in_hand:
                yield queue.in_hand
        yield from (lane.entries[0] for lane in self._lanes.values())

    def take(self, worker: int, now: float) -> Entry | None:
        """Return the worker's next event. It is returned again until `done`, `retry` or `postpone`."""
        queue = self._queues.get(worker)
        if queue is None:
            return None
        if queue.in_hand is None:
            # In turns, so that neither a flood nor a Retry(0) starves the other side.
            entry = self._from_lanes(queue, now) if queue.timers and queue.lanes_first else None
            queue.lanes_first = entry is None
            queue.in_hand = entry or self._from_arrivals(queue) or self._from_lanes(queue, now)
        return queue.in_hand

    def _from_arrivals(self, queue: _Queue) -> Entry | None:
        while queue.arrivals:
            entry = queue.arrivals.popleft()
            if entry.key not in self._lanes and not self._settings.debounce:
                return entry
            self._join_lane(queue, entry)
        return None

    def _from_lanes(self, queue: _Queue, now: float) -> Entry | None:
        if self._settings.debounce:
            # A burst may have gone on since its lane was timed.
            self._from_arrivals(queue)
        while queue.timers and queue.timers[0][0][0] <= now:
            ticket, lane = heapq.heappop(queue.timers)
            if ticket is lane.ticket:
                lane.ticket = None
                if lane.due <= now:
                    return lane.entries[0]
                self._schedule(queue, lane, lane.due)
        return None

    def done(self, worker: int, succeeded: bool) -> None:
        """Remove the event in hand. Only a success gives its object the whole of `retry_for` again."""
        queue, entry = self._release(worker)
        self._forget(queue, entry)
        if succeeded or entry.type is EventType.DELETED:
            self._held.pop(entry.key, None)
        elif entry.held:
            self._held[entry.key] = entry.held
        if lane := self._lanes.get(entry.key):
            self._count_in_lanes(lane.entries.pop(0), -1)
            lane.failed, lane.retried_at = False, None
            self._spare(lane)
            if lane.entries:
                self._schedule(queue, lane, self._first_try(lane))
            else:
                del self._lanes[entry.key]
                self._crowded.discard(lane)

    def postpone(self, worker: int, until: float) -> None:
        """Let the event in hand come again later, and its object's later events after it."""
        self._wait(*self._release(worker), until).retried_at = None

    def retry(self, worker: int, retry: Retry, now: float, delay: float) -> bool:
        """Postpone the event in hand. Return False, and keep it in hand, if `retry_for` has run out."""
        entry = self._queues[worker].in_hand
        assert entry is not None
        lane = self._lanes.get(entry.key)
        entry.held = max(entry.held, self._held.get(entry.key, 0.0))
        waited = 0.0
        if lane and lane.retried_at is not None and lane.counted:
            waited, lane.counted = now - lane.retried_at, False
        if retry.counted and self._settings.retry_for is not None:
            entry.held += waited
            left = self._settings.retry_for - entry.held
            if left < _ROUNDING:
                return False
            delay = min(delay, left)
        queue, _ = self._release(worker)
        lane = self._wait(queue, entry, now + delay)
        lane.retried_at, lane.counted = now, retry.counted
        for waiting in lane.entries if queue.awaited else ():
            self._stop_awaiting(queue, waiting)
        self._make_room(queue, lane)
        return True

    def _release(self, worker: int) -> tuple[_Queue, Entry]:
        queue = self._queues[worker]
        entry, queue.in_hand = queue.in_hand, None
        assert entry is not None
        lane = self._lanes.get(entry.key)
        if lane and lane.retried_at is not None and lane.counted:
            # The wait ended in something other than another Retry, and it counts all the same.
            entry.held += lane.due - lane.retried_at
        return queue, entry

    def _wait(self, queue: _Queue, entry: Entry, until: float) -> _Lane:
        lane = self._lanes.get(entry.key)
        if lane is None:
            lane = self._lanes[entry.key] = _Lane([entry])
            self._count_in_lanes(entry, 1)
            self._spare(lane)
        lane.failed = True
        self._schedule(queue, lane, until)
        return lane

    def _join_lane(self, queue: _Queue, entry: Entry) -> None:
        lane = self._lanes.get(entry.key) or self._lanes.setdefault(entry.key, _Lane([]))
        lane.changed_at = arrived = entry.arrived
        if self._settings.debounce and lane.entries and self._supersedes(entry, lane):
            earlier = lane.entries.pop()
            if not lane.entries and lane.failed:
                if lane.retried_at is not None and lane.counted and lane.retried_at < arrived:
                    earlier.held += arrived - lane.retried_at
                lane.failed, lane.retried_at = False, None
            else:
                entry.arrived = earlier.arrived
            self._absorb(queue, earlier, entry, "debounced")
        lane.entries.append(entry)
        self._count_in_lanes(entry, 1)
        self._spare(lane)
        if not lane.failed:
            self._schedule(queue, lane, self._first_try(lane))
        elif lane.retried_at is not None:
            self._stop_awaiting(queue, entry)
            self._make_room(queue, lane)

    def _supersedes(self, entry: Entry, lane: _Lane) -> bool:
        last = lane.entries[-1]
        if not _mergeable(last, entry):
            return False
        if lane.retried_at is not None and len(lane.entries) == 1:
            return True
        # One that crashed keeps its place, so that it ends as a dead letter if it must.
        return entry.type is EventType.MODIFIED and not last.crashes

    def _first_try(self, lane: _Lane) -> float:
        first, debounce = lane.entries[0], self._settings.debounce
        in_burst = first.type is EventType.MODIFIED and first.origin in ("watch", "relist")
        if debounce and in_burst and len(lane.entries) == 1:
            return min(lane.changed_at + debounce, first.arrived + self._settings.debounce_max)
        return first.arrived

    def _schedule(self, queue: _Queue, lane: _Lane, due: float) -> None:
        lane.due = due
        if lane.ticket is None or due < lane.ticket[0]:
            lane.ticket = (due, next(self._tickets))
            heapq.heappush(queue.timers, (lane.ticket, lane))

    def _make_room(self, queue: _Queue, lane: _Lane) -> None:
        """Merge the `modified` events behind each Retry, once those that wait fill the backlog."""
        if len(lane.entries) > 2:
            self._crowded.add(lane)
        settings = self._settings
        if self._in_lanes < settings.max_pending and self._bytes_in_lanes < settings.max_pending_bytes:
            return
        while self._crowded:
            lane = self._crowded.pop()
            if lane.retried_at is None:
                continue
            # The first entry stays: another worker may be running it.
            kept = lane.entries[:2]
            for entry in lane.entries[2:]:
                if entry.type is EventType.MODIFIED and _mergeable(kept[-1], entry):
                    self._absorb(queue, kept.pop(), entry, "merged")
                kept.append(entry)
            lane.entries = kept

    def _absorb(self, queue: _Queue, earlier: Entry, later: Entry, why: str) -> None:
        self._merge(earlier, later, why)
        self._count_in_lanes(earlier, -1)
        self._forget(queue, earlier)

    def _forget(self, queue: _Queue, entry: Entry) -> None:
        self.pending -= 1
        self._bytes -= entry.size
        if entry.awaited:
            self._stop_awaiting(queue, entry)

    def _stop_awaiting(self, queue: _Queue, entry: Entry) -> None:
        queue.awaited -= entry.awaited
        entry.awaited = False

    def _count_in_lanes(self, entry: Entry, sign: int) -> None:
        self._in_lanes += sign
        self._bytes_in_lanes += sign * entry.size

    def _spare(self, lane: _Lane) -> None:
        exists = lane.entries and lane.entries[-1].type is not EventType.DELETED
        ends = {lane.entries[0], lane.entries[-1]} if exists else set()
        count, size = len(ends), sum(entry.size for entry in ends)
        self._spared += count - lane.spared[0]
        self._bytes_spared += size - lane.spared[1]
        lane.spared = count, size


def _mergeable(earlier: Entry, later: Entry) -> bool:
    return (
        earlier.type is EventType.MODIFIED
        and earlier.uid == later.uid
        and "replay" not in (earlier.origin, later.origin)
    )
