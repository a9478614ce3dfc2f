"""The way out: one watcher's backlog, lent to its workers and kept in step with the journal.

Workers take events with `borrow`, and report each with `finish`, `postpone` or `give_back`. The lender starts
no thread, calls no hook and reads time only from its clock, so the test harness runs it as it is.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from watcher.delivery.backlog import Pause, waiting
from watcher.delivery.counters import Counters, Counts
from watcher.delivery.policy import RetryAt
from watcher.delivery.quarantine import Quarantine
from watcher.delivery.queue import CRASHED, RETRYING, SCHEDULED, Queue, State
from watcher.delivery.revisits import Freshness, Revisits
from watcher.delivery.roster import Roster
from watcher.journal.journal import Journal
from watcher.journal.records import Attempt, Commit, Entry, Finished, UsedKeys
from watcher.journal.waiting import PendingAction, WaitingObject, by_object
from watcher.model.notes import Notes
from watcher.model.settings import Settings
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger

_MERGE_LOG_INTERVAL = 10.0
_FEWEST_PREFETCHED = 8
_NOBODY = -1


class Lender:
    """Safe from any thread. Workers are known by their numbers.

    `wake(worker)` has a worker ask again, and `wake_timers()` asks for a `tick`. Neither may block.
    """

    journal: Journal

    def __init__(
        self, settings: Settings, clock: Clock, wake: Callable[[int], None], wake_timers: Callable[[], None]
    ) -> None:
        self.delivering = False
        self.sync_round = 1
        """It rises whenever every instance is to get SYNCED again."""
        self.skipped: set[int] = set()
        """The events that become dead letters in their turn, because somebody has asked for that."""
        self._settings = settings
        self._clock = clock
        self._wake = wake
        self._wake_timers = wake_timers
        # No I/O runs under it. It is re-entrant for a signal handler that reads the status.
        self._lock = threading.RLock()
        self._pause = Pause(settings)
        everyone = range(settings.workers)
        teams = [everyone] if settings.pooled else [range(n, n + 1) for n in everyone]
        self._rosters = [Roster(team) for team in teams]
        self._queue = Queue(settings, len(teams), self._merge)
        self._quarantine = Quarantine()
        self._waiting_suspects: dict[int, Entry] = {}
        self._awaiting_sync: set[int] = set()
        self._counters = Counters()
        self._alarm = math.inf
        self._merges_logged = 0
        self._merge_log_at = 0.0

    # From the owner and the timers.

    def attach(self, journal: Journal, freshness: Freshness) -> None:
        self.journal, self.freshness = journal, freshness
        self.revisits = Revisits(journal, self._clock, freshness)
        self._quarantine = Quarantine(journal.suspects, self._settings.max_attempts)
        recovered, journal.recovered = journal.recovered, []
        self.add(recovered)
        self.obey(journal.store.asks())

    def deliver(self) -> None:
        """Let events through."""
        with self._lock:
            self.delivering = True
            self._announce_sync()
            self._offer_all()

    def tick(self) -> float:
        """End the waits that are over, and return when to be called next at the latest."""
        now = self._clock.now()
        with self._lock:
            if self._alarm <= now:
                self._alarm = math.inf
                self._offer_all()
            if self._pause.readers:
                self._offer_room(all_there_is=self._queue.merge_behind_hung_calls(now))
            news = self._pause.news(self._queue, self.journal.subject.kind, now)
            due = min(self._alarm, self._pause.next_look(now))
        if news is not None:
            self._pause.log(news)
        return min(due, self._log_merges(now))

    def obey(self, asks: Mapping[int, PendingAction]) -> None:
        """Take `watcher pending retry` and `skip`. Both make an object's first event due at once."""
        if not asks:
            return
        with self._lock:
            now = self._clock.now()
            firsts = [first for first, _ in by_object(self._queue.entries()) if first.seq in asks]
            self.skipped = {first.seq for first in firsts if asks[first.seq] is PendingAction.SKIP}
            for first in firsts:
                first.due = min(first.due, now)
                self._queue.hurry(first.key, now)
            self._offer_all()

    @property
    def has_pending(self) -> bool:
        return self._queue.pending > 0

    @property
    def has_waiting_readers(self) -> bool:
        return bool(self._pause.readers)

    def counts(self) -> Counts:
        with self._lock:
            now, times = self._clock.now(), (self._queue.oldest(), self._queue.oldest_failing())
            oldest, failing = (None if time is None else max(0.0, now - time) for time in times)
            return self._counters.snapshot(self._queue.pending, oldest, failing, self._pause.is_on(now))

    def waiting(self) -> list[WaitingObject]:
        with self._lock:
            kinds = self.journal.subject.kind if self._queue.pending else ""
            return waiting(self._queue, self._settings.name, kinds, self._clock.now())

    def pending(self) -> list[Entry]:
        with self._lock:
            return list(self._queue.entries())

    def first_list_is_handled(self) -> bool:
        return self.delivering and not any(map(self._queue.awaits, range(len(self._rosters))))

    def _log_merges(self, now: float) -> float:
        unlogged = self._counters.events["modified", "merged"] - self._merges_logged
        if unlogged and now >= self._merge_log_at:
            logger(watcher=self._settings.name).warning(
                "events behind a Retry or a hung call fill the backlog; merged each object's into its newest",
                merged=unlogged,
            )
            self._merges_logged += unlogged
            self._merge_log_at = now + _MERGE_LOG_INTERVAL
            return math.inf
        return self._merge_log_at if unlogged else math.inf

    # From the intake: see `Backlog`.

    def add(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            for partition in self._queue.add(entries):
                self._offer(partition)

    def room(self, wake: Callable[[], None] | None = None) -> int:
        with self._lock:
            room = self._queue.room()
            if wake and not room and self._pause.reader_waits(wake, self._clock.now()):
                self._wake_timers()
            return room

    def _merge(self, earlier: Entry, later: Entry, why: str) -> None:
        if earlier.origin == "revisit":
            self.journal.finish([Finished(earlier, "filtered")])
            self._set_alarm(self.revisits.put_off(earlier))
        else:
            self.journal.merge(earlier, later)
        self._quarantine.pop(earlier.seq, None)
        self._counters.events[earlier.type, why] += 1
        if why == "merged":
            self._wake_timers()

    # From workers.

    def needs(self, worker: int) -> bool:
        """Whether a worker that has no instance should start one. If not, it is woken when it should."""
        partition = self._partition(worker)
        with self._lock:
            roster = self._rosters[partition]
            if worker not in roster.called:
                roster.rests(worker, has_instance=False)
                self._offer(partition)
            return worker in roster.called

    def is_synced(self, worker: int) -> bool:
        """Whether SYNCED is due to this worker. If not, it is woken when it is."""
        if worker in self._awaiting_sync:
            return False
        with self._lock:
            if self.delivering and not self._queue.awaits(self._partition(worker)):
                return True
            self._awaiting_sync.add(worker)
            return False

    def borrow(self, worker: int) -> list[Entry]:
        """Lend the worker its next event or batch. If there is none, it is woken when there is."""
        partition = self._partition(worker)
        with self._lock:
            roster, now = self._rosters[partition], self._clock.now()
            if self._quarantine:
                entry = self._borrow_in_quarantine(worker, now)
            else:
                entry = self._queue.borrow(partition, now) if self.delivering else None
            if entry is None and worker not in self._waiting_suspects:
                roster.rests(worker, has_instance=True)
            elif roster.idle or roster.called:
                roster.leaves(worker)
            entries = [] if entry is None else [entry]
            if entry and self._settings.batch_size:
                entries = self._queue.borrow_more(partition, entry, now, self._runs_alone)
            if (roster.idle and self._queue.pending) or self._quarantine:
                self._offer(partition)
            return entries

    def overflows(self) -> bool:
        return self._queue.pending > self._settings.max_pending

    def step_aside(self, worker: int) -> None:
        """Note that the worker has something else to do, so that another is called in its place."""
        partition = self._partition(worker)
        with self._lock:
            self._rosters[partition].leaves(worker)
            if suspect := self._waiting_suspects.pop(worker, None):
                self._queue.put_back(suspect, SCHEDULED)
                self._released(worker)
            self._offer(partition)

    def prefetch(self, entry: Entry, borrowed: Sequence[Entry]) -> None:
        """Have the journal read the bodies of one of the borrowed events together with those that follow."""
        if self.journal.store.durable:
            self.journal.store.prefetch(entry, partial(self._following, entry, borrowed))

    def begin(self, entries: Sequence[Entry]) -> None:
        """Count an attempt, and see to it that the journal knows what was running if the process dies."""
        store, first = self.journal.store, entries[0]
        if store.durable:
            store.begin(entries, partial(self._upcoming, first))
        for entry in entries:
            entry.attempts += 1
        if first.seq in self._quarantine:
            # If this event is what killed the process, it will have no chance to count that afterwards.
            first.crashes += 1
            store.update(first)
            first.crashes -= 1
            store.commit(Commit())

    def finish(
        self,
        worker: int,
        finished: Sequence[Finished],
        used: UsedKeys | None = None,
        notes: Notes | None = None,
        seconds: float | None = None,
    ) -> None:
        """Mark borrowed events done, in order: handled by a call of `seconds`, filtered or dead letters."""
        self.journal.finish(finished, used, notes)
        first = finished[0].entry
        self._acquit(first)
        revisit_at = min(map(self.revisits.schedule, notes.revisits), default=math.inf) if notes else math.inf
        with self._lock:
            if seconds is not None:
                self._counters.count_call(seconds)
            for done in finished:
                entry = done.entry
                self._counters.events[entry.type, done.outcome] += 1
                self._queue.done(entry, succeeded=done.outcome == "handled")
                if entry.origin == "revisit":
                    revisit_at = min(revisit_at, self.revisits.put_off(entry))
            if revisit_at < self._alarm:
                self._set_alarm(revisit_at)
            self._released(worker, cleared=first)

    def postpone(self, worker: int, retries: Mapping[Entry, RetryAt]) -> None:
        """Have borrowed events come again: all that the worker has of their keys. Other objects go on."""
        now, (first, how) = self._clock.now(), next(iter(retries.items()))
        for entry, retry in retries.items():
            entry.due, entry.held, entry.error = retry.at, retry.held, retry.why
            entry.retried_at = now if retry.counted else None
            self.journal.store.postpone(entry)
        self._acquit(first)
        with self._lock:
            for entry in retries:
                self._counters.events[entry.type, "crashed" if how.crashed else "retried"] += 1
            self._put_back(list(retries), CRASHED if how.crashed else RETRYING)
            cleared = how.crashed or self._quarantine.survived(first)
            self._released(worker, cleared=first if cleared else None)
            self._offer_room(all_there_is=True)

    def give_back(self, worker: int, entries: Sequence[Entry]) -> None:
        """Return borrowed events that are neither done nor failed: all that the worker has of their keys."""
        for entry in entries:
            self.journal.store.postpone(entry)
        self._acquit(entries[0])
        with self._lock:
            self._put_back(entries, SCHEDULED)
            self._queue.put_first(list(dict.fromkeys(entry.key for entry in entries)))
            self._released(worker)

    def hurry(self, attempts: Iterable[Attempt]) -> None:
        """End the waits that follow these attempts, which have ended in Retry or are about to."""
        with self._lock:
            now = self._clock.now()
            for attempt in attempts:
                self._queue.hurry_after(attempt, now)
            self._offer_all()

    def count_call(self, seconds: float) -> None:
        with self._lock:
            self._counters.count_call(seconds)

    def tally(self, name: str, labels: Mapping[str, str]) -> None:
        with self._lock:
            self._counters.tally(name, labels)

    def _partition(self, worker: int) -> int:
        return 0 if self._settings.pooled else worker

    def _upcoming(self, entry: Entry, most: int) -> list[Entry]:
        with self._lock:
            return self._queue.upcoming(entry, most)

    def _following(self, entry: Entry, borrowed: Sequence[Entry], most: int) -> Sequence[Entry]:
        # Pinned workers each read ahead, into the same cache.
        rest = borrowed[borrowed.index(entry) + 1 :][:most]
        return rest or self._upcoming(entry, max(_FEWEST_PREFETCHED, most // len(self._rosters)))

    def _acquit(self, entry: Entry) -> None:
        """Commit that a suspect has not killed the process, before any other event can."""
        if entry.seq in self._quarantine:
            self.journal.store.commit(Commit())

    # Under the lock.

    def _put_back(self, entries: Sequence[Entry], state: State) -> None:
        firsts: dict[str, Entry] = {}
        for entry in entries:
            firsts.setdefault(entry.key, entry)
        for entry in firsts.values():
            self._queue.put_back(entry, state)

    def _runs_alone(self, entry: Entry) -> bool:
        return entry.crashes > 0 or entry.seq in self._quarantine

    def _borrow_in_quarantine(self, worker: int, now: float) -> Entry | None:
        entry = self._waiting_suspects.pop(worker, None)
        if entry is None and self.delivering and not self._quarantine.holds_back(worker, now):
            entry = self._queue.borrow(self._partition(worker), now)
        if entry is None or self._quarantine.may_begin(worker, entry, now):
            return entry
        self._waiting_suspects[worker] = entry
        return None

    def _released(self, worker: int, cleared: Entry | None = None) -> None:
        if self._quarantine:
            self._quarantine.released(worker, cleared)
            self._offer_all()
        if self._awaiting_sync and not self._queue.awaits(self._partition(worker)):
            self._announce_sync()
        if self._pause.readers:
            self._offer_room(all_there_is=False)

    def _offer_all(self) -> None:
        for worker in self._waiting_suspects:
            self._wake(worker)
        for partition in range(len(self._rosters)):
            self._offer(partition)

    def _offer(self, partition: int) -> None:
        """Call as many idle workers as there are keys ready, and set the alarm for the keys that wait."""
        roster = self._rosters[partition]
        if self._quarantine and self._quarantine.holds_back(_NOBODY, now := self._clock.now()):
            if self._quarantine.until > now:
                self._set_alarm(self._quarantine.until)
        elif roster.idle and self.delivering:
            now = self._clock.now()
            ready = self._queue.ready(partition, now, len(roster.idle) + len(roster.called))
            for worker in roster.call(ready):
                self._wake(worker)
            if roster.idle and (due := self._queue.next_due(partition, now)) is not None:
                self._set_alarm(due)
            if self._awaiting_sync:
                self._announce_sync()
            if self._pause.readers:
                self._offer_room(all_there_is=True)

    def _set_alarm(self, at: float) -> None:
        if at < self._alarm:
            self._alarm = at
            self._wake_timers()

    def _announce_sync(self) -> None:
        for worker in [w for w in self._awaiting_sync if not self._queue.awaits(self._partition(w))]:
            self._awaiting_sync.remove(worker)
            self._wake(worker)

    def _offer_room(self, all_there_is: bool) -> None:
        """Wake paused readers. While more room is coming, a tenth is waited for: each read costs a commit."""
        enough = 1 if all_there_is else self._settings.max_pending / 10
        if self._pause.readers and self._queue.room() >= enough:
            self._pause.wake_readers(self._clock.now())
