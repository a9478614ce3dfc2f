"""A control plane, the Pods in it, and the processes that read them."""

import sys
from contextlib import contextmanager

from tests.bench.access import Access
from tests.bench.population import Population
from tests.bench.processes import Probed
from tests.bench.readers import WARM_UP
from tests.bench.store import Store
from watcher.testing import local_cluster


def progress(message):
    print(f"  {message}", file=sys.stderr, flush=True)


def interleaved(entrants, runs):
    """Yield the order for each run. It rotates, so that no entrant always meets a cold or a busy server."""
    for run in range(runs):
        turn = run % len(entrants)
        yield [*entrants[turn:], *entrants[:turn]]


class Rig:
    def __init__(self, cluster):
        self.cluster = cluster
        self.access = Access(cluster.kubeconfig)
        self._store = Store(cluster.etcd_url)
        self.warm_up = Population(self.access, self._store, WARM_UP, 1)

    def populate(self, namespace, size):
        progress(f"loading {size:,} Pods")
        return Population(self.access, self._store, namespace, size)

    def reader(self, name, population, **options):
        options |= {"kubeconfig": self.cluster.kubeconfig, "namespace": population.namespace}
        flags = [f"--{flag}={value}" for flag, value in options.items()]
        return Probed(name, "-m", "tests.bench.reader", name, *flags)

    def receiver(self, label, delay=0):
        return Probed(f"the function called by {label}", "-m", "tests.bench.receiver", f"--delay={delay}")


@contextmanager
def fresh_rig():
    """Each experiment has its own control plane, so its figures do not depend on which others ran."""
    with local_cluster() as cluster:
        yield Rig(cluster)
