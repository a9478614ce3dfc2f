"""One run of one watcher: its threads, from `init` to the closing of its journal."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial

from watcher.behaviour.spec import ChildSpec
from watcher.cluster.client import info_of, sibling
from watcher.delivery.worker import Worker
from watcher.model.errors import Interrupted, WatcherError
from watcher.model.events import DELETED
from watcher.model.text import describe
from watcher.runtime.bell import Bell, Flag
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger
from watcher.runtime.threads import THREAD_RETRY, start_thread
from watcher.sources.cluster import Streams
from watcher.sources.namespace_check import check_namespaces
from watcher.sources.start_timeout import timed_out
from watcher.supervision import waits
from watcher.supervision.extension import Extension, extension_for
from watcher.supervision.group import WorkerGroup
from watcher.supervision.lifecycle import SHUTDOWN, Ending
from watcher.supervision.parking import Parked
from watcher.supervision.resumption import explain_first_start_options
from watcher.supervision.run_policy import RunPolicy
from watcher.supervision.sharding import backlog_by_shard
from watcher.supervision.status import Status
from watcher.supervision.watchdog import Watchdog
from watcher.watch.reader import Idle

# How long a worker may go without a thread, as under a limit on processes, before the watcher fails.
THREAD_PATIENCE = 30.0
_SHORTEST_WAIT = 0.05


class Run:
    """`run` and `run_until_idle` have a thread of their own, which owns all the others. Nothing else blocks.

    `on_progress` is called when the start has moved on.
    """

    def __init__(
        self, spec: ChildSpec, policy: RunPolicy, owner: object, on_progress: Callable[[], None]
    ) -> None:
        self.policy = policy
        self.started = False
        self._spec = spec
        self._owner = owner
        self._on_progress = on_progress
        self._log = logger(watcher=spec.name)
        self._clock = Clock()
        self._bell = Bell()
        self._on_wake: list[Callable[[], None]] = []
        """Has one item while the run has no thread. Whoever pops it makes the call."""
        self._connecting_since: float | None = None
        self._earlier_logins = info_of(spec.cluster).login_seconds
        self._worker_threads: dict[Worker, threading.Thread] = {}
        self._threads: set[threading.Thread] = set()
        self._exited: set[threading.Thread] = set()
        self._roaming: set[Iterator[Idle]] = set()
        """The readers that have not ended, and that may be parked or on any thread."""
        self._no_thread: dict[str, tuple[float, str]] = {}
        """For "worker" and "reader", since when no thread could be started, and why."""
        self._has_warned_of_loop = False
        stop = Flag()
        self._cluster = sibling(spec.cluster, stop, self._warn_of_loop if policy.caller_loop else None)
        self._streams = Streams(spec, policy, self._clock, stop, self._notify, self._carry)
        self.group = WorkerGroup(spec, policy, self._cluster, self._clock, self._notify, self._streams.abort)
        self._watchdog = Watchdog(self.group.dependencies)
        self._extension: Extension | None = None

    @property
    def streams(self) -> Streams:
        return self._streams

    @property
    def stream_error(self) -> str | None:
        return self._streams.error or (self._extension.error if self._extension else None)

    @property
    def is_idle(self) -> bool:
        """Whether it has given up its thread, and has not been woken since."""
        return bool(self._on_wake)

    def run(self) -> Ending:
        """Return once every other thread has been joined."""
        return self.run_until_idle(may_leave=lambda: False) or SHUTDOWN

    def run_until_idle(self, may_leave: Callable[[], bool]) -> Ending | None:
        """Like `run`, but return None once no worker has a thread and nothing is timed, if `may_leave()`.

        The readers go on. Call `when_woken` then, and this again on any thread.
        """
        with waits.working_for(self._owner):
            try:
                with contextlib.suppress(Interrupted):
                    if not self.started:
                        self._start()
                    while not self.group.ended:
                        if self._spec.settings.kinds.several:
                            self.group.kinds_listed(self._streams.complete_kinds())
                        due = self._tend(self.group.dispatcher.tick())
                        if due is None and not (self._worker_threads or self._bell.rung) and may_leave():
                            return None
                        self._wait(due)
            except BaseException as error:
                self.group.fail(error)
            self._wind_down()
        return self.group.ending or SHUTDOWN

    def when_woken(self, callback: Callable[[], None]) -> None:
        """Call back once, as soon as the idle run has something to do. The callback may take no lock."""
        self._on_wake.append(callback)
        if self._bell.rung:
            self._notify()

    def lacks_thread(self, error: WatcherError, role: str = "worker") -> None:
        """Show in the status that a thread could not be started, and fail if that has lasted."""
        now = self._clock.now()
        if (lack := self._no_thread.get(role)) is None:
            lack = self._no_thread[role] = (now, describe(error))
            self._log.error(f"cannot start a {role}; its events wait", error=describe(error))
        if now - lack[0] >= THREAD_PATIENCE or not self.group.initialised:
            self.group.fail(error)

    def enforce_start_timeout(self) -> float | None:
        """Return the seconds after which to call this again."""
        since, limit = self._connecting_since, self._spec.settings.start_timeout
        if (
            self.started
            or since is None
            or limit is None
            or not self.policy.start_is_awaited
            or self.group.ended
        ):
            return None
        # A long list is no fault, so each page starts the time anew.
        awaited = self._streams.awaited
        heard = [reader.heard or since for reader in awaited or ()]
        if awaited == []:
            return None
        # A login has a limit of its own, and may wait for a person.
        info = info_of(self._cluster)
        login = info.login_seconds - self._earlier_logins
        left = min(heard, default=since) + limit + login - self._clock.now()
        if left > 0:
            # During a login the time stands still, however little is left.
            return max(left, _SHORTEST_WAIT)
        self.group.fail(timed_out(self._spec.name, limit, self._streams.error, info, self._streams.readers))
        return None

    def status(self) -> Status:
        status, readers, stream_error = self.group.status(), self._streams.readers, self.stream_error
        heard = [reader.heard for reader in readers if reader.heard is not None]
        no_thread, shards = min(self._no_thread.copy().values(), default=None), self.policy.shards
        return dataclasses.replace(
            status,
            error=stream_error
            or (no_thread[1] if no_thread else status.error)
            or self._streams.partial_error,
            stream_error=stream_error,
            last_heard=self._clock.now() - min(heard) if heard else None,
            reconnects=self._streams.reconnects,
            repairs=self._streams.repairs,
            kinds=self._streams.kinds(),
            shards=backlog_by_shard(shards, self.group.dispatcher.pending(), self._clock.now())
            if shards
            else {},
        )

    def _start(self) -> None:
        group, dispatcher = self.group, self.group.dispatcher
        self._extension = extension_for(group, self._streams, self.policy, self._owner, self._notify)
        group.begin()
        self._until(lambda: group.initialised)
        self._connecting_since = self._clock.now()
        self._on_progress()
        journal, kind = self._streams.open()
        resumed = journal.started
        group.attach(journal, kind, self._streams)
        self._streams.watch_namespaces()
        self._until(lambda: not self._streams.awaited)
        self._streams.begin(dispatcher)
        self._on_progress()
        self._until(lambda: not self._streams.awaited)
        while not group.ended and (until := self._streams.matches_awaited_until()):
            self._sleep(until)
        if group.ended:
            return
        if self._extension:
            self._extension.start(self._start_thread, self._sleep)
        dispatcher.fix_start()
        self._streams.start_has_succeeded()
        self._log.info(
            "delivering" if self._spec.settings.outbox else "watching",
            kind=kind if journal.subject.kind == journal.bare_kind else journal.subject.kind,
            namespace=",".join(journal.subject.namespaces) or "(all)",
            journal=journal.store.label,
            resumed=resumed,
            objects=len(journal),
            pending=dispatcher.counts()["pending"],
        )
        if resumed and self.policy.strict:
            explain_first_start_options(self._spec, journal.store)
        check_namespaces(self._spec, journal)
        group.dependencies.field_check.run(journal)
        group.kinds_listed(self._streams.complete_kinds())
        dispatcher.deliver()
        self.started = True
        self._on_progress()

    def _until(self, condition: Callable[[], bool]) -> None:
        while not self.group.ended:
            if condition():
                return
            self._sleep(None)
        raise Interrupted("the watcher is stopping")

    def _notify(self) -> None:
        self._bell.ring()
        if self._on_wake:
            with contextlib.suppress(IndexError):
                self._on_wake.pop()()

    def _sleep(self, until: float | None) -> None:
        self._wait(self._tend(until))

    def _tend(self, until: float | None) -> float | None:
        """Do what the other threads have asked for. Return when to look again: `until` at the latest."""
        self.group.run_callbacks()
        self._join_exited()
        while self._streams.jobs:
            role, job = self._streams.jobs.pop(0)
            self._start_thread(role, partial(_until_interrupted, job))
        times = (until, self._start_workers(), self._watchdog.check(self._worker_threads))
        return min((time for time in times if time is not None), default=None)

    def _wait(self, until: float | None) -> None:
        self._bell.wait(None if until is None else until - self._clock.now())

    # Threads.

    def _start_workers(self) -> float | None:
        """Give a thread to each worker that has been woken. Return when to try again if one has none."""
        group, now = self.group, self._clock.now()
        for worker in group.workers.copy().values():
            if worker in self._worker_threads or not worker.bell.rung or group.ended:
                continue
            group.threadless.discard(worker.index)
            try:
                self._worker_threads[worker] = self._start_thread(f"worker {worker.index}", worker.run)
            except WatcherError as error:
                self.lacks_thread(error)
                return now + THREAD_RETRY
        self._no_thread.pop("worker", None)
        return None

    def _start_thread(self, role: str, target: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                with waits.working_for(self._owner):
                    target()
            except BaseException as error:
                self.group.fail(error)
            finally:
                self._exited.add(threading.current_thread())
                self._notify()

        thread = start_thread(f"watcher {self._spec.name} {role}", run)
        self._threads.add(thread)
        return thread

    def _carry(self, steps: Iterator[Idle]) -> None:
        """Begin a reader on this thread. It yields only if the policy has a place to park it."""

        def guarded() -> Generator[Idle, None, None]:
            try:
                yield from steps
            except GeneratorExit:
                raise
            except BaseException as error:
                self.group.fail(error)
            self._roaming.remove(steps)
            self._notify()

        if self.policy.parking:
            self._roaming.add(steps)
            self.policy.parking.carry(Parked(guarded(), self._reader_lacks_thread))
        else:
            next(steps, None)

    def _reader_lacks_thread(self, error: WatcherError | None) -> bool:
        if error:
            self.lacks_thread(error, "reader")
        else:
            self._no_thread.pop("reader", None)
        return self.group.ended

    def _join_exited(self) -> None:
        while self._exited:
            thread = self._exited.pop()
            thread.join()
            self._threads.remove(thread)
            for worker in [worker for worker, its in self._worker_threads.items() if its is thread]:
                del self._worker_threads[worker]
                self.group.threadless.add(worker.index)

    def _warn_of_loop(self) -> None:
        if self.policy.caller_loop and self.policy.caller_loop.is_current and not self._has_warned_of_loop:
            self._has_warned_of_loop = True
            self._log.warning(
                "a call to self.cluster blocks the application's event loop. "
                "Use await asyncio.to_thread(self.cluster.get, ...), or make the hook a plain def"
            )

    def _wind_down(self) -> None:
        group, dispatcher = self.group, self.group.dispatcher
        group.stop()
        if self._extension:
            self._extension.stop()
        dispatcher.close()
        self._join_exited()
        while self._threads or self._roaming:
            group.run_callbacks()
            self._wait(self._watchdog.check(self._worker_threads))
            self._join_exited()
        group.run_callbacks()
        for worker in group.workers.copy().values():
            # The instance of a stateless invoker outlives its thread.
            while worker.instance:
                worker.step()
        group.run_callbacks()
        self._cluster.close()
        self._streams.close(lambda: dispatcher.journal.snapshot(dispatcher.pending()))
        self._report_leftovers()

    def _report_leftovers(self) -> None:
        if unread := sum(len(worker.mailbox) for worker in self.group.workers.copy().values()):
            self._log.warning("stopped with messages not handled", messages=unread)
        if not (self.started and (pending := self.group.dispatcher.counts()["pending"])):
            return
        if self._spec.settings.journal:
            self._log.info("stopped; the backlog stays in the journal", pending=pending)
        elif self._next_start_repeats_backlog():
            self._log.info("stopped; the next start reconciles every object again", pending=pending)
        elif self._spec._memory:
            self._log.warning("stopped with a backlog, which is kept only in memory", pending=pending)
        else:
            self._log.warning("stopped with a backlog, and no durable journal to keep it", pending=pending)

    def _next_start_repeats_backlog(self) -> bool:
        is_reconciler = "reconcile" in self._spec.cls._watcher_hooks
        return is_reconciler and all(entry.type is not DELETED for entry in self.group.dispatcher.pending())


def _until_interrupted(job: Callable[[], None]) -> None:
    with contextlib.suppress(Interrupted):
        job()
