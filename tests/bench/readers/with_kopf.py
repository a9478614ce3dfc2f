"""kopf, embedded, with its cheapest kind of handler: `on.event` keeps no state in the object."""

import asyncio

import kopf

from tests.bench.access import Access


def prepare(job, see):
    access = Access(job.kubeconfig)
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**_):
        return kopf.ConnectionInfo(server=access.url, token=access.token, ca_data=access.authority)

    @kopf.on.event("pods", registry=registry)
    def on_event(name, **_):
        see(name)

    return lambda: asyncio.run(kopf.operator(registry=registry, standalone=True, namespaces=[job.namespace]))
