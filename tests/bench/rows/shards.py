"""Four replicas that share a watcher whose hook waits, beside one."""

import time
from collections import defaultdict
from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

from tests.bench.processes import BrokenMeasurement, Probed
from tests.bench.replica import SHARDS, WAIT
from tests.bench.results import Check, Result, Table, median, spread
from tests.bench.rig import fresh_rig, interleaved, progress
from tests.support.postgres import PostgresServer, find_postgres
from watcher.model.shards import shard_of

MOST_OBJECTS = 2000
# One replica has no unevenness to average out, so this many changes give its rate.
CHANGES_ALONE = 250
PATIENCE = 120


class Turn(NamedTuple):
    rate: float
    most_objects: int
    dropping: float | None
    """Microseconds of CPU for a change that is another replica's."""


class Replica(Probed):
    def __init__(self, *arguments):
        super().__init__("a replica", "-m", "tests.bench.replica", *arguments)
        self.shards, self.objects, self.handled = [], 0, []

    def look(self, command="look"):
        self.shards, self.objects, handled = self._ask(command)
        self.handled += handled


def measure(settings):
    turns = defaultdict(list)
    with fresh_rig() as rig, PostgresServer(find_postgres(), fsync=True) as server:
        population = rig.populate("bench", min(settings.objects, MOST_OBJECTS))
        for order in interleaved((1, 4), settings.runs):
            for count in order:
                progress(f"replicas: {count}")
                database = server.create_database()
                lease = database.name.replace("_", "-")
                arguments = (rig.cluster.kubeconfig, population.namespace, database.url, lease)
                with ExitStack() as stack:
                    replicas = [stack.enter_context(Replica(*arguments)) for _ in range(count)]
                    turns[count].append(take_turn(replicas, population))
    return {"shards": result(turns, len(population.names))}


def take_turn(replicas, population):
    until(
        replicas, "even shards", lambda: {len(each.shards) for each in replicas} == {SHARDS / len(replicas)}
    )
    names = population.names if replicas[1:] else population.names[:CHANGES_ALONE]
    population.wait_for_server(population.write(range(len(names))))
    for replica in replicas:
        replica.look("begin")
    until(replicas, "the changes", lambda: sum(len(each.handled) for each in replicas) >= len(names))
    seen, times = zip(*(event for each in replicas for event in each.handled), strict=True)
    if sorted(seen) != sorted(names):
        raise BrokenMeasurement("the replicas did not see each change once")
    return Turn(
        len(names) / (max(times) - min(times) + WAIT),
        max(each.objects for each in replicas),
        cost_of_dropping(replicas[0], population) if replicas[1:] else None,
    )


def cost_of_dropping(replica, population):
    indexes = defaultdict(list)
    for index, name in enumerate(population.names):
        indexes[shard_of(f"{population.namespace}/{name}", SHARDS) in replica.shards].append(index)
    replica.handled.clear()
    before = replica.cpu()
    population.write(indexes[False])
    population.write(indexes[True][:1])
    until([replica], "its own change", lambda: replica.handled)
    return (replica.cpu() - before) / len(indexes[False]) * 1e6


def until(replicas, what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise replicas[0].broken(f"waited {PATIENCE} s for {what}")
        time.sleep(0.25)
        for replica in replicas:
            replica.look()


def result(turns, objects):
    rate, most = attrgetter("rate"), attrgetter("most_objects")
    return Result(
        [
            Check(
                "Events per second, four replicas against one",
                median(turns[4], rate) / median(turns[1], rate),
                "at least",
                3.5,
            ),
            Check(
                "Objects on the fullest of four replicas, against one",
                median(turns[4], most) / median(turns[1], most),
                "at most",
                0.35,
            ),
        ],
        Table(
            f"{SHARDS} shards of {objects:,} Pods, and a hook that waits {WAIT * 1000:.0f} ms",
            [
                "Replicas",
                "Events per second",
                "Objects on the fullest",
                "CPU for each change of another replica, µs",
            ],
            [
                ["1", spread(turns[1], rate), spread(turns[1], most), "-"],
                [
                    "4",
                    spread(turns[4], rate),
                    spread(turns[4], most),
                    spread(turns[4], attrgetter("dropping")),
                ],
            ],
        ),
    )
