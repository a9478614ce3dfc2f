"""One seed's run: writes and faults for a while, then calm, in which all that is owed must arrive."""

import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.simulation import adapter
from tests.simulation.contract import Contract, Seen
from tests.simulation.process import Process
from tests.simulation.scenario import Scenario
from tests.simulation.scheduler import Scheduler
from tests.simulation.server import Connection, Server
from watcher import Reject, Retry

ROUNDS = 40
# Longer than the longest hang and the longest backoff together.
CALM = 200.0
MOST_STEPS_A_ROUND = 5000


class Breach(AssertionError):
    pass


def simulate(seed: int, rounds: int = ROUNDS) -> Counter[str]:
    """Return how often each thing happened, or raise Breach. The same seed gives the same run."""
    # Readers draw their windows and their backoff from the shared generator.
    before = random.getstate()
    random.seed(seed)
    try:
        with tempfile.TemporaryDirectory() as directory:
            return World(seed, rounds, Path(directory)).run()
    finally:
        random.setstate(before)


class World:
    def __init__(self, seed: int, rounds: int, directory: Path) -> None:
        self._seed = seed
        self._rounds = rounds
        self._rng = rng = random.Random(seed)
        self._scenario = Scenario.draw(rng)
        self._path = str(directory / "journal.db") if self._scenario.durable else None
        self._scheduler = Scheduler(rng)
        self._server = Server()
        self._contract = Contract(self._scenario, self._server, self._scheduler)
        self._process = Process(self._scheduler, self._contract, self._launch)
        self._poisoned: set[int] = set()
        self._calm = False

    def run(self) -> Counter[str]:
        scheduler, contract, process = self._scheduler, self._contract, self._process
        for key in self._scenario.keys[::2]:
            self._server.write(key)
        with adapter.simulated(scheduler) as logged:
            scheduler.spawn("supervisor", process.supervise)
            story = scheduler.spawn("story", self._story)
            try:
                while not story.ended and not contract.breaches:
                    scheduler.step(self._at_rest)
                    spins = scheduler.steps > MOST_STEPS_A_ROUND * (self._rounds + 1)
                    contract.require(not spins, "no stall", "it never comes to rest")
            except Exception as error:
                raise self._breach(repr(error)) from error
            finally:
                run = process.run
                if run:
                    run.kill()
                scheduler.close()
                if run:
                    run.close()
        if not contract.breaches:
            kept = adapter.kept_letters(self._path) if self._path else None
            contract.at_end(kept, process.counted["merged"], logged, process.counted["dead_letter"])
        if contract.breaches:
            raise self._breach(contract.breaches[0])
        return contract.happened

    def _breach(self, what: str) -> Breach:
        again = f'make simulate ARGS="--first {self._seed} --seeds 1 --rounds {self._rounds}"'
        return Breach("\n".join((what, str(self._scenario), *self._contract.trace, f"To repeat it: {again}")))

    def _launch(self) -> adapter.Run:
        def connect(namespace: str) -> Connection:
            return Connection(self._server, namespace, self._scheduler, self._rng, self._contract)

        return adapter.Run(
            self._scenario,
            self._path,
            self._scheduler,
            self._contract,
            connect,
            self._hook,
            lambda: self._process.leading,
        )

    def _at_rest(self, until: float) -> None:
        if self._process.delivering:
            self._contract.at_rest(until, self._process.run.backlog(), self._process.run.room_unused())

    def _story(self) -> None:
        rng, scheduler, process = self._rng, self._scheduler, self._process
        for _ in range(self._rounds):
            self._write()
            if rng.random() < 0.3:
                # Within the work that those writes have caused, at any step of it.
                for _ in range(rng.randrange(12)):
                    scheduler.sleep(0)
                self._fault()
            scheduler.sleep(rng.choice((0, 0.02, 0.3, 1, 3, 8)))
        self._server.down = False
        self._regain_lease()
        self._calm = True
        scheduler.sleep(CALM)
        self._contract.require(process.delivering, "no stall", "it is not running in the end")
        if process.run:
            self._contract.require(not process.run.backlog(), "no stall", process.run.backlog())
        process.leading = False
        self._contract.require(scheduler.wait(lambda: not process.run, CALM), "no stall", "it does not stop")

    def _write(self) -> None:
        rng, server = self._rng, self._server
        key = rng.choice(self._scenario.keys)
        for _ in range(rng.choice((1, 1, 2, 4, 12))):
            key = key if rng.random() < 0.6 else rng.choice(self._scenario.keys)
            server.write(key, delete=rng.random() < 0.15)
            if self._path and rng.random() < 0.005:
                self._poisoned.add(server.version)

    def _fault(self) -> None:
        server, process = self._server, self._process
        faults = ["disconnect", "outage", "compaction"] + (
            ["kill", "dismissal", "lease"] if self._path else []
        )
        fault = self._rng.choice(faults)
        self._contract.note(fault)
        if server.down or not process.leading:
            server.down = False
            self._regain_lease()
        if fault in ("disconnect", "outage"):
            server.disconnects += 1
            server.down = fault == "outage" and self._rng.random() < 0.5
        elif fault == "compaction":
            self._write()
            server.compact()
        elif fault == "kill":
            process.doomed = True
        elif fault == "dismissal":
            process.dismissed = True
        else:
            process.leading = False

    def _regain_lease(self) -> None:
        # A run that has lost its Lease never gets it back: the next one does.
        self._scheduler.wait(lambda: self._process.leading or self._process.has_yielded)
        self._process.leading = True

    def _hook(self, seen: Seen) -> None:
        rng, scheduler, contract, process = self._rng, self._scheduler, self._contract, self._process
        contract.require(process.leading, "no hook begins without the Lease", seen)
        contract.began(seen, scheduler.current.name)
        if seen.mark.version in self._poisoned:
            contract.note("poison")
            process.doomed = True
            scheduler.wait(lambda: False)
        how = "return"
        if not self._calm:
            (how,) = rng.choices(("return", "retry", "crash", "reject"), (75, 14, 8, 3))
            (seconds,) = rng.choices((0, 0.01, 0.4, 30), (50, 35, 13, 2))
            if seconds == 30:
                contract.note("hang")
            scheduler.sleep(seconds)
        after = rng.choice((0, 0.2, 3, 10)) if how == "retry" else 0
        contract.ended(seen, how, after, stopping=not process.delivering)
        if how == "retry":
            raise Retry(after)
        if how == "reject":
            raise Reject
        if how == "crash":
            raise RuntimeError("a fault in the hook")
