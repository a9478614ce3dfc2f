"""Runs the chosen rows. A missed target is a result; only a broken measurement is a failure."""

import shlex
import signal
import sys
import time

from tests.bench.processes import BrokenMeasurement
from tests.bench.publish import publish
from tests.bench.report import markdown, verdicts
from tests.bench.rig import fresh_rig, progress
from tests.bench.rows import EXPERIMENTS
from tests.bench.settings import parse


def hold(settings):
    with fresh_rig() as rig:
        population = rig.populate("bench", settings.objects)
        population.wait_for_server(population.write(range(settings.objects)))
        print(
            f"{sys.executable} -m tests.bench.reader watcher --kubeconfig {rig.cluster.kubeconfig} "
            f"--namespace {population.namespace} --count {settings.objects}\n"
            f"That reads the first list. Add --since {population.loaded_at} to catch up on changes instead, "
            "until the server compacts its history after five to ten minutes. Ctrl-C ends the server.",
            flush=True,
        )
        while True:
            signal.pause()


def measure(settings):
    """Return the results by row. One broken experiment does not cost the others their figures."""
    results = {}
    for experiment in dict.fromkeys(EXPERIMENTS[row] for row in settings.rows):
        rows = [row for row in settings.rows if EXPERIMENTS[row] is experiment]
        print(", ".join(rows), file=sys.stderr)
        start = time.monotonic()
        try:
            found = experiment(settings)
        except BrokenMeasurement as error:
            progress(f"broken: {error}")
            continue
        progress(f"took {time.monotonic() - start:.0f} s")
        for row in rows:
            results[row] = found[row]
            print(markdown(found[row].table), flush=True)
    return results


def main(arguments):
    settings = parse(arguments)
    if sys.platform != "linux":
        return "error: the benchmark reads CPU time and memory from /proc, so it needs Linux."
    if settings.hold:
        return hold(settings)
    by_row = measure(settings)
    results = [by_row[row] for row in settings.rows if row in by_row]
    print(markdown(verdicts(results)))
    if settings.publish and by_row:
        publish(by_row, shlex.join(["python", "-m", "tests.bench", *arguments]), settings.runs)
    if broken := [row for row in settings.rows if row not in by_row]:
        return f"error: no new figure for {', '.join(broken)}. The cause is above."
    return 0


if __name__ == "__main__":
    # Unwinding is what ends the readers, some of which may be paused.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
