"""One run of one watcher: its threads, from `init` to the closing of its journal."""

import contextlib
import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial

from watcher.cluster.client import sibling
from watcher.model.clock import Clock
from watcher.model.errors import Interrupted, StartTimeout
from watcher.model.logs import describe, logger
from watcher.runtime import waits
from watcher.runtime.dispatcher import Dispatcher, Ending, Surroundings
from watcher.runtime.feed import Feed
from watcher.runtime.spec import ChildSpec
from watcher.runtime.status import Status
from watcher.runtime.terms import Terms
from watcher.runtime.worker import Worker
from watcher.stream.reader import Reader


class Child:
    """No method blocks. `changed` is notified when the start has moved on, and when `ending` is set."""

    def __init__(self, spec: ChildSpec, terms: Terms, owner: object, changed: threading.Condition) -> None:
        self.terms = terms
        self.started = False
        self.ending: Ending | None = None
        """Set once its other threads have been joined."""
        self._spec = spec
        self._owner = owner
        self._changed = changed
        self._clock = Clock()
        self._bell = threading.Event()
        self._connecting_since: float | None = None
        self._workers: dict[Worker, threading.Thread] = {}
        self._readers: list[threading.Thread] = []
        self._running: set[threading.Thread] = set()
        self._reported: dict[Worker, float] = {}
        self._cluster = sibling(spec.cluster)
        around = Surroundings(
            self._cluster,
            self._clock,
            terms.max_restarts,
            terms.strict,
            terms.may_run,
            self._spawn,
            self._ring,
        )
        self.dispatcher = Dispatcher(spec, around)
        self._feed = Feed(self.dispatcher, terms, self._bell.set)
        self.thread = threading.Thread(target=self._run, name=f"watcher {spec.name}", daemon=True)

    def enforce_start_timeout(self) -> float | None:
        """Return the seconds after which to call this again."""
        since, limit = self._connecting_since, self._spec.settings.start_timeout
        if self.started or since is None or limit is None or not self.terms.hurried or self.dispatcher.ended:
            return None
        # A long list is no fault, so each page starts the time anew.
        heard = [reader.heard or since for reader in self._feed.readers if not reader.opened]
        if self._feed.readers and not heard:
            return None
        left = min(heard, default=since) + limit - self._clock.now()
        if left > 0:
            return left
        cause = self._feed.error or "the server does not answer"
        cure = "Check the server's address and the network, or raise start_timeout."
        self.dispatcher.fail(StartTimeout(f"{self._spec.name} did not start in {limit:g}s: {cause}.\n{cure}"))
        return None

    def status(self) -> Status:
        status, readers, ending = self.dispatcher.status(), self._feed.readers, self.ending
        heard = [reader.heard for reader in readers if reader.heard is not None]
        stream_error = None if ending else self._feed.error
        failure = describe(ending.error) if ending and ending.error else None
        return dataclasses.replace(
            status,
            phase=status.phase if ending is None else "failed" if failure else "stopped",
            error=failure if ending else stream_error or status.error,
            stream_error=stream_error,
            last_heard=self._clock.now() - min(heard) if heard else None,
            reconnects=sum(reader.reconnects for reader in readers),
            repairs=sum(reader.repairs for reader in readers),
        )

    def _ring(self) -> None:
        if self.dispatcher.ended:
            self._feed.abort()
        self._bell.set()

    def _spawn(self, worker: Worker) -> None:
        self._workers[worker] = self._start_thread(f"worker {worker.index}", worker.run)

    def _start_thread(self, role: str, target: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                with waits.working_for(self._owner):
                    target()
            except BaseException as error:
                self.dispatcher.fail(error)
            finally:
                self._running.discard(thread)
                self._bell.set()

        thread = threading.Thread(target=run, name=f"watcher {self._spec.name} {role}", daemon=True)
        self._running.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._running.discard(thread)
            raise
        return thread

    def _run(self) -> None:
        with waits.working_for(self._owner):
            try:
                with contextlib.suppress(Interrupted):
                    self._serve()
            except BaseException as error:
                self.dispatcher.fail(error)
            try:
                self._wind_down()
            finally:
                with self._changed:
                    self.ending = self.dispatcher.ending
                    self._changed.notify_all()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _serve(self) -> None:
        dispatcher, settings = self.dispatcher, self._spec.settings
        dispatcher.begin()
        self._until(lambda: dispatcher.initialised)
        self._connecting_since = self._clock.now()
        self._announce()
        intake = self._feed.open()
        intake.on_open = self._bell.set

        def read(reader: Reader) -> None:
            with (
                contextlib.suppress(Interrupted),
                contextlib.closing(reader.batches(self.terms.strict)) as items,
            ):
                intake.consume(items)

        for reader in self._feed.readers:
            role = f"reader {reader.source.namespace}".strip()
            self._readers.append(self._start_thread(role, partial(read, reader)))
        self._until(lambda: all(reader.opened for reader in self._feed.readers))
        intake.fix_start()
        logger(watcher=settings.name).info(
            "watching",
            kind=dispatcher.kind,
            namespace=",".join(dispatcher.journal.subject.namespaces) or "(all)",
            objects=len(dispatcher.cache),
            pending=dispatcher.backlog.pending,
        )
        dispatcher.deliver()
        self.started = True
        self._announce()
        while not dispatcher.ended:
            self._sleep(intake.tick())

    def _until(self, condition: Callable[[], bool]) -> None:
        while not self.dispatcher.ended:
            if condition():
                return
            self._sleep(None)
        raise Interrupted("the watcher is stopping")

    def _sleep(self, until: float | None) -> None:
        self.dispatcher.run_stop_callbacks()
        until = min(filter(None, (until, self._report_stuck_hooks())), default=None)
        self._bell.wait(None if until is None else until - self._clock.now())
        self._bell.clear()

    def _report_stuck_hooks(self) -> float | None:
        """Return when the next hook can have become stuck."""
        limit, now = self._spec.settings.stuck_after, self._clock.now()
        if limit is None:
            return None
        soonest = now + limit
        for worker, thread in self._workers.copy().items():
            since = worker.busy_since
            if since is None or self._reported.get(worker) == since:
                continue
            if now - since < limit:
                soonest = min(soonest, since + limit)
            elif frame := sys._current_frames().get(thread.ident or 0):
                self._reported[worker] = since
                stack = "".join(traceback.format_stack(frame))
                if (instance := worker.instance) and instance.loop:
                    stack += instance.loop.stack()
                log = logger(watcher=self._spec.name)
                log.error("a hook is stuck", seconds=round(now - since, 1), stack=stack.rstrip())
        return soonest

    def _wind_down(self) -> None:
        self.dispatcher.stop()
        while self._running:
            self._sleep(None)
        for thread in (*self._readers, *self._workers.values()):
            thread.join()
        self.dispatcher.run_stop_callbacks()
        self._cluster.close()
        self._feed.close()
        if unread := sum(len(worker.mailbox) for worker in self._workers):
            logger(watcher=self._spec.name).warning("stopped with messages not handled", messages=unread)
        if self.started and (pending := self.dispatcher.backlog.pending):
            log = logger(watcher=self._spec.name)
            if self._spec.settings.journal:
                log.info("stopped; the backlog stays in the journal", pending=pending)
            elif self._spec._memory:
                log.warning("stopped with a backlog, which is kept only in memory", pending=pending)
            else:
                log.warning("stopped with a backlog, and no durable journal to keep it", pending=pending)
