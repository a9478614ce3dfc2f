"""One run of the real delivery code, on simulated threads. No other file here touches its internals.

`Run` does what `supervision/run.py` and `sources/` do. Readers and workers run their own loops, with the
scheduler's stand-ins for whatever blocks.
"""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import structlog

from tests.simulation.contract import Contract, Mark, Seen, Waiting
from tests.simulation.scenario import Scenario
from tests.simulation.scheduler import Bell, Flag, Lock, Scheduler, Task
from tests.simulation.server import Connection
from watcher import Pool, Watcher
from watcher.delivery.revisits import AlwaysFresh
from watcher.journal.admin.admin import Admin
from watcher.journal.journal import Journal
from watcher.journal.records import Subject
from watcher.journal.sql import shared_database as shared
from watcher.journal.sql import sqlite
from watcher.journal.sql.store import SqlStore
from watcher.journal.store import MemoryStore
from watcher.model.errors import Interrupted
from watcher.model.observations import Listed, Relisting, Watched
from watcher.runtime.loop import Steps, Wait
from watcher.supervision.group import WorkerGroup
from watcher.supervision.lifecycle import Ending
from watcher.supervision.run_policy import RunPolicy
from watcher.watch.machine import first_state
from watcher.watch.reader import Reader

PREFIX = "things//"


@contextlib.contextmanager
def simulated(scheduler: Scheduler) -> Iterator[Counter[str]]:
    """Put the stand-ins in place, and count the lines that are logged."""
    logged: Counter[str] = Counter()

    def count(logger: object, level: str, line: Any) -> Any:
        logged["dead letter" if "dead letter" in line["event"] else line["event"]] += 1
        raise structlog.DropEvent

    with (
        mock.patch("watcher.delivery.worker.Bell", partial(Bell, scheduler)),
        mock.patch.object(shared.SharedDatabase, "_run", lambda self: None),
        # A simulated kill cuts no power.
        mock.patch.object(sqlite, "_SETTINGS", ("synchronous=OFF",)),
    ):
        structlog.configure(processors=[count])
        try:
            yield logged
        finally:
            structlog.reset_defaults()


def kept_letters(path: str) -> list[str]:
    with Admin(path) as admin:
        return [filed.letter.id for filed in admin.letters()]


def _seen(event: Any, obj: dict[str, Any], old: dict[str, Any] | None) -> Seen:
    about = obj["metadata"]
    key = f"{about['namespace']}/{about['name']}"
    mark = Mark(key, int(about["uid"]), int(about["resourceVersion"]), event.type == "deleted")
    before = old and int(old["metadata"]["resourceVersion"])
    return Seen(event.id, mark, str(event.type), event.origin, before)


class Subscriber(Watcher):
    kind = "Thing"

    def init(self, hook):
        return hook

    def handle_event(self, type, obj, hook):
        hook(_seen(self.event, obj, self.event.old))


class Run:
    def __init__(
        self,
        scenario: Scenario,
        path: str | None,
        scheduler: Scheduler,
        contract: Contract,
        connect: Callable[[str], Connection],
        hook: Callable[[Seen], None],
        may_run: Callable[[], bool],
    ) -> None:
        self.started = False
        self.ending: Ending | None = None
        """Set once all its tasks have ended."""
        spec = Subscriber.child_spec(
            hook,
            name="simulated",
            journal=path,
            namespace=list(scenario.namespaces) or None,
            existing=True,
            workers=Pool(scenario.workers) if scenario.pooled else scenario.workers,
            max_pending=scenario.max_pending,
            max_attempts=scenario.max_attempts,
            retry_for=scenario.retry_for,
            debounce=scenario.debounce,
            debounce_max=scenario.debounce_max,
        )
        self._settings = spec.settings
        self._scheduler = scheduler
        self._contract = contract
        self._bell, self._stop = Bell(scheduler), Flag(scheduler)
        self._connections = [connect(namespace) for namespace in spec.settings.namespaces]
        ring = self._bell.ring
        policy = RunPolicy(max_restarts=10**6, may_run=may_run)
        self._group = WorkerGroup(spec, policy, None, scheduler, ring, ring, self._abort)
        self._lender = self._group.lender
        self._reader_bells: list[Bell] = []
        self._store: Any = None
        self._tasks: list[Task] = []
        self._owner = scheduler.spawn("run", self._run)

    @property
    def delivering(self) -> bool:
        return self.started and not self._group.ended

    def backlog(self) -> list[Waiting]:
        return [Waiting(e.key.removeprefix(PREFIX), e.origin, e.arrived) for e in self._lender.pending()]

    def room_unused(self) -> bool:
        return bool(self._lender.has_waiting_readers and self._lender.room())

    def count(self, outcome: str) -> int:
        return sum(n for (_, its), n in self._lender._counters.events.items() if its == outcome)

    def stop(self) -> None:
        self._group.stop()

    def kill(self) -> None:
        """Nothing is written from here on. The tasks still have to unwind, before `close`."""
        if isinstance(self._store, SqlStore):
            self._store._closed, self._store._loaded = True, False
        for task in (self._owner, *self._tasks):
            task.killed = True
        self._group.stop()

    def has_unwound(self) -> bool:
        return all(task.ended for task in (self._owner, *self._tasks))

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()

    def _abort(self) -> None:
        self._stop.set()
        for bell in self._reader_bells:
            bell.ring()
        for connection in self._connections:
            connection.aborted = True

    def _spawn(self, name: str, target: Callable[[], None]) -> None:
        self._tasks.append(self._scheduler.spawn(name, target))

    def _run(self) -> None:
        with contextlib.suppress(Interrupted):
            self._serve()
        self._scheduler.wait(self._work_has_ended)
        self.close()
        self._scheduler.wait(lambda: all(task.ended for task in self._tasks))
        self.ending = self._group.ending

    def _work_has_ended(self) -> bool:
        return all(task.ended or task.name == "journal" for task in self._tasks)

    def _serve(self) -> None:
        group = self._group
        group.begin()
        self._until(lambda: group.initialised)
        journal = self._open_journal()
        group.attach(journal, AlwaysFresh())
        group.intake._lock = Lock(self._scheduler)
        readers = []
        for source in self._connections:
            state = first_state(journal.positions.get(PREFIX + source.namespace), None)
            readers.append(Reader("simulated", source, state, self._stop, self._scheduler))
            self._spawn("reader", partial(self._read, readers[-1]))
        self._until(lambda: all(reader.opened for reader in readers))
        group.intake.commit(journal.mark_started)
        self._contract.started()
        self._lender.deliver()
        self.started = True
        while not group.ended:
            until = group.timers.tick()
            self._sleep(None if until == math.inf else until)

    def _until(self, condition: Callable[[], bool]) -> None:
        while not self._group.ended:
            if condition():
                return
            self._sleep(None)
        raise Interrupted

    def _sleep(self, until: float | None) -> None:
        group = self._group
        for index, worker in group.workers.items():
            if index in group.threadless and worker.bell.rung and not group.ended:
                group.threadless.discard(index)
                self._spawn(f"worker {index}", worker.run)
        self._bell.wait(None if until is None else until - self._scheduler.now())

    def _read(self, reader: Reader) -> None:
        self._reader_bells.append(bell := Bell(self._scheduler))
        with contextlib.suppress(Interrupted), contextlib.closing(self._take(reader, bell.ring)) as steps:
            for wait in steps:
                bell.wait(None if wait.until == math.inf else wait.until - self._scheduler.now())

    def _take(self, reader: Reader, wake: Callable[[], None]) -> Steps:
        intake, stream = self._group.intake, PREFIX + reader.source.namespace
        for item in reader.items(strict=False):
            for seen in getattr(item, "observations", ()):
                seen.key = PREFIX + seen.key
            if isinstance(item, Wait):
                yield item
            elif isinstance(item, Listed):
                intake.listed(Listed(stream, item.observations, item.first, item.version))
            elif isinstance(item, Watched):
                yield from intake.watched(Watched(stream, item.observations, item.position), self._stop, wake)
                self._contract.watch_committed(self.backlog())
            elif isinstance(item, Relisting):
                yield from intake.wait_for_room(self._stop, wake)
            else:
                self._bell.ring()

    def _open_journal(self) -> Journal:
        settings, clock = self._settings, self._scheduler
        if settings.journal:
            store = SqlStore(settings.journal, settings.name, False, self._stop, self._bell.ring, clock)
            self._spawn("journal", partial(self._flush, store))
        else:
            store = MemoryStore()
        self._store = store
        journal = Journal(store, settings, Subject("", "things", settings.namespaces, "", "", False), clock)
        finish = store.finish

        def witnessed_finish(finished) -> None:
            for done in finished:
                letter = done.letter
                if letter:
                    old = letter.old and json.loads(letter.old)
                    self._contract.dead_letter(_seen(letter, json.loads(letter.body), old))
            finish(finished)

        store.finish = witnessed_finish
        for name in ("commit", "begin", "finish", "postpone"):
            setattr(store, name, partial(self._interruptibly, getattr(store, name)))
        return journal

    def _interruptibly(self, call: Callable[..., None], *arguments: Any) -> None:
        """Let other tasks, and a kill, come just before and just after a call to the store."""
        self._scheduler.sleep(0)
        call(*arguments)
        self._scheduler.sleep(0)

    def _flush(self, store: SqlStore) -> None:
        wanted = store._shared._unflushed
        while self._scheduler.wait(lambda: wanted or not self._store) and self._store:
            if not self._scheduler.wait(lambda: not self._store, shared.FLUSH_DELAY):
                wanted.clear()
                store.flush()
