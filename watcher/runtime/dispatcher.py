"""What one watcher's workers share: the backlog, and whether the watcher goes on.

It starts no thread and reads time only from its clock, so the test harness runs it as it is.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from watcher.cluster.client import Cluster
from watcher.journal.journal import Journal
from watcher.journal.records import Entry
from watcher.model.clock import Clock
from watcher.model.errors import Interrupted, WatcherError, WatcherFailed
from watcher.model.logs import describe, logger
from watcher.model.outcomes import Retry, is_clean
from watcher.model.secrets import hide_urls
from watcher.runtime.backlog import Backlog
from watcher.runtime.cache import Cache
from watcher.runtime.figures import Figures
from watcher.runtime.instance import Instance
from watcher.runtime.setbacks import Setbacks
from watcher.runtime.spec import ChildSpec
from watcher.runtime.status import Phase, Status
from watcher.runtime.worker import Worker


@dataclass(frozen=True)
class Ending:
    """Why every instance is to terminate. Unless it is final, fresh ones follow."""

    reason: Any
    final: bool = True
    error: BaseException | None = None


SHUTDOWN = Ending("shutdown")


@dataclass(frozen=True)
class Surroundings:
    cluster: Cluster
    clock: Clock
    max_restarts: int
    strict: bool
    """Whether a first `init` that raises ends the watcher."""
    may_run: Callable[[], bool]
    """Asked before each hook but `terminate`. Once False, it stays so."""
    spawn: Callable[[Worker], None]
    """Sets a new worker going."""
    notify: Callable[[], None]
    """Says that there is something for the owner to do or to log. It must not block."""


class Dispatcher:
    """Methods that take a worker or an instance expect `lock` to be held, unless they take it themselves."""

    journal: Journal

    def __init__(self, spec: ChildSpec, around: Surroundings) -> None:
        self.spec = spec
        self.name = spec.name
        self.kind = spec.settings.kind
        self.cluster, self.clock = around.cluster, around.clock
        self.strict, self.may_run = around.strict, around.may_run
        self.lock = threading.Lock()
        self.cache = Cache()
        self.backlog = Backlog(spec.settings, self._merge)
        self.setbacks = Setbacks(around.max_restarts)
        self.figures = Figures()
        self.workers: dict[int, Worker] = {}
        self.suspects: dict[int, int] = {}
        """Events that may have killed the last process, and how many more tries each must make alone."""
        self.ending: Ending | None = None
        self.initialised = False
        self.delivering = False
        self.sync_handled = False
        self._around = around
        self._room = threading.Condition(self.lock)
        self.readers_waiting = 0
        self._alone: Worker | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._synced = False
        self._init_at = 0.0
        self._restarts: deque[float] = deque(maxlen=20 * spec.settings.workers)

    # From the threads that own and feed the watcher.

    def begin(self) -> None:
        with self.lock:
            self._worker(0)

    def attach(self, journal: Journal, kind: str) -> None:
        self.journal, self.kind = journal, kind
        self.suspects = dict.fromkeys(journal.suspects, self.spec.settings.max_attempts)
        self.cache._attach(journal)
        recovered, journal.recovered = journal.recovered, []
        self.add(recovered)

    def deliver(self) -> None:
        """Let events through. Until now, the start could still fail and leave no trace."""
        with self.lock:
            self.delivering = True
            for index in range(self.spec.settings.workers):
                if index in self.workers or self.backlog.has_work(index):
                    self._worker(index).wake()

    def add(self, entries: Sequence[Entry]) -> None:
        if entries:
            with self.lock:
                for index in self.backlog.add(entries):
                    if self.delivering:
                        self._worker(index).wake()

    def wait_for_room(self) -> int:
        with self.lock:
            while not self.ended:
                if room := self.backlog.room():
                    return room
                self.readers_waiting += 1
                self._room.wait()
                self.readers_waiting -= 1
        raise Interrupted("the watcher is stopping")

    def send(self, message: Any) -> None:
        with self.lock:
            if self.ended:
                raise WatcherError(f"{self.name} is not running, so it cannot take a message")
            for worker in self.workers.values():
                worker.mailbox.check_room()
            for worker in map(self._worker, range(self.spec.settings.workers)):
                worker.mailbox.put(message)
                worker.wake()

    def stop(self) -> None:
        with self.lock:
            self._end(SHUTDOWN)

    def fail(self, error: BaseException) -> None:
        with self.lock:
            self._end(Ending(error, error=error))

    def run_stop_callbacks(self) -> None:
        with self.lock:
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                logger(watcher=self.name).error("an at_stop callback failed", error=describe(error))

    @property
    def ended(self) -> bool:
        return self.ending is not None and self.ending.final

    def status(self) -> Status:
        now, limit = self.clock.now(), self.spec.settings.stuck_after
        with self.lock:
            workers, figures, oldest = self.workers.values(), self.figures, self.backlog.oldest()
            self._synced = self._synced or (
                self.sync_handled and not any(map(self.backlog.awaits, self.workers))
            )
            began = [since for worker in workers if (since := worker.busy_since) is not None]
            return Status(
                self.name,
                self._phase(),
                temporary=self.spec.restart == "temporary",
                synced=self._synced,
                pending=self.backlog.pending,
                dead_letters=self.journal.store.dead_letters if hasattr(self, "journal") else 0,
                restarts=figures.restarts,
                error=self.setbacks.latest,
                stuck=limit is not None and now - min(began, default=now) >= limit,
                objects=len(self.cache),
                oldest_pending=None if oldest is None else max(0.0, now - oldest),
                events={(str(type), why): n for (type, why), n in figures.events.items()},
                hook_seconds=figures.hook_seconds,
                hook_calls=figures.hook_calls(),
                tallies=dict(figures.tallies),
            )

    def _phase(self) -> Phase:
        if self.ended:
            return "stopping"
        if not self.delivering:
            return "starting"
        first = self.workers[0].instance
        return "running" if first and first.initialised and not self.ending else "restarting"

    def _worker(self, index: int) -> Worker:
        worker = self.workers.get(index)
        if worker is None:
            worker = self.workers[index] = Worker(self, index)
            worker.init_at = self._init_at
            if not self.ended:
                self._around.spawn(worker)
        return worker

    # From workers, about events.

    def take(self, worker: Worker, now: float) -> Entry | None:
        if not self.delivering or (self._alone and self._alone is not worker):
            return None
        entry = self.backlog.take(worker.index, now)
        if entry and entry.seq in self.suspects:
            self._alone = worker
            if any(other.has_event for other in self.workers.values() if other is not worker):
                return None
        worker.has_event = entry is not None
        return entry

    def _merge(self, earlier: Entry, later: Entry, why: str) -> None:
        self.journal.merge(earlier, later)
        self.figures.events[earlier.type, why] += 1
        if why == "merged":
            self._around.notify()

    def next_due(self, worker: Worker) -> float | None:
        return self.backlog.next_due(worker.index) if self.delivering and not self._alone else None

    def done(self, worker: Worker, entry: Entry, outcome: str) -> None:
        self.backlog.done(worker.index, outcome == "handled")
        self._settled(worker, entry, outcome)

    def retry(self, worker: Worker, entry: Entry, retry: Retry) -> bool:
        """Return False if the event's time has run out."""
        delay = self.clock.delay(entry.attempts - entry.crashes) if retry.after is None else retry.after
        if not self.backlog.retry(worker.index, retry, self.clock.now(), delay):
            return False
        self.journal.store.postpone(entry)
        self._settled(worker, entry, "retried")
        return True

    def crashed_on(self, worker: Worker, entry: Entry, summary: str) -> None:
        with self.lock:
            self.setbacks.latest = summary
            self.backlog.postpone(worker.index, self.clock.now() + self.clock.delay(entry.crashes))
            self.journal.store.postpone(entry)
            self._settled(worker, entry, "crashed")

    def _settled(self, worker: Worker, entry: Entry, outcome: str) -> None:
        self.figures.events[entry.type, outcome] += 1
        worker.has_event = False
        if self._alone:
            # A Retry does not clear it: the next try may be the one that kills.
            if (tries := self.suspects.pop(entry.seq, 0)) > 1 and outcome == "retried":
                self.suspects[entry.seq] = tries - 1
            self._alone = None if self._alone is worker else self._alone
            self._wake_all()
        if self.readers_waiting:
            self.offer_room(all_there_is=outcome == "retried")

    def offer_room(self, all_there_is: bool) -> None:
        """Wake paused readers. While more room is coming, a tenth is waited for: each read costs a commit."""
        enough = 1 if all_there_is else self.spec.settings.max_pending / 10
        if self.readers_waiting and self.backlog.room() >= enough:
            self._room.notify_all()

    def tally(self, name: str, labels: Mapping[str, str]) -> None:
        with self.lock:
            self.figures.tally(name, labels)

    # From workers, about their lives.

    def init_returned(self) -> None:
        if not self.initialised:
            self.initialised = True
            self._around.notify()

    def set_back(
        self, summary: str, error: BaseException, *, worker: int | None = None, uid: str | None = None
    ) -> None:
        with self.lock:
            if worker is not None:
                self.setbacks.failed(worker)
            if uid is not None:
                self.setbacks.lost(uid)
            self.setbacks.latest = summary
            if self.setbacks.too_many:
                self._end(Ending(error, error=self._no_progress()))

    def stop_returned(self, reason: Any, worker: int = 0) -> None:
        clean, restart = is_clean(reason), self.spec.restart
        again = restart == "permanent" or (restart == "transient" and not clean)
        summary = f"stopped with the reason {hide_urls(repr(reason))[:200]}"
        with self.lock:
            if self.ended or (self.ending and again):
                return
            error = None if clean else WatcherFailed(f"{self.name} {summary}")
            if again:
                self.setbacks.stops += 1
                if not clean:
                    self.setbacks.failed(worker)
                    self.setbacks.latest = summary
                if not clean and self.setbacks.too_many:
                    again, error = False, self._no_progress()
                waits = self.setbacks.stops - 1 if clean else self.setbacks.count
                self._init_at = self.restart_time(waits)
            self._end(Ending(reason, final=not again, error=error))
        log = logger(watcher=self.name)
        (log.info if clean else log.warning)(f"a hook {summary}", restarting=again)

    def restart_time(self, waits: int) -> float:
        """When to run `init` again. A loop that looks like progress is slowed down too."""
        now = self.clock.now()
        self._restarts.append(now)
        racing = len(self._restarts) == self._restarts.maxlen and now - self._restarts[0] < 1
        return now + (self.clock.delay(waits or 1) if waits or racing else 0.0)

    def _no_progress(self) -> WatcherFailed:
        return WatcherFailed(
            f"{self.name} makes no progress: it has failed {self.setbacks.count} times in a row, "
            f"last with {self.setbacks.latest}"
        )

    def terminated(self, worker: Worker) -> None:
        worker.has_event = False
        if self.ending and not self.ended and not any(other.instance for other in self.workers.values()):
            self.ending = None
            for other in self.workers.values():
                other.init_at = self._init_at
            self._wake_all()

    def ask_to_stop(self, instance: Instance) -> None:
        instance.stopping.set()
        self._callbacks += instance.stop_callbacks
        instance.stop_callbacks.clear()
        self._around.notify()

    def _end(self, ending: Ending) -> None:
        if self.ended:
            return
        self.ending = ending
        for worker in self.workers.values():
            if worker.instance:
                self.ask_to_stop(worker.instance)
        self._wake_all()
        self._room.notify_all()
        self._around.notify()

    def _wake_all(self) -> None:
        for worker in self.workers.values():
            worker.wake()
