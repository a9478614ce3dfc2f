"""A replica: a process that is started again whenever it ends. `lifecycle.step` says when it has its runs."""

import random
from collections.abc import Callable
from functools import partial

from tests.simulation.adapter import Process, Run
from tests.simulation.contract import Contract, Holder
from tests.simulation.scenario import Scope
from tests.simulation.scheduler import Scheduler
from watcher.model.errors import JournalTaken
from watcher.supervision import lifecycle
from watcher.supervision.lifecycle import Ended, Running, Starting, Stopping, Waiting, Yielding


class Child:
    """One watcher of one replica. `peers` are that watcher in all replicas."""

    def __init__(
        self,
        peers: list["Child"],
        launch: Callable[["Child", Process], Run],
        on_end: Callable[["Child", bool], None],
    ) -> None:
        self.run: Run | None = None
        self.holder: Holder
        self.state: lifecycle.State = Waiting()
        self.given = frozenset[int]()
        """The shards whose Leases name this replica."""
        self.held = frozenset[int]()
        """Those of its run."""
        self.leading = False
        """A run that has lost its Lease never gets it back: the next one does."""
        self._peers = peers
        self._launch = launch
        self._on_end = on_end
        peers.append(self)

    @property
    def delivering(self) -> bool:
        return bool(self.run and self.run.delivering and self.leading)

    def give(self, shards: frozenset[int]) -> None:
        self.given = shards
        self.leading &= shards == self.held

    def next_input(self, dismissed: bool) -> lifecycle.Input | None:
        state, run = self.state, self.run
        if dismissed and not isinstance(state, Stopping | Ended):
            return lifecycle.Dismissed()
        if not self.leading and isinstance(state, Starting | Running):
            return lifecycle.Deposed()
        if run and run.started and isinstance(state, Starting):
            return lifecycle.Started()
        if run and run.ending:
            return lifecycle.RunEnded(run.ending)
        if self.given and isinstance(state, Waiting) and not any(self.given & p.held for p in self._peers):
            return lifecycle.Launched()
        return None

    def apply(self, input: lifecycle.Input, process: Process) -> None:
        self.state = lifecycle.step(self.state, input)
        if isinstance(input, lifecycle.Launched):
            self.held, self.leading = self.given, True
            self.run = self._launch(self, process)
        elif isinstance(input, lifecycle.RunEnded):
            if input.ending.error:
                raise input.ending.error
            self.end_run(killed=False)
        if self.run and isinstance(self.state, Stopping | Yielding):
            self.run.stop()

    def end_run(self, killed: bool) -> None:
        if self.run:
            self._on_end(self, killed)
        self.run, self.held, self.leading = None, frozenset(), False

    def drop_run(self) -> None:
        """Its Leases have run out."""
        self.end_run(killed=True)
        self.state = Waiting()

    def has_successor(self, shards: frozenset[int]) -> bool:
        return any(peer.held & shards and peer.run.started for peer in self._peers)


class Replica:
    def __init__(
        self,
        scheduler: Scheduler,
        rng: random.Random,
        contract: Contract,
        scope: Scope,
        start: Callable[[Scope], Process],
        children: list[Child],
    ) -> None:
        self.scope = scope
        """That of its next process."""
        self.process: Process | None = None
        self.children = children
        self.dismissed = self.doomed = self.paused = False
        self._scheduler = scheduler
        self._rng = rng
        self._contract = contract
        self._start = start

    def supervise(self) -> None:
        while True:
            self.dismissed = self.doomed = False
            self.process = self._start(self.scope)
            self._live(self.process)
            self.process = None
            for child in self.children:
                child.drop_run()
            self._scheduler.sleep(self._rng.choice((0, 0, 0.5, 4)))

    def _live(self, process: Process) -> None:
        contract = self._contract
        while not all(isinstance(child.state, Ended) for child in self.children):
            self._scheduler.wait(self._has_work)
            if self.doomed:
                process.disconnect()
                self._scheduler.kill(process)
                return
            if self.paused:
                self._pause(process)
            for child in self.children:
                if input := child.next_input(self.dismissed):
                    child.apply(input, process)
                    state = child.state
                    contract.note(type(input).__name__, type(state).__name__)
                    is_idle, is_ending = (
                        isinstance(state, Waiting | Ended),
                        isinstance(state, Stopping | Ended),
                    )
                    contract.require(is_idle == (not child.run), "a state has its run", state)
                    contract.require(
                        is_ending == self.dismissed, "only a dismissal ends it, and always", state
                    )

    def _pause(self, process: Process) -> None:
        """Stand still until others have taken over. The runs then go on for a while, unaware of that."""
        scheduler = self._scheduler
        stale = [(child, child.held, child.run) for child in self.children if child.run]
        scheduler.pause(process, True)
        for child, _, _ in stale:
            child.drop_run()
        for child, shards, _ in stale:
            scheduler.wait(partial(child.has_successor, shards))
        scheduler.pause(process, False)
        scheduler.sleep(self._rng.choice((0, 0.1, 2)))
        for _, _, run in stale:
            run.stop()
            scheduler.wait(lambda run=run: run.ending)
            if isinstance(run.ending.error, JournalTaken):
                self._contract.note("fenced")
            elif run.ending.error:
                raise run.ending.error
        self.paused = False

    def _has_work(self) -> bool:
        return self.doomed or self.paused or any(child.next_input(self.dismissed) for child in self.children)
