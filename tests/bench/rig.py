"""A control plane, the Pods in it, and the processes that read them."""

import sys
from contextlib import contextmanager

from tests.bench.access import Access
from tests.bench.informer import INFORMERS, Informer
from tests.bench.population import Population
from tests.bench.processes import Probed
from tests.bench.readers import RUN_ONCE, WARM_UP
from tests.bench.store import Store
from watcher.testing import local_cluster


def progress(message):
    print(f"  {message}", file=sys.stderr, flush=True)


def interleaved(entrants, runs):
    """Yield the order for each run. It rotates, so that no entrant always meets a cold or a busy server."""
    for run in range(runs):
        turn = run % len(entrants)
        yield [*entrants[turn:], *entrants[:turn]]


def turns(readers, runs):
    """Like `interleaved`, but some peers are only in the first run."""
    for run, order in enumerate(interleaved(readers, runs)):
        yield [name for name in order if run == 0 or name not in RUN_ONCE]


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

    def informer(self, name, population):
        return Informer(name, self.cluster.kubeconfig, len(population.names))

    @contextmanager
    def after_first_list(self, name, population):
        """Yield a reader or an informer, with the span of its first list as `listed`."""
        with (self.informer if name in INFORMERS else self.reader)(name, population) as reader:
            if name not in INFORMERS:
                reader.begin(population.names)
                reader.listed = reader.end()
            yield reader

    def receiver(self, label, delay=0):
        return Probed(f"the function called by {label}", "-m", "tests.bench.receiver", f"--delay={delay}")


@contextmanager
def fresh_rig():
    """Each experiment has its own control plane, so its figures do not depend on which others ran."""
    with local_cluster() as cluster:
        yield Rig(cluster)
