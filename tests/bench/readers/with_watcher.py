"""A `Watcher` with default settings."""

import functools
import tempfile
from pathlib import Path

from watcher import Cluster, Watcher
from watcher.stream import pace


class Names(Watcher):
    kind = "Pod"

    def init(self, see):
        return see

    def handle_event(self, event_type, pod, see):
        see(pod["metadata"]["name"])


# Shared with the warm-up, because a cluster may put off loading its configuration until its first use.
@functools.cache
def cluster(kubeconfig):
    return Cluster(kubeconfig=kubeconfig)


def in_memory(job, see, **options):
    options |= {"resource_version": job.since} if job.since else {"existing": True}
    shared = cluster(job.kubeconfig)
    return lambda: Names.start_link(see, cluster=shared, namespace=job.namespace, **options).wait()


def ungathered(job, see):
    """Shows what it saves to let a busy stream's events gather."""
    pace.GATHER = 0.0
    return in_memory(job, see)


def with_sqlite(job, see):
    return in_memory(job, see, journal=str(Path(tempfile.mkdtemp()) / "journal.db"))


def with_postgres(job, see):
    return in_memory(job, see, journal=job.url, name=job.namespace)
