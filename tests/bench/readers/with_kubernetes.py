"""The `kubernetes` package's `Watch`, with and without its models."""

from kubernetes import client, config, watch


def raw(job, see):
    api = client.CoreV1Api(config.new_client_from_config(job.kubeconfig, persist_config=False))
    watching = watch.Watch()

    def read():
        for event in watching.stream(api.list_namespaced_pod, job.namespace, deserialize=False):
            see(event["object"]["metadata"]["name"])

    return read


def typed(job, see):
    api = client.CoreV1Api(config.new_client_from_config(job.kubeconfig, persist_config=False))
    watching = watch.Watch()

    def read():
        for event in watching.stream(api.list_namespaced_pod, job.namespace):
            see(event["object"].metadata.name)

    return read
