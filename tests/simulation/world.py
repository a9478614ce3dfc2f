"""One seed's run: writes and faults for a while, then calm, in which all that is owed must arrive."""

import random
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from tests.simulation import adapter
from tests.simulation.contract import Contract, Seen
from tests.simulation.process import Child, Replica
from tests.simulation.scenario import COLOURS, TIERS, Scenario
from tests.simulation.scheduler import Scheduler
from tests.simulation.server import Server
from watcher import Reject, Retry

ROUNDS = 40
HANG = 30
# Longer than the hangs and the backoffs that can follow one another.
CALM = 300
MOST_STEPS_A_ROUND = 10_000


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
        self._scenario = scenario = Scenario.draw(rng)
        self._path = str(directory / "journal.db") if scenario.durable else None
        self._scheduler = Scheduler(rng)
        self._server = Server(self._scheduler, rng)
        self._server.on_list = self._list_began
        shard_of = partial(adapter.shard_of, count=scenario.shards)
        self._contract = Contract(scenario, self._server, self._scheduler, shard_of)
        self._scope = scenario.scope
        """The one that is being rolled out."""
        self._watchers: list[Child] = []
        self._receivers: list[Child] = []
        self._replicas = [self._replica() for _ in range(scenario.replicas)]
        self._owners: list[int | None] = [None] * scenario.shards
        """Each shard's replica."""
        self._counted: Counter[str] = Counter()
        self._poisoned: set[int] = set()
        self._calm = False

    def run(self) -> Counter[str]:
        scheduler, contract = self._scheduler, self._contract
        for key in self._scenario.keys[::2]:
            self._server.write(key, self._rng.choice(COLOURS))
        with adapter.simulated(scheduler, self._server) as logged:
            for replica in self._replicas:
                scheduler.spawn("supervisor", replica.supervise)
            story, most = scheduler.spawn("story", self._story), MOST_STEPS_A_ROUND * (self._rounds + 1)
            try:
                scheduler.run(
                    lambda: story.ended or contract.breaches or scheduler.steps > most, self._at_rest
                )
            except Exception as error:
                raise self._breach(repr(error)) from error
            finally:
                for process in filter(None, (replica.process for replica in self._replicas)):
                    process.disconnect()
        contract.require(not story.killed, "no stall", "it never comes to rest")
        if not contract.breaches:
            contract.at_end(adapter.kept_letters(self._path) if self._path else None, self._counted, logged)
        if contract.breaches:
            raise self._breach(contract.breaches[0])
        return contract.happened

    def _breach(self, what: str) -> Breach:
        again = f'make simulate ARGS="--first {self._seed} --seeds 1 --rounds {self._rounds}"'
        return Breach("\n".join((what, str(self._scenario), *self._contract.trace, f"To repeat it: {again}")))

    # Runs.

    def _replica(self) -> Replica:
        children = [Child(self._watchers, self._watch, self._watcher_ended)]
        if self._scenario.outbox:
            children.append(Child(self._receivers, self._receive, self._receiver_ended))
        start = partial(adapter.Process, self._scenario, path=self._path, scheduler=self._scheduler)
        return Replica(self._scheduler, self._rng, self._contract, self._scope, start, children)

    def _watch(self, child: Child, process: adapter.Process) -> adapter.Run:
        child.holder = self._contract.run_began(process.scope, child.held)
        return process.watch(self._contract, child.holder, partial(self._hook, child), lambda: child.leading)

    def _watcher_ended(self, child: Child, killed: bool) -> None:
        self._counted.update({outcome: child.run.count(outcome) for outcome in ("merged", "dead_letter")})
        self._contract.run_ended(child.holder, killed)

    def _receive(self, child: Child, process: adapter.Process) -> adapter.Run:
        return process.receive(partial(self._receivers_hook, child), lambda: child.leading)

    def _receiver_ended(self, child: Child, killed: bool) -> None:
        if killed:
            self._contract.receiver_killed()

    def _this_replica(self) -> Replica:
        return next(each for each in self._replicas if each.process is self._scheduler.current.process)

    def _list_began(self, namespace: str, version: int) -> None:
        self._contract.list_began(self._this_replica().children[0].holder, namespace, version)

    def _at_rest(self, until: float) -> None:
        for child in self._watchers:
            if child.delivering:
                self._contract.read_up_to(child.holder, child.run.positions())
                self._contract.labels_known(child.held, child.run.labels_known())
                self._contract.at_rest(child.holder, until, child.run.backlog(), child.run.room_unused())

    # The story.

    def _story(self) -> None:
        rng, scheduler, contract = self._rng, self._scheduler, self._contract
        self._heal()
        for _ in range(self._rounds):
            self._write()
            self._server.bookmarks += rng.random() < 0.2
            if self._scenario.relabels and rng.random() < 0.15:
                self._relabel()
            if rng.random() < 0.3:
                # Within the work that those writes have caused, at any step of it.
                for _ in range(rng.randrange(12)):
                    scheduler.sleep(0)
                self._fault(fault := self._draw_fault())
                # And again, within the recovery from it.
                while rng.random() < 0.35:
                    scheduler.sleep(rng.choice((0.005, 0.03, 0.3, 0.6)))
                    self._write()
                    self._fault(rng.choice((fault, self._draw_fault())))
            scheduler.sleep(rng.choice((0, 0.02, 0.3, 1, 3, 8)))
        self._calm = True
        self._heal()
        while self._roll_out():
            pass
        end = scheduler.now() + CALM
        while (outstanding := self._outstanding()) and scheduler.now() < end:
            self._server.bookmarks += 1
            scheduler.sleep(2)
        contract.require(not outstanding, "in the end", outstanding)
        self._assign([None] * len(self._owners))
        children = (*self._watchers, *self._receivers)
        has_stopped = scheduler.wait(lambda: not any(child.run for child in children), CALM)
        contract.require(has_stopped, "no stall", "it does not stop")

    def _outstanding(self) -> str | None:
        if any(replica.doomed or replica.dismissed or replica.paused for replica in self._replicas):
            return "a process does not end"
        for child in (*self._watchers, *self._receivers):
            if child.given and not child.delivering:
                return "a watcher is not running"
            if child.run and (backlog := child.run.backlog()):
                return f"{backlog} are pending"
        if min(map(self._contract.position, range(len(self._owners)))) < self._server.version:
            return "a shard has not been read to the end"
        return self._contract.outstanding(self._scope)

    def _write(self) -> None:
        rng, server = self._rng, self._server
        key = rng.choice(self._scenario.keys)
        for _ in range(rng.choice((1, 1, 2, 4, 12))):
            key = key if rng.random() < 0.6 else rng.choice(self._scenario.keys)
            known, (colour,) = server.objects.get(key), rng.choices(COLOURS, (4, 1, 1))
            if known:
                (colour,) = rng.choices((known.colour, colour, None), (70, 15, 15))
            server.write(key, colour)
            if self._path and rng.random() < 0.005:
                self._poisoned.add(server.version)

    def _relabel(self) -> None:
        namespace = self._rng.choice(list(TIERS))
        self._server.write(namespace, "plain" if self._server.is_gold(namespace) else "gold")
        self._contract.note("relabel", self._server.objects[namespace])
        self._contract.relabelled(namespace)

    def _draw_fault(self) -> str:
        scenario = self._scenario
        faults = ["disconnect", "outage", "compaction"]
        faults += ["kill", "dismissal", "lease", "move", "move"] if scenario.durable else []
        faults += ["rescope"] * 3 if scenario.rescopes else []
        faults += ["pause"] if scenario.replicas > 1 else []
        return self._rng.choice(faults)

    def _fault(self, fault: str) -> None:
        rng, server = self._rng, self._server
        self._contract.note(fault)
        self._heal()
        if fault in ("disconnect", "outage"):
            server.disconnects += 1
            server.down = fault == "outage" and rng.random() < 0.5
        elif fault == "compaction":
            self._write()
            server.compacted = max(server.compacted, server.version - rng.choice((0, 0, 5, 20)))
        elif fault == "kill":
            rng.choice(self._replicas).doomed = True
        elif fault == "dismissal":
            rng.choice(self._replicas).dismissed = True
        elif fault == "lease":
            loser = rng.choice(self._owners)
            self._assign([None if owner == loser else owner for owner in self._owners])
        elif fault == "move":
            self._assign([rng.choice((owner, rng.choice(self._awake()))) for owner in self._owners])
        elif fault == "pause":
            self._replicas[rng.choice(self._owners)].paused = len(self._awake()) > 1
            self._heal()
        else:
            self._scope = self._scope.changed(rng)
        # One replica at a time, so shards also move between the old scope and the new.
        self._roll_out()

    def _heal(self) -> None:
        self._server.down = False
        awake = self._awake()
        self._assign([owner if owner in awake else self._rng.choice(awake) for owner in self._owners])

    def _awake(self) -> list[int]:
        return [index for index, replica in enumerate(self._replicas) if not replica.paused]

    def _assign(self, owners: list[int | None]) -> None:
        """A receiver is not split. It runs where the first shard is."""
        self._owners = owners
        for index, child in enumerate(self._watchers):
            child.give(frozenset(shard for shard, owner in enumerate(owners) if owner == index))
        for index, child in enumerate(self._receivers):
            child.give(frozenset({0} if owners[0] == index else ()))

    def _roll_out(self) -> bool:
        if behind := [replica for replica in self._replicas if replica.scope != self._scope]:
            replica = self._rng.choice(behind)
            replica.scope, replica.dismissed = self._scope, True
            replica.doomed |= self._rng.random() < 0.3
        return bool(behind)

    # Hooks.

    def _hook(self, child: Child, events: list[Seen]) -> None:
        rng, scheduler, contract = self._rng, self._scheduler, self._contract
        contract.require(child.leading, "no hook begins without the Lease", events)
        contract.began(child.holder, events, scheduler.current.name)
        if any(seen.version in self._poisoned for seen in events):
            contract.note("poison")
            self._this_replica().doomed = True
            scheduler.wait(lambda: False)
        how = "return"
        if not self._calm:
            (how,) = rng.choices(("return", "retry", "crash", "reject"), (75, 14, 8, 3))
            (seconds,) = rng.choices((0, 0.01, 0.4, HANG), (50, 36, 13, 1))
            if seconds == HANG:
                contract.hangs(events)
            scheduler.sleep(seconds)
        after = rng.choice((0, 0.2, 3, 10)) if how == "retry" else 0
        contract.ended(child.holder, events, how, after, stopping=not child.delivering)
        if how == "retry":
            raise Retry(after)
        if how == "reject":
            raise Reject
        if how == "crash":
            raise RuntimeError("a fault in the hook")

    def _receivers_hook(self, child: Child, seen: Seen) -> None:
        self._scheduler.sleep(self._rng.choice((0, 0, 0.01, 0.4)))
        if not self._calm and self._rng.random() < 0.1:
            raise Retry(self._rng.choice((0, 3)))
        if child.run:
            self._contract.received(seen)
