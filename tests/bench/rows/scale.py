"""Whether ten times the objects cost ten times as much, in a first list and in a repair."""

import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from tests.bench import pods
from tests.bench.results import Check, Result, Table, median, spread
from tests.bench.rig import fresh_rig, progress

# No event comes until a list has been read to its end.
PATIENCE = 300
FIGURES = {
    "CPU": lambda span: span.cpu * 1e6,
    "wall time": lambda span: span.wall * 1e6,
    "memory": lambda span: span.growth,
}


class Gap:
    """What happens while the readers are away: one Pod in a hundred each is changed, deleted and created."""

    def __init__(self, population):
        self._population = population
        size = len(population.names)
        self._changed = range(0, size, 100)
        self._deleted = range(1, size, 100)
        self._created = range(size, size + len(self._deleted))
        self.names = [pods.name(index) for index in (*self._changed, *self._deleted, *self._created)]

    def happen(self):
        self._population.delete(self._deleted)
        self._population.write(self._created)
        # A repair reports two changes as one, so a reader that found history instead fails the count.
        self._population.write(self._changed)
        return self._population.write(self._changed)


def measure(settings):
    small, large = settings.objects, settings.objects * 10
    spans = defaultdict(list)
    with fresh_rig() as rig, ExitStack() as stack:
        populations = {size: rig.populate(f"bench-{size}", size) for size in (small, large)}
        gaps = {size: Gap(population) for size, population in populations.items()}
        paused = []
        # One list of the large size is as long as ten of the small.
        for sizes in (
            [small] * (settings.runs // 2),
            [large],
            [small] * (settings.runs - settings.runs // 2),
        ):
            for size in sizes:
                progress(f"first list of {size:,}")
                reader = stack.enter_context(rig.reader("watcher", populations[size]))
                reader.begin(populations[size].names)
                listed = reader.end(PATIENCE)
                spans["first list", size].append(listed)
                reader.begin(gaps[size].names)
                reader.pause()
                paused.append((size, reader, listed))

        progress("restarting the API server, which expires its history")
        rig.cluster.stop_server()
        version = max(gap.happen() for gap in gaps.values())
        rig.cluster.start_server()
        populations[large].wait_for_server(version)

        for size, reader, listed in paused:
            progress(f"repair of {size:,}")
            spans["repair", size].append(repair(reader, listed))
            reader.pause()
    return {"scale": result(spans, small, large)}


def repair(reader, listed):
    """Return the repair's span, with memory counted from before the first list."""
    resumed = time.monotonic()
    reader.resume()
    span = reader.end(PATIENCE)
    return replace(span, began=resumed, growth=listed.growth + span.growth, peak=listed.growth + span.peak)


def result(spans, small, large):
    def growth(phase, figure):
        return (median(spans[phase, large], figure) / large) / (median(spans[phase, small], figure) / small)

    def per_object(runs, size):
        figures = [*FIGURES.values(), lambda span: span.peak]
        return [spread([figure(span) / size for span in runs], float) for figure in figures]

    return Result(
        [
            Check(
                f"{large:,} against {small:,}, {phase}: {name} per object",
                growth(phase, figure),
                "at most",
                1.2,
            )
            for phase in ("first list", "repair")
            for name, figure in FIGURES.items()
        ],
        Table(
            "Cost per object, by the number of objects",
            ["Phase", "Objects", "CPU, µs", "Wall time, µs", "Settled memory, bytes", "Peak memory, bytes"],
            [[phase, f"{size:,}", *per_object(runs, size)] for (phase, size), runs in spans.items()],
        ),
    )
