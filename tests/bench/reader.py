"""One reader in a process of its own. `python -m tests.bench --hold` shows how to run it by hand."""

import argparse
import gc
import os
import pkgutil
import threading
import time
from dataclasses import replace

from tests.bench.probe import Probe, in_background
from tests.bench.readers import READERS, RULES, SENDERS, SINKS, WARM_UP, WITH_A_DATABASE, Job, linger


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.reader", description=__doc__)
    parser.add_argument("reader", choices=[*READERS, *WITH_A_DATABASE, *SENDERS, *RULES, *SINKS])
    parser.add_argument("--kubeconfig", required=True)
    parser.add_argument("--namespace", required=True)
    parser.add_argument("--since", help="a resource version to start from, instead of the first list")
    parser.add_argument("--url", help="where a sender posts, or a journal's database")
    parser.add_argument("--count", type=int, help="print the cost of this many events, and exit")
    return parser.parse_args()


def warm_up(prepare, job, reader):
    """Read one Pod elsewhere first, so that no reader's lazy imports fall inside its measured span."""
    seen = threading.Event()
    in_background(prepare(replace(job, namespace=WARM_UP, since=None), lambda name: seen.set()))
    # A sender has no hook: the rig waits at the receiver instead.
    if reader not in SENDERS and not seen.wait(60):
        raise SystemExit(f"{reader} saw no Pod in namespace {WARM_UP}.")
    time.sleep(0.1)


def print_cost(span):
    print(
        f"{span.events:,} events in {span.wall:.2f} s, {span.cpu / span.events * 1e6:.0f} µs of CPU each; "
        f"memory grew by {span.growth / 1e6:.1f} MB, and by {span.peak / 1e6:.1f} MB at its peak",
        flush=True,
    )


def main():
    arguments = parse_arguments()
    prepare = pkgutil.resolve_name(
        f"tests.bench.readers.{(READERS | WITH_A_DATABASE | SENDERS | RULES | SINKS)[arguments.reader]}"
    )
    job = Job(arguments.kubeconfig, arguments.namespace, arguments.since, arguments.url)
    warm_up(prepare, job, arguments.reader)
    probe = Probe(linger(arguments.reader))
    read = prepare(job, probe.see)
    gc.collect()
    if arguments.count:
        probe.begin(arguments.count)
        in_background(read)
        print_cost(probe.end(patience=600))
    else:
        probe.serve(on_first_begin=lambda: in_background(read))
    # The peers' loops have no common way to be stopped.
    os._exit(0)


if __name__ == "__main__":
    main()
