"""The package's own `Run` in a simulated process. No other file here touches the package's internals.

All is real between a session's requests and the hooks, and so is the journal. What blocks has a stand-in.
"""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import structlog

from tests.simulation.contract import Contract, Holder, Seen, Waiting
from tests.simulation.scenario import GOLD, Scenario, Scope
from tests.simulation.scheduler import Bell, Flag, Lock, Loop, Scheduler
from tests.simulation.server import Server
from watcher import BatchWatcher, Cluster, Namespaces, Pool, Watcher
from watcher.behaviour.spec import ChildSpec
from watcher.cluster.http.session import Session
from watcher.journal.admin.admin import Admin
from watcher.journal.journal import Journal
from watcher.journal.sql import sqlite
from watcher.journal.sql.shared_database import SharedDatabase
from watcher.model.outbox import Item, Outbox, Outgoing
from watcher.model.shards import UNSPLIT, Shards
from watcher.model.shards import shard_of as shard_of
from watcher.supervision import run
from watcher.supervision.lifecycle import Ending
from watcher.supervision.run_policy import RunPolicy

# No request leaves the process: `Session.open` and `Session.stream` are replaced.
_ADDRESS = "http://127.0.0.1:1"


@contextlib.contextmanager
def simulated(scheduler: Scheduler, server: Server) -> Iterator[Counter[str]]:
    """Put the stand-ins in place, and count the lines that are logged."""
    logged: Counter[str] = Counter()

    def count(logger: object, level: str, line: Any) -> Any:
        logged["dead letter" if "dead letter" in line["event"] else line["event"]] += 1
        raise structlog.DropEvent

    with contextlib.ExitStack() as stack:
        for name, stand_in in _blocking(scheduler).items():
            stack.enter_context(mock.patch(f"watcher.{name}", stand_in))
        stack.enter_context(mock.patch.multiple(Session, **_requests(server)))
        stack.enter_context(_sqlite_for_replicas(scheduler))
        structlog.configure(processors=[count])
        stack.callback(structlog.reset_defaults)
        yield logged


def _blocking(scheduler: Scheduler) -> dict[str, object]:
    def thread(target: Callable[[], None], name: str, daemon: bool) -> object:
        return SimpleNamespace(start=lambda: None, join=scheduler.spawn(name, target).join)

    threading = SimpleNamespace(Lock=partial(Lock, scheduler), Event=partial(Flag, scheduler), Thread=thread)
    time = SimpleNamespace(monotonic=scheduler.now)
    return {
        "cluster.info.Clock": lambda: scheduler,
        "cluster.info.threading": threading,
        "delivery.intake.threading": threading,
        "delivery.worker.Bell": partial(Bell, scheduler),
        "journal.sql.shared_database.Bell": partial(Bell, scheduler),
        "journal.sql.shared_database.threading": threading,
        "journal.sql.shared_database.time": time,
        "journal.sql.store.time": time,
        "runtime.tasks.Flag": partial(Flag, scheduler),
        "sources.namespace_check.time": time,
        "supervision.worker_threads.start_thread": scheduler.spawn,
    }


def _requests(server: Server) -> dict[str, Any]:
    def open(session: Session, method: str, path: str, params: Any = None, **request: Any) -> Any:
        assert method == "GET"
        body = server.get(path, params or {}, lambda: session.aborted)
        return contextlib.nullcontext(SimpleNamespace(headers={}, iter_raw=lambda: [body]))

    def stream(session: Session, path: str, *limits: object, params: Any, **request: Any) -> Any:
        return contextlib.nullcontext(server.watch(path, params, lambda: session.aborted))

    return {"open": open, "stream": stream}


@contextlib.contextmanager
def _sqlite_for_replicas(scheduler: Scheduler) -> Iterator[None]:
    """Give each process a connection of its own, which can pick a shard's rows as PostgreSQL does."""
    connect = sqlite.Sqlite._connect

    class OfThisProcess:
        def __get__(self, instance: object, owner: object) -> dict[str, SharedDatabase]:
            return getattr(scheduler.current.process, "databases", {})

    def connect_with_shards(database: sqlite.Sqlite) -> Any:
        connection = connect(database)
        connection.create_function("shard_of", 2, shard_of)
        return connection

    def condition(shards: Shards) -> str:
        held = ", ".join(map(str, shards.held))
        return "TRUE" if shards.has_all else f"shard_of(key, {shards.count}) IN ({held})"

    with (
        mock.patch.object(SharedDatabase, "_registry", OfThisProcess()),
        mock.patch.object(sqlite.Sqlite, "_connect", connect_with_shards),
        mock.patch.object(Shards, "condition", condition),
        # A simulated kill cuts no power.
        mock.patch.object(sqlite, "_SETTINGS", ("synchronous=OFF",)),
    ):
        yield


def kept_letters(path: str) -> list[str]:
    with Admin(path) as admin:
        return [filed.letter.id for filed in admin.letters()]


def _seen(event: Any, obj: dict[str, Any], old: dict[str, Any] | None) -> Seen:
    about = obj["metadata"]
    key = f"{about['namespace']}/{about['name']}"
    before = old and int(old["metadata"]["resourceVersion"])
    return Seen(
        event.id, key, int(about["uid"]), int(about["resourceVersion"]), str(event.type), event.origin, before
    )


class Single(Watcher):
    kind = "Thing"

    def init(self, hook):
        return hook

    def handle_event(self, type, obj, hook):
        hook([self.event])


class Batches(BatchWatcher):
    kind = "Thing"

    def init(self, hook):
        return hook

    def handle_batch(self, events, hook):
        hook(events)


class Process:
    """What dies together: a loop, a connection to the journal, and the runs on them."""

    def __init__(self, scenario: Scenario, scope: Scope, path: str | None, scheduler: Scheduler) -> None:
        self.scope = scope
        self.databases: dict[str, SharedDatabase] = {}
        self.scheduler = scheduler
        self.loop = Loop(scheduler, self)
        self._scenario = scenario
        self._outbox = Outbox("receiver")
        self._options = {"cluster": Cluster(server=_ADDRESS), "journal": path}

    def watch(
        self,
        contract: Contract,
        holder: Holder,
        hook: Callable[[list[Seen]], None],
        may_run: Callable[[], bool],
    ) -> "Run":
        scenario, names = self._scenario, self.scope.namespaces

        def handle(events: list[Any]) -> None:
            seen = [_seen(event, event.obj, event.old) for event in events]
            # Before the hook, since what a call that fails has left must not be sent.
            for event, its in zip(events, seen, strict=True) if scenario.outbox else ():
                item = Item(its.key, str(its.uid), its.id, its.type, "", json.dumps(vars(its)).encode())
                event._open_notes().outgoing.append(Outgoing(self._outbox, self._outbox.name, item))
            hook(seen)

        batches = {"batch_size": scenario.batch_size, "batch_wait": scenario.batch_wait}
        spec = (Batches if scenario.batch_size else Single).child_spec(
            handle,
            name="simulated",
            namespace=Namespaces(selector=names) if names == GOLD else names.split(",") if names else None,
            label_selector=self.scope.selector,
            adopt_journal=scenario.rescopes,
            existing=True,
            workers=Pool(scenario.workers) if scenario.pooled else scenario.workers,
            max_pending=scenario.max_pending,
            max_attempts=scenario.max_attempts,
            retry_for=scenario.retry_for,
            debounce=scenario.debounce,
            debounce_max=scenario.debounce_max,
            **(batches if scenario.batch_size else {}),
            **self._options,
        )
        shards = Shards(scenario.shards, holder.shards) if scenario.shards > 1 else UNSPLIT
        return Run(self, spec, shards, may_run, partial(_witness, contract, holder))

    def receive(self, hook: Callable[[Seen], None], may_run: Callable[[], bool]) -> "Run":
        spec = Single.child_spec(
            lambda events: hook(Seen(**events[0].obj)),
            name=self._outbox.name,
            workers=Pool(2),
            retry_for=None,
            **self._options,
        )
        spec = replace(spec, settings=replace(spec.settings, outbox=self._outbox))
        return Run(self, spec, UNSPLIT, may_run, lambda run, journal: None)

    def disconnect(self) -> None:
        """Nothing is written from here on, whatever its threads do as they unwind."""
        for shared in self.databases.values():
            shared.database.close()


class Run:
    def __init__(
        self,
        process: Process,
        spec: ChildSpec,
        shards: Shards,
        may_run: Callable[[], bool],
        witness: Callable[["Run", Journal], None],
    ) -> None:
        self.ending: Ending | None = None
        """Set once all its tasks have ended."""
        self._scheduler = process.scheduler
        self._witness = witness
        leased = bool(spec.settings.journal)
        policy = RunPolicy(max_restarts=10**6, leased=leased, may_run=may_run, shards=shards)
        ended = partial(setattr, self, "ending")
        self._run = run.Run(spec, policy, self, process.loop, self._scheduler, lambda: None, ended)
        self._lender = self._run.group.lender
        self._run._opener.open = partial(self._open_journal, self._run._opener.open)
        self._run.begin()

    @property
    def started(self) -> bool:
        return self._run.started

    @property
    def delivering(self) -> bool:
        return self.started and not self._run.group.ended

    def backlog(self) -> list[Waiting]:
        return [Waiting(e.key.rpartition("//")[2], e.origin, e.arrived) for e in self._lender.pending()]

    def room_unused(self) -> bool:
        return bool(self._lender.has_waiting_readers and self._lender.room())

    def positions(self) -> dict[int, int]:
        """Return the version up to which it claims to have read each shard, or 0."""
        positions, lowest = self._lender.journal.positions, {}
        for stream in self._run._source._streams:
            for (shard, _), at in positions.parts(stream.id).items():
                lowest[shard] = min(int(at or 0), lowest.get(shard, int(at or 0)))
        return lowest

    def labels_known(self) -> float:
        """Return the version up to which it has read the namespaces, if their labels matter to it."""
        watch = self._run._source._namespaces
        return int(getattr(watch.reader._state, "position", 0)) if watch else math.inf

    def count(self, outcome: str) -> int:
        return sum(n for (_, its), n in self._lender._counters.events.items() if its == outcome)

    def stop(self) -> None:
        self._run.group.stop()

    def _open_journal(self, open: Callable[[Any], Journal], subject: Any) -> Journal:
        journal = open(subject)
        self._witness(self, journal)
        for name in ("commit", "begin", "finish", "postpone"):
            setattr(journal.store, name, partial(self._interruptibly, getattr(journal.store, name)))
        return journal

    def _interruptibly(self, call: Callable[..., None], *arguments: Any) -> None:
        """Let other threads, and a kill, come just before and just after a call to the store."""
        self._scheduler.sleep(0)
        call(*arguments)
        self._scheduler.sleep(0)


def _witness(contract: Contract, holder: Holder, run: Run, journal: Journal) -> None:
    store = journal.store
    finish, commit = store.finish, store.commit

    def witnessed_finish(finished: Any) -> None:
        for letter in filter(None, (done.letter for done in finished)):
            old = letter.old and json.loads(letter.old)
            contract.dead_letter(holder, _seen(letter, json.loads(letter.body), old))
        finish(finished)

    def witnessed_commit(changes: Any) -> None:
        commit(changes)
        if read := sum(entry.origin == "watch" for entry in changes.entries):
            contract.watch_committed(holder, read, run.backlog())

    store.finish, store.commit = witnessed_finish, witnessed_commit
