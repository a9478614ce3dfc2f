"""What one writes without the invoker: the floor's watch, and one POST at a time."""

import httpx
import orjson

from tests.bench.access import Access
from tests.bench.readers.floor import events


def prepare(job, see):
    access = Access(job.kubeconfig)
    client = httpx.Client()

    def send():
        for event in events(access, job.namespace):
            headers = {
                "Content-Type": "application/json",
                "X-Kubernetes-Event-Type": event["type"],
                "X-Kubernetes-Object-Type": "Pod",
            }
            client.post(job.url, content=orjson.dumps(event["object"]), headers=headers).raise_for_status()

    return send
