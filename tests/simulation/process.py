"""A process that is started again whenever it ends. `lifecycle.step` says when it has a run."""

from collections import Counter
from collections.abc import Callable

from tests.simulation.adapter import Run
from tests.simulation.contract import Contract
from tests.simulation.scheduler import Scheduler
from watcher.supervision import lifecycle
from watcher.supervision.lifecycle import Ended, Running, Starting, Stopping, Waiting, Yielding


class Process:
    def __init__(self, scheduler: Scheduler, contract: Contract, launch: Callable[[], Run]) -> None:
        self.run: Run | None = None
        self.leading = True
        self.counted: Counter[str] = Counter()
        """The counters of the runs that have ended."""
        self.dismissed = self.doomed = False
        self._scheduler = scheduler
        self._contract = contract
        self._launch = launch
        self._state: lifecycle.State = Waiting()
        self._has_been_dismissed = False

    @property
    def delivering(self) -> bool:
        return bool(self.run and self.run.delivering and self.leading)

    @property
    def has_yielded(self) -> bool:
        return not isinstance(self._state, Starting | Running)

    def supervise(self) -> None:
        while True:
            self._scheduler.wait(lambda: self.doomed or self._next_input())
            if self.doomed:
                self._die()
            elif input := self._next_input():
                self._apply(input)

    def _next_input(self) -> lifecycle.Input | None:
        state, run = self._state, self.run
        if self.dismissed:
            return lifecycle.Dismissed()
        if not self.leading and isinstance(state, Starting | Running):
            return lifecycle.Deposed()
        if run and run.started and isinstance(state, Starting):
            return lifecycle.Started()
        if run and run.ending:
            return lifecycle.RunEnded(run.ending)
        return lifecycle.Launched() if self.leading and isinstance(state, Waiting) else None

    def _apply(self, input: lifecycle.Input) -> None:
        contract = self._contract
        self._state = state = lifecycle.step(self._state, input)
        contract.note(type(input).__name__, type(state).__name__)
        self._has_been_dismissed |= self.dismissed
        self.dismissed = False
        if isinstance(input, lifecycle.Launched):
            self.run = self._launch()
        elif isinstance(input, lifecycle.RunEnded):
            if input.ending.error:
                raise input.ending.error
            self._count(self.run)
            self.run = None
            contract.run_ended(killed=False)
        contract.require(isinstance(state, Waiting | Ended) == (not self.run), "a state has its run", state)
        ending = isinstance(state, Stopping | Ended)
        contract.require(ending == self._has_been_dismissed, "only a dismissal ends it, and always", state)
        if self.run and isinstance(state, Stopping | Yielding):
            self.run.stop()
        if isinstance(state, Ended):
            self._begin_anew()

    def _die(self) -> None:
        if run := self.run:
            self._count(run)
            run.kill()
            self._scheduler.wait(run.has_unwound)
            run.close()
            self.run = None
            self._contract.run_ended(killed=True)
        self.doomed = False
        self._begin_anew()

    def _count(self, run: Run) -> None:
        self.counted.update({outcome: run.count(outcome) for outcome in ("merged", "dead_letter")})

    def _begin_anew(self) -> None:
        self._state, self._has_been_dismissed = Waiting(), False
