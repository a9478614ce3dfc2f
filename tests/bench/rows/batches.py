"""Events per second into a sink that costs 2 ms a call, with the SQLite journal."""

from collections import defaultdict

from tests.bench.readers import SINKS
from tests.bench.results import Check, Result, Table, median, spread
from tests.bench.rig import fresh_rig, interleaved, progress


def rate(span):
    return span.events / span.wall


def measure(settings):
    spans, events = defaultdict(list), max(10, settings.objects // 4)
    with fresh_rig() as rig:
        population = rig.populate("bench", events)
        for order in interleaved(list(SINKS), settings.runs):
            for name in order:
                progress(f"first list: {name}")
                with rig.reader(name, population) as reader:
                    reader.begin(population.names)
                    spans[name].append(reader.end())
    gain = median(spans["batches"], rate) / median(spans["one at a time"], rate)
    check = Check("Events per second into a 2 ms sink, batches against single events", gain, "at least", 5)
    rows = [[name, spread(runs, rate)] for name, runs in spans.items()]
    title = f"A sink that costs 2 ms a call, over {events:,} events"
    return {"batches": Result([check], Table(title, ["Hook", "Events per second"], rows))}
