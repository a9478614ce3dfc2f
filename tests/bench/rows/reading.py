"""CPU and memory for a first list, and CPU for the stream of changes that follows it."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from tests.bench.readers import READERS
from tests.bench.results import Bars, Check, Result, Table, cpu_per_event, median, ratio, spread
from tests.bench.rig import fresh_rig, interleaved, progress

MEMORY_LIMITS = {"watcher": ("in-memory", 1.2), "watcher-sqlite": ("SQLite", 0.4)}


def measure(settings):
    lists, streams, rates = defaultdict(list), defaultdict(list), []
    with fresh_rig() as rig:
        population = rig.populate("bench", settings.objects)
        for audience in audiences(settings):
            with ExitStack() as stack:
                readers = []
                for name in audience:
                    progress(f"first list: {name}")
                    reader = stack.enter_context(rig.reader(name, population))
                    reader.begin(population.names)
                    lists[name].append(reader.end())
                    readers.append(reader)
                if "stream" in settings.rows:
                    rates.append(stream(readers, population, settings, streams))
    results = {"list": list_result(lists, population), "memory": memory_result(lists, population)}
    return results | ({"stream": stream_result(streams, rates, settings)} if streams else {})


def audiences(settings):
    """Yield the groups of readers that watch the same writes."""
    for order in interleaved(settings.readers, settings.runs):
        yield from ([name] for name in order) if settings.apart else [order]


def stream(readers, population, settings, streams):
    progress(f"stream: {', '.join(reader.name for reader in readers)}")
    names = population.cycle(settings.changes)
    for reader in readers:
        reader.begin(names)
    rate = population.patch(names, settings.rate)
    for reader in readers:
        streams[reader.name].append(reader.end())
    return rate


def medians(spans, figure):
    return {name: median(spans[name], figure) for name in READERS if name in spans}


def list_result(spans, population):
    cpu = medians(spans, cpu_per_event)
    return Result(
        ratio("CPU per event, first list, against lightkube", cpu, "watcher", "lightkube", "at most", 0.7),
        Table(
            f"First list of {len(population.names):,} Pods of {population.pod_size:,} bytes",
            ["Reader", "CPU per event, µs", "Seconds"],
            [
                [name, spread(spans[name], cpu_per_event), spread(spans[name], lambda span: span.wall, 2)]
                for name in cpu
            ],
        ),
        [Bars("CPU per event, first list (µs)", cpu)],
    )


def stream_result(spans, rates, settings):
    cpu = medians(spans, cpu_per_event)
    return Result(
        ratio("CPU per event, stream, against lightkube", cpu, "watcher", "lightkube", "at most", 1)
        + ratio("CPU per event, stream, kopf against ours", cpu, "kopf", "watcher", "at least", 12),
        Table(
            f"Stream of {settings.changes:,} changes at {statistics.median(rates):.0f} a second",
            ["Reader", "CPU per event, µs"],
            [[name, spread(spans[name], cpu_per_event)] for name in cpu],
        ),
        [Bars("CPU per event, stream of changes (µs)", cpu)],
    )


def memory_result(spans, population):
    settled, peak = medians(spans, lambda span: span.growth), medians(spans, lambda span: span.peak)
    size = population.json_size
    return Result(
        [
            Check(
                f"Memory growth, {journal} journal, against JSON size", settled[name] / size, "at most", limit
            )
            for name, (journal, limit) in MEMORY_LIMITS.items()
            if name in settled
        ],
        Table(
            f"Memory growth for {size / 1e6:.1f} MB of JSON",
            ["Reader", "Settled, MB", "Settled / JSON", "Peak, MB", "Peak / JSON"],
            [[name, *cells(settled[name], size), *cells(peak[name], size)] for name in settled],
        ),
        [Bars("Memory growth, first list (MB)", {name: size / 1e6 for name, size in settled.items()})],
    )


def cells(growth, json_size):
    return f"{growth / 1e6:.1f}", f"{growth / json_size:.2f}"
