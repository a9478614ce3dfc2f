"""A `Watcher` with default settings."""

import functools
import tempfile
import time
from pathlib import Path

from watcher import BatchWatcher, Cluster, Watcher
from watcher.watch import pace

SINK_COST = 0.002


class Names(Watcher):
    kind = "Pod"

    def init(self, see):
        return see

    def handle_event(self, event_type, pod, see):
        see(pod["metadata"]["name"])


class Batches(BatchWatcher):
    kind = "Pod"

    def handle_batch(self, events, see):
        time.sleep(SINK_COST)
        for event in events:
            see(event.obj["metadata"]["name"])


# Shared with the warm-up, because a cluster may put off loading its configuration until its first use.
@functools.cache
def cluster(kubeconfig):
    return Cluster(kubeconfig=kubeconfig)


def in_memory(job, see, cls=Names, **options):
    options |= {"resource_version": job.since} if job.since else {"existing": True}
    shared = cluster(job.kubeconfig)
    return lambda: cls.start_link(see, cluster=shared, namespace=job.namespace, **options).wait()


def ungathered(job, see):
    """Shows what it saves to let a busy stream's events gather."""
    pace.GATHER = 0.0
    return in_memory(job, see)


def with_postgres(job, see):
    return in_memory(job, see, journal=job.url, name=job.namespace)


def with_sqlite(job, see, cls=Names):
    return in_memory(job, see, cls, journal=str(Path(tempfile.mkdtemp()) / "journal.db"))


def into_a_slow_sink(job, see):
    return with_sqlite(job, lambda name: (time.sleep(SINK_COST), see(name)))


def in_batches(job, see):
    return with_sqlite(job, see, Batches)
