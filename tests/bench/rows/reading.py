"""CPU and memory for a first list, and CPU for the stream of changes that follows it."""

from collections import defaultdict
from contextlib import ExitStack

from tests.bench.readers import READERS
from tests.bench.results import Bars, Check, Result, Table, cpu_per_event, median, ratio, spread
from tests.bench.rig import fresh_rig, interleaved, progress

MEMORY_LIMITS = {"watcher": ("in-memory", 1.2), "watcher-sqlite": ("SQLite", 0.4)}
# Beside these, the others would wait for a core and then read several events at once, which is cheaper.
COSTLY = ("kopf", "kubernetes-typed")


def measure(settings):
    lists, streams = defaultdict(list), defaultdict(list)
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
                    for name, span in zip(audience, stream(readers, population, settings), strict=True):
                        streams[name].append(span)
    results = {"list": list_result(lists, population), "memory": memory_result(lists, population)}
    return results | ({"stream": stream_result(streams, settings)} if streams else {})


def audiences(settings):
    """Yield the groups of readers that watch the same writes."""
    for order in interleaved(settings.readers, settings.runs):
        groups = defaultdict(list)
        for name in order:
            groups[name if settings.apart else name in COSTLY].append(name)
        yield from groups.values()


def stream(readers, population, settings):
    progress(f"stream: {', '.join(reader.name for reader in readers)}")
    names = population.cycle(settings.changes)
    for reader in readers:
        reader.begin(names)
    population.patch(names, settings.rate)
    return [reader.end() for reader in readers]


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


def stream_result(spans, settings):
    cpu = medians(spans, cpu_per_event)
    return Result(
        ratio("CPU per event, stream, against lightkube", cpu, "watcher", "lightkube", "at most", 1)
        + ratio("CPU per event, stream, kopf against ours", cpu, "kopf", "watcher", "at least", 12),
        Table(
            f"Stream of {settings.changes:,} changes, paced at {settings.rate} a second",
            ["Reader", "CPU per event, µs", "Events per second"],
            [
                [name, spread(spans[name], cpu_per_event), spread(spans[name], lambda span: span.steady_rate)]
                for name in cpu
            ],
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
        [Bars("Memory growth, first list (MB)", {name: settled[name] / 1e6 for name in settled})],
    )


def cells(growth, json_size):
    return f"{growth / 1e6:.1f}", f"{growth / json_size:.2f}"
