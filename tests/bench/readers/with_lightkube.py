"""lightkube's synchronous client."""

from lightkube import Client, KubeConfig
from lightkube.resources.core_v1 import Pod


def watch(job, see):
    client = Client(config=KubeConfig.from_file(job.kubeconfig))

    def read():
        for _, pod in client.watch(Pod, namespace=job.namespace):
            see(pod.metadata.name)

    return read


def list_then_watch(job, see):
    client = Client(config=KubeConfig.from_file(job.kubeconfig))

    def read():
        pods = client.list(Pod, namespace=job.namespace, chunk_size=500)
        for pod in pods:
            see(pod.metadata.name)
        for _, pod in client.watch(Pod, namespace=job.namespace, resource_version=pods.resourceVersion):
            see(pod.metadata.name)

    return read
