"""`make demo`. It exits with 1 if anything arrives that should not, or does not arrive."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.demo import picture, story
from tests.demo.screen import Screen
from tests.demo.shell import Shell
from tests.support.environment import ROOT, isolated
from watcher import WatcherError
from watcher.testing import local_cluster
from watcher.testing.process_group import ProcessGroup
from watcher.testing.programs import PROGRAMS, find_program


@contextmanager
def sandbox(screen: Screen) -> Iterator[Shell]:
    screen.show(
        "note", "Starting a real etcd and kube-apiserver. Your own cluster and settings are not used."
    )
    # Before the home and the proxy settings are put aside, since an install needs them.
    for name in PROGRAMS:
        find_program(name)
    with ProcessGroup("demo-") as group, isolated(group.directory), local_cluster() as cluster:
        os.environ.update(KUBECONFIG=str(cluster.kubeconfig), PYTHONPATH=str(ROOT))
        screen.show("note", "There are no nodes, so Pods stay Pending. Info logs are left out below.")
        yield Shell(screen, group, str(cluster.program("kubectl")))


def main() -> int:
    parser = argparse.ArgumentParser(prog="make demo ARGS=", description=__doc__)
    parser.add_argument("--no-journal", action="store_true", help="see the demo fail without a journal")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the output, as for docs/demo.svg")
    flags = parser.parse_args()
    screen, started = Screen(), time.monotonic()
    try:
        with sandbox(screen) as shell:
            story.survive_a_kill(shell, journal=not flags.no_journal)
            story.fire_a_rule(shell)
            story.call_a_function(shell)
    except WatcherError as error:
        print(f"\nThe demo failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if flags.svg:
        flags.svg.write_text(picture.draw(screen.lines), encoding="utf-8")
    screen.show("heading", f"All checks passed, in {time.monotonic() - started:.0f} seconds.")
    screen.show("note", "The cluster is gone. For one of your own to try, run: .venv/bin/watcher playground")
    return 0


if __name__ == "__main__":
    sys.exit(main())
