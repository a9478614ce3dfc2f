"""One watcher's journal and queue, kept in step and made safe for threads.

Readers put batches in with `consume`. Workers take events out with `borrow`, and report each with `finish`,
`postpone` or `give_back`. The dispatcher starts no thread, calls no hook and reads time only from its clock,
so the test harness and the simulation run it as it is.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from watcher.delivery.asks import Asks
from watcher.delivery.backlog import Pause, waiting
from watcher.delivery.counters import Counters, Counts
from watcher.delivery.policy import RetryAt
from watcher.delivery.quarantine import Quarantine
from watcher.delivery.queue import CRASHED, RETRYING, SCHEDULED, Queue
from watcher.delivery.revisits import Freshness, Revisits
from watcher.delivery.roster import Roster
from watcher.journal.journal import Journal
from watcher.journal.records import Attempt, Commit, Entry, Finished, UsedKeys
from watcher.journal.waiting import PendingAction, WaitingObject
from watcher.model.errors import Interrupted
from watcher.model.events import Origin
from watcher.model.notes import Notes
from watcher.model.observations import Listed, Observation, Relisting, Rewound, StreamItem, Watched
from watcher.model.outbox import Item
from watcher.model.settings import Settings
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger
from watcher.watch.shared_watch import SharedWatch

_MERGE_LOG_INTERVAL = 10.0
_COMMIT_RETRY = 0.1
_REVISITS_AT_ONCE = 500
_FEWEST_PREFETCHED = 8
_NOBODY = -1


class Dispatcher:
    """Safe from any thread. Workers are known by their numbers.

    `wake(worker)` has a worker ask again, and `notify()` has the owner call `tick`. Neither may block.
    """

    journal: Journal

    def __init__(
        self, settings: Settings, clock: Clock, wake: Callable[[int], None], notify: Callable[[], None]
    ) -> None:
        self.delivering = False
        self.sync_round = 1
        """It rises whenever every instance is to get SYNCED again."""
        self.shared_watch = SharedWatch(self._commit_at_once)
        self._settings = settings
        self._clock = clock
        self._wake = wake
        self._notify = notify
        # Held across a commit, so that events enter the queue in the journal's order.
        self._commit_lock = threading.Lock()
        # No I/O runs under this one. It is re-entrant for a signal handler that reads the status.
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)
        self._pause = Pause(settings)
        self._asks = Asks()
        self._closed = False
        everyone = range(settings.workers)
        teams = [everyone] if settings.pooled else [range(n, n + 1) for n in everyone]
        self._rosters = [Roster(team) for team in teams]
        self._queue = Queue(settings, len(teams), self._merge)
        self._quarantine = Quarantine()
        self._waiting_suspects: dict[int, Entry] = {}
        self._awaiting_sync: set[int] = set()
        self._counters = Counters()
        self._alarm = math.inf
        self._resync_at = math.inf
        self._merges_logged = 0
        self._merge_log_at = 0.0

    # From the owner.

    def attach(self, journal: Journal, freshness: Freshness) -> None:
        self.journal, self.freshness = journal, freshness
        self._revisits = Revisits(journal, self._clock, freshness)
        # An outbox holds nothing that could kill a process, and a batch of it must not be sent one by one.
        suspects = () if self._settings.outbox else journal.suspects
        self._quarantine = Quarantine(suspects, self._settings.max_attempts)
        with self._lock:
            self._counters.events.update((type, "dead_letter") for type in journal.abandoned)
        recovered, journal.recovered = journal.recovered, []
        self._add(recovered)
        self._obey(self._clock.now())

    def fix_start(self) -> None:
        """Until now, the start could still fail and leave no trace."""
        with self._commit_lock:
            self.journal.mark_started()

    def deliver(self) -> None:
        """Let events through."""
        with self._lock:
            self.delivering = True
            self._resync_at = self._clock.now() + (self._settings.resync or math.inf)
            self._announce_sync()
            self._offer_all()

    def tick(self) -> float | None:
        """Do what is due, and return when to be called next at the latest."""
        now = self._clock.now()
        self._obey(now)
        commit_at, log_at = self._commit_due(now), self._log_merges(now)
        with self._lock:
            if self._alarm <= now:
                self._alarm = math.inf
                self._offer_all()
            news = self._pause.news(self._queue, now)
            due = min(self._alarm, commit_at, log_at, self._pause.next_look(now))
        if news is not None:
            self._pause.log(news)
        return None if due == math.inf else due

    def close(self) -> None:
        """Let the readers that wait for room go."""
        with self._lock:
            self._closed = True
            self._room.notify_all()

    def counts(self) -> Counts:
        with self._lock:
            now, times = self._clock.now(), (self._queue.oldest(), self._queue.oldest_failing())
            oldest, failing = (None if time is None else max(0.0, now - time) for time in times)
            return self._counters.snapshot(self._queue.pending, oldest, failing, self._pause.is_on(now))

    def waiting(self) -> list[WaitingObject]:
        with self._lock:
            return waiting(self._queue, self._settings.name, self._clock.now())

    def pending(self) -> list[Entry]:
        with self._lock:
            return list(self._queue.entries())

    def first_list_is_handled(self) -> bool:
        return self.delivering and not any(map(self._queue.awaits, range(len(self._rosters))))

    def _obey(self, now: float) -> None:
        if asks := self.journal.store.asks():
            with self._lock:
                batching = range(self._settings.workers if self._settings.batch_size else 0)
                self._asks.apply(asks, self._queue, batching, now)
                self._offer_all()
                for worker in list(self._asks.lent):
                    self._wake(worker)

    def _commit_due(self, now: float) -> float:
        # A reader may hold the lock for as long as the journal is down, and the owner has other work.
        if not self._commit_lock.acquire(blocking=False):
            return now + _COMMIT_RETRY
        try:
            self._add(self.journal.replay())
            if self._revisits.next_due() <= now:
                self._add(
                    self.journal.revisit(self._revisits.take_due(now, min(self.room(), _REVISITS_AT_ONCE)))
                )
            if self._resync_at <= now:
                self._resync()
                self._resync_at = now + (self._settings.resync or math.inf)
        finally:
            self._commit_lock.release()
        revisit_at = self._revisits.next_due()
        return min(
            self._resync_at, now + _COMMIT_RETRY if revisit_at <= now and not self.room() else revisit_at
        )

    def _resync(self) -> None:
        # Round after round would keep the backlog full, and real changes unread.
        if not self._pause.readers:
            self._add(self.journal.resync({entry.key for entry in self.pending()}))

    def _log_merges(self, now: float) -> float:
        unlogged = self._counters.events["modified", "merged"] - self._merges_logged
        if unlogged and now >= self._merge_log_at:
            logger(watcher=self._settings.name).warning(
                "events behind a Retry fill the backlog; merged each object's into its newest",
                merged=unlogged,
            )
            self._merges_logged += unlogged
            self._merge_log_at = now + _MERGE_LOG_INTERVAL
            return math.inf
        return self._merge_log_at if unlogged else math.inf

    # From readers.

    def consume(self, items: Iterable[StreamItem]) -> None:
        """Commit each of a reader's items before asking for the next."""
        for item in items:
            if isinstance(item, Watched):
                self._commit_in_parts(item)
            elif isinstance(item, Listed):
                self._wait_for_disk(item.observations)
                with self._commit_lock:
                    self._add(
                        self.journal.listed(item.namespace, item.observations, item.first, item.version)
                    )
            elif isinstance(item, Relisting):
                self._wait_for_room()
            elif isinstance(item, Rewound):
                with self._commit_lock:
                    self.journal.rewound()
            else:
                self._notify()
            # Or a page of a list would stay in memory while the next is read.
            del item

    def commit(self, batch: Watched) -> None:
        """Take a batch whether or not there is room."""
        with self._commit_lock:
            self._add(self.journal.watched(batch.namespace, batch.observations, batch.position))

    def commit_with(self, change: Callable[[], Sequence[Entry]]) -> None:
        """Call one of the journal's methods that return new entries, whether or not there is room."""
        with self._commit_lock:
            self._add(change())

    def show_again(self, keys: Iterable[str], origin: Origin) -> None:
        """Deliver these objects once more, as they are now."""
        with self._commit_lock:
            self._add(self.journal.show_again(keys, origin))

    def receive(self, items: Sequence[Item], rows: Sequence[int]) -> None:
        """Take items from the outbox whether or not there is room, and remove these rows of its table."""
        with self._commit_lock:
            self._add(self.journal.receive(items, rows))

    def overflows(self) -> bool:
        """Whether an outbox is past its bound. Its oldest events then become dead letters."""
        return self._queue.pending > self._settings.max_pending

    def room(self) -> int:
        """How many events `consume` can take without waiting."""
        with self._lock:
            return self._queue.room()

    def _commit_at_once(self, worker: int, batch: Watched) -> bool:
        """Take a batch that an idle worker has read, unless that would mean waiting."""
        with self._lock:
            if len(batch.observations) > self._queue.room():
                return False
            self._rosters[self._partition(worker)].is_awake(worker)
        if not self._commit_lock.acquire(blocking=False):
            return False
        try:
            self._add(self.journal.watched(batch.namespace, batch.observations, batch.position))
        finally:
            self._commit_lock.release()
        return True

    def _commit_in_parts(self, batch: Watched) -> None:
        rest = batch.observations
        while True:
            room = self._wait_for_room() if rest else 0
            part, rest = rest[:room], rest[room:]
            self._wait_for_disk(part)
            self.commit(Watched(batch.namespace, part, part[-1].version if rest else batch.position))
            if not rest:
                return

    def _wait_for_disk(self, observations: Sequence[Observation]) -> None:
        if observations and self.journal.store.durable:
            self.journal.store.wait_for_disk(sum(len(seen.raw) for seen in observations))

    def _wait_for_room(self) -> int:
        with self._lock:
            while not self._closed:
                if room := self._queue.room():
                    return room
                if self._pause.reader_waits(self._clock.now()):
                    self._notify()
                self._room.wait()
                self._pause.reader_goes_on(self._clock.now())
        raise Interrupted("the watcher is stopping")

    def _add(self, entries: Sequence[Entry]) -> None:
        if entries:
            with self._lock:
                for partition in self._queue.add(entries):
                    self._offer(partition)

    def _merge(self, earlier: Entry, later: Entry, why: str) -> None:
        if earlier.origin == "revisit":
            self.journal.finish([Finished(earlier, "filtered")])
            self._set_alarm(self._revisits.put_off(earlier))
        else:
            self.journal.merge(earlier, later)
        self._quarantine.pop(earlier.seq, None)
        self._counters.events[earlier.type, why] += 1
        if why == "merged":
            self._notify()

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

    def asks_for(self, worker: int) -> dict[int, PendingAction] | None:
        """Take the retries and skips that may concern the failed batch that this worker holds."""
        if worker not in self._asks.lent:
            return None
        with self._lock:
            return self._asks.lent.pop(worker)

    def is_skipped(self, entry: Entry) -> bool:
        return entry.seq in self._asks.skipped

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

    def may_revisit(self, entry: Entry) -> bool:
        """Whether a revisit's event may go to the hook. If not, it is to be finished as filtered."""
        return self._revisits.holds(entry)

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
        revisit_at = (
            min(map(self._revisits.schedule, notes.revisits), default=math.inf) if notes else math.inf
        )
        with self._lock:
            if seconds is not None:
                self._counters.count_call(seconds)
            for done in finished:
                entry = done.entry
                self._counters.events[entry.type, done.outcome] += 1
                self._queue.done(entry, succeeded=done.outcome == "handled")
                if entry.origin == "revisit":
                    revisit_at = min(revisit_at, self._revisits.put_off(entry))
            if revisit_at < self._alarm:
                self._set_alarm(revisit_at)
            self._released(worker, cleared=first)

    def postpone(self, worker: int, entry: Entry, retry: RetryAt) -> None:
        """Have a borrowed event come again. Only its object's later events wait for it."""
        self.keep_waiting(entry, retry)
        self._acquit(entry)
        with self._lock:
            self._queue.put_back(entry, CRASHED if retry.crashed else RETRYING)
            cleared = retry.crashed or self._quarantine.survived(entry)
            self._released(worker, cleared=entry if cleared else None)
            self._offer_room(all_there_is=True)

    def keep_waiting(self, entry: Entry, retry: RetryAt) -> None:
        """Record that a borrowed event has failed, and when it comes again. Its key stays lent."""
        entry.due, entry.held, entry.error = retry.at, retry.held, retry.why
        entry.retried_at = self._clock.now() if retry.counted else None
        self.journal.store.postpone(entry)
        with self._lock:
            self._counters.events[entry.type, "crashed" if retry.crashed else "retried"] += 1

    def set_aside(self, entries: Sequence[Entry]) -> None:
        """Record that borrowed events are no longer running. Their keys stay lent."""
        for entry in entries:
            self.journal.store.postpone(entry)

    def give_back(self, worker: int, entries: Sequence[Entry]) -> None:
        """Return borrowed events that are neither done nor failed: all that the worker has of their keys."""
        self.set_aside(entries)
        self._acquit(entries[0])
        with self._lock:
            for entry in {entry.key: entry for entry in reversed(entries)}.values():
                self._queue.put_back(entry, SCHEDULED)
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
        if self._awaiting_sync:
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
            self._notify()

    def _announce_sync(self) -> None:
        for worker in [w for w in self._awaiting_sync if not self._queue.awaits(self._partition(w))]:
            self._awaiting_sync.remove(worker)
            self._wake(worker)

    def _offer_room(self, all_there_is: bool) -> None:
        """Wake paused readers. While more room is coming, a tenth is waited for: each read costs a commit."""
        enough = 1 if all_there_is else self._settings.max_pending / 10
        if self._pause.readers and self._queue.room() >= enough:
            self._room.notify_all()
