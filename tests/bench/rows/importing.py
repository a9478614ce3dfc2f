"""The time to import the package, beside that of the libraries that it cannot do without."""

from collections import defaultdict

from tests.bench.processes import Python
from tests.bench.results import Result, Table, median, ratio, spread
from tests.bench.rig import interleaved

OURS, BASE = "import watcher", "import httpx, structlog, tenacity"
# The last shows any cost that the bare import only puts off.
STATEMENTS = (BASE, OURS, "from watcher import Watcher")
# An import is short, so it is both noisy and cheap to repeat.
REPEATS = 6


def milliseconds(statement):
    program = f"from time import perf_counter as now; start = now(); {statement}; print(now() - start)"
    with Python(statement, "-c", program) as python:
        return float(python.output()) * 1e3


def measure(settings):
    # The first import may compile bytecode.
    for statement in STATEMENTS:
        milliseconds(statement)
    times = defaultdict(list)
    for order in interleaved(STATEMENTS, settings.runs * REPEATS):
        for statement in order:
            times[statement].append(milliseconds(statement))
    medians = {statement: median(runs, float) for statement, runs in times.items()}
    checks = ratio("Import time, against httpx, structlog and tenacity", medians, OURS, BASE, "at most", 1.5)
    rows = [[f"`{statement}`", spread(runs, float)] for statement, runs in times.items()]
    return {"import": Result(checks, Table("Import time", ["Statement", "Milliseconds"], rows))}
