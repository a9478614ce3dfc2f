"""The floor: one watch request through `http.client`, a JSON decoder, and nothing else."""

import orjson

from tests.bench.access import Access


def events(access, namespace):
    connection = access.connection()
    connection.request("GET", f"/api/v1/namespaces/{namespace}/pods?watch=true", headers=access.headers)
    response = connection.getresponse()
    rest = b""
    while data := response.read1(65536):
        *lines, rest = (rest + data).split(b"\n")
        yield from map(orjson.loads, lines)


def prepare(job, see):
    access = Access(job.kubeconfig)

    def read():
        for event in events(access, job.namespace):
            see(event["object"]["metadata"]["name"])

    return read
