"""A real client-go informer, with no Go compiler: kube-controller-manager with only its Pod collector.

It has no hook, so it is measured from outside. It watches every namespace.
"""

import time
from dataclasses import replace
from pathlib import Path

from tests.bench.api import wait_until
from tests.bench.probe import Span, memory
from tests.bench.processes import BrokenMeasurement, Process
from watcher.testing.programs import find_program

INFORMERS = {"informer-protobuf": "application/vnd.kubernetes.protobuf", "informer-json": "application/json"}
_FLAGS = (
    "--controllers=pod-garbage-collector-controller",
    "--terminated-pod-gc-threshold=0",
    "--leader-elect=false",
    "--secure-port=0",
    "-v=2",
)
# A Pod is several times this in either encoding, even in a gzipped list.
_FEWEST_BYTES_LISTED, _FEWEST_BYTES_WATCHED = 50, 2000


class Informer(Process):
    """Entering the `with` block waits until its cache is full. `listed` is what that cost."""

    def __init__(self, name, kubeconfig, pods):
        program = find_program("kube-apiserver").with_name("kube-controller-manager")
        if not program.is_file():
            raise BrokenMeasurement(f"{program} is missing. It comes with conda-forge's kubernetes-server.")
        self._pods = pods
        self._started = time.monotonic()
        flags = (f"--kubeconfig={kubeconfig}", f"--kube-api-content-type={INFORMERS[name]}", *_FLAGS)
        super().__init__(name, program, *flags)

    def _get_ready(self):
        def is_synced():
            return "Caches are synced" in self.log() or self.process.poll() is not None

        wait_until(is_synced, f"the cache of {self.name}", interval=0.02)
        if self.process.poll() is not None:
            raise self.broken(f"exited with status {self.process.returncode}")
        now = time.monotonic()
        self._require_bytes(self._pods * _FEWEST_BYTES_LISTED)
        self.listed = Span(
            self._pods, 0, self.cpu(), self._started, now, now, *memory(self.process.pid), None
        )

    def begin(self, names, arrivals=False):
        self._due = self._bytes_read() + len(names) * _FEWEST_BYTES_WATCHED

    def end(self):
        self._require_bytes(self._due)

    def _bytes_read(self):
        return int(Path(f"/proc/{self.process.pid}/io").read_text().split()[1])

    def _require_bytes(self, due):
        if self._bytes_read() < due:
            raise self.broken("read too few bytes to have seen every event")


def less_start(listed, start):
    """Take from a first list what the same program costs to start on a cluster without those Pods."""
    return replace(
        listed,
        cpu=listed.cpu - start.cpu,
        began=listed.began + start.wall,
        growth=listed.growth - start.growth,
        peak=listed.peak - start.peak,
    )
