"""Twenty rules on Pods beside one: the watches that they open, and the CPU for each event."""

import re
from collections import defaultdict
from contextlib import ExitStack

from tests.bench.api import Api
from tests.bench.readers import RULES
from tests.bench.results import Check, Result, Table, cpu_per_event, median, spread
from tests.bench.rig import fresh_rig, interleaved, progress

PHASES = ("first list", "stream")


def open_watches(rig):
    """Ask the API server how many watches of Pods it serves."""
    with Api(rig.access) as api:
        metrics = api.request("GET", "/metrics").decode()
    series = r'^apiserver_longrunning_requests\{.*resource="pods".*verb="WATCH".*\} (\d+)$'
    return sum(map(int, re.findall(series, metrics, re.MULTILINE)))


def measure(settings):
    spans, watches = defaultdict(list), defaultdict(list)
    with fresh_rig() as rig:
        population = rig.populate("bench", settings.objects // 2)
        changed = population.cycle(settings.changes)
        for order in interleaved(list(RULES), settings.runs):
            progress(f"rules: {', '.join(order)}")
            with ExitStack() as stack:
                readers = [stack.enter_context(rig.reader(name, population)) for name in order]
                for reader in readers:
                    before = open_watches(rig)
                    reader.begin(population.names)
                    spans["first list", reader.name].append(reader.end())
                    watches[reader.name].append(open_watches(rig) - before)
                for reader in readers:
                    reader.begin(changed)
                population.patch(changed, settings.rate)
                for reader in readers:
                    spans["stream", reader.name].append(reader.end())
    return {"rules": result(spans, watches, len(population.names), len(changed))}


def result(spans, watches, listed, changed):
    def against_one(phase):
        share = median(spans[phase, "rules-20"], cpu_per_event) / median(
            spans[phase, "rules-1"], cpu_per_event
        )
        return Check(f"CPU per event, {phase}, 20 rules against one", share, "at most", 3)

    return Result(
        [
            Check("Watches for 20 rules on Pods", max(watches["rules-20"]), "at most", 1, ""),
            *map(against_one, PHASES),
        ],
        Table(
            "Rules that all select every Pod: CPU per event",
            ["Reader", "Watches", f"First list of {listed:,}, µs", f"Stream of {changed:,}, µs"],
            [
                [name, spread(watches[name], float), *(spread(spans[p, name], cpu_per_event) for p in PHASES)]
                for name in RULES
            ],
        ),
    )
