"""CPU and memory for a first list, and CPU for the stream of changes that follows it."""

from collections import defaultdict
from contextlib import ExitStack

from tests.bench.readers import READERS
from tests.bench.results import Bars, Check, Result, Table, cpu_per_event, median, ratio, spread
from tests.bench.rig import fresh_rig, interleaved, progress

MEMORY_LIMITS = {"watcher": ("in-memory", 1.2), "watcher-sqlite": ("SQLite", 0.4)}
# Beside these, the others would wait for a core and then read several events at once, which is cheaper.
COSTLY = ("kopf", "kubernetes-typed")
# Changes, and changes a second, of a stream so slow that each event wakes the reader.
TRICKLE = (200, 20)


def measure(settings):
    lists, streams, trickles = defaultdict(list), defaultdict(list), defaultdict(list)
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
                    for spans, pace in ((streams, (settings.changes, settings.rate)), (trickles, TRICKLE)):
                        for name, span in zip(audience, stream(readers, population, *pace), strict=True):
                            spans[name].append(span)
    results = {"list": list_result(lists, population), "memory": memory_result(lists, population)}
    return results | ({"stream": stream_result(streams, trickles, settings)} if streams else {})


def audiences(settings):
    """Yield the groups of readers that watch the same writes."""
    for order in interleaved(settings.readers, settings.runs):
        groups = defaultdict(list)
        for name in order:
            groups[name if settings.apart else name in COSTLY].append(name)
        yield from groups.values()


def stream(readers, population, changes, rate):
    progress(f"stream: {', '.join(reader.name for reader in readers)}")
    names = population.cycle(changes)
    for reader in readers:
        reader.begin(names)
    population.patch(names, rate)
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


def stream_result(spans, trickles, settings):
    cpu = {"busy": medians(spans, cpu_per_event), "slow": medians(trickles, cpu_per_event)}
    checks = []
    for pace, figures in cpu.items():
        what = f"CPU per event, {pace} stream"
        checks += ratio(f"{what}, against lightkube", figures, "watcher", "lightkube", "at most", 1)
        checks += ratio(f"{what}, kopf against ours", figures, "kopf", "watcher", "at least", 12)
    return Result(
        checks,
        Table(
            f"Streams of {settings.changes:,} changes at {settings.rate} a second (busy), "
            f"and of {TRICKLE[0]} at {TRICKLE[1]} (slow)",
            ["Reader", "Busy: CPU per event, µs", "Busy: events per second", "Slow: CPU per event, µs"],
            [
                [
                    name,
                    spread(spans[name], cpu_per_event),
                    spread(spans[name], lambda span: span.steady_rate),
                    spread(trickles[name], cpu_per_event),
                ]
                for name in cpu["busy"]
            ],
        ),
        [Bars(f"CPU per event, {pace} stream (µs)", figures) for pace, figures in cpu.items()],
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
