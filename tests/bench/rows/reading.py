"""CPU and memory for a first list."""

from collections import defaultdict

from tests.bench.informer import INFORMERS, less_start
from tests.bench.readers import READERS
from tests.bench.results import Bars, Check, Result, Table, cpu_per_event, median, ratio, spread
from tests.bench.rig import fresh_rig, progress, turns

MEMORY_LIMITS = {"watcher": ("in-memory", 1.2), "watcher-sqlite": ("SQLite", 0.4)}


def measure(settings):
    lists = defaultdict(list)
    # Gathering is for streams only.
    readers = [name for name in settings.readers if name != "watcher-ungathered"]
    with fresh_rig() as rig:
        starts = {name: typical_start(rig, name) for name in readers if name in INFORMERS}
        population = rig.populate("bench", settings.objects)
        for order in turns(readers, settings.runs):
            for name in order:
                progress(f"first list: {name}")
                with rig.after_first_list(name, population) as reader:
                    span = reader.listed
                lists[name].append(less_start(span, starts[name]) if name in starts else span)
    return {"list": list_result(lists, population), "memory": memory_result(lists, population)}


def typical_start(rig, name):
    """Of three starts of an informer before the Pods are loaded, the one whose CPU is in the middle."""
    spans = []
    for _ in range(3):
        with rig.informer(name, rig.warm_up) as informer:
            spans.append(informer.listed)
    return sorted(spans, key=lambda span: span.cpu)[1]


def medians(spans, figure):
    return {name: median(spans[name], figure) for name in (*READERS, *INFORMERS) if name in spans}


def list_result(spans, population):
    cpu = medians(spans, cpu_per_event)
    checks = []
    for peer in ("informer-protobuf", "lightkube"):
        checks += ratio(f"CPU per event, first list, against {peer}", cpu, "watcher", peer, "at most", 0.7)
    return Result(
        checks,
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


def memory_result(spans, population):
    settled, peak = medians(spans, lambda span: span.growth), medians(spans, lambda span: span.peak)
    size, peer = population.json_size, "informer-protobuf"
    return Result(
        [
            Check(
                f"Memory growth, {journal} journal, against JSON size", settled[name] / size, "at most", limit
            )
            for name, (journal, limit) in MEMORY_LIMITS.items()
            if name in settled
        ]
        + ratio(f"Memory for each object, against {peer}", settled, "watcher", peer, "at most", 1 / 3),
        Table(
            f"Memory growth for {size / 1e6:.1f} MB of JSON",
            ["Reader", "Settled, MB", "Settled / JSON", "Peak, MB", "Peak / JSON"],
            [[name, *cells(settled[name], size), *cells(peak[name], size)] for name in settled],
        ),
        [Bars("Memory growth, first list (MB)", {name: settled[name] / 1e6 for name in settled})],
    )


def cells(growth, json_size):
    return f"{growth / 1e6:.1f}", f"{growth / json_size:.2f}"
