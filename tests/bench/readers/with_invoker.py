"""`FunctionInvoker`, posting every Pod and every change."""

from tests.bench.readers.with_watcher import cluster
from watcher import FunctionInvoker


def default(job, see, **options):
    options |= {"kind": "Pod", "namespace": job.namespace, "url": job.url, "existing": True}
    shared = cluster(job.kubeconfig)
    return lambda: FunctionInvoker.start_link(cluster=shared, **options).wait()


def with_32_workers(job, see):
    return default(job, see, workers=32)
