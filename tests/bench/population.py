"""A namespace full of Pods, and the ways to change them."""

import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import orjson

from tests.bench import pods
from tests.bench.api import Api, wait_until

# A Pod number that no population reaches, so that its values occur nowhere else in the template.
TEMPLATE = 9_999_999
WRITERS = 4


class Population:
    """The API server makes one Pod, and the rest are copies of the bytes that it stored.

    That is several times faster than creating each. Readers still get everything from the API server.
    """

    def __init__(self, access, store, namespace, size):
        self.namespace = namespace
        self.names = [pods.name(index) for index in range(size)]
        self._access = access
        self._store = store
        self._path = f"/api/v1/namespaces/{namespace}/pods"
        self._revisions = itertools.count(1)
        self._make_template()
        self.loaded_at = store.load(self._copy(index, 0) for index in range(size))
        self.wait_for_server(self.loaded_at)
        with Api(access) as api:
            self.pod_size = len(api.request("GET", f"{self._path}/{self.names[-1]}"))

    @property
    def json_size(self):
        return self.pod_size * len(self.names)

    def _make_template(self):
        self._markers = pods.variables(TEMPLATE, TEMPLATE)
        name = self._markers["name"]
        with Api(self._access) as api:
            api.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
            created = api.request("POST", f"{self._path}?fieldManager=controller", pods.pod(self._markers))
            api.request(
                "PATCH", f"{self._path}/{name}/status?fieldManager=kubelet", pods.status(self._markers)
            )
        self._markers["uid"] = orjson.loads(created)["metadata"]["uid"]
        self._template = self._store.get(self._key(name))
        self._store.delete([self._key(name)])

    def _key(self, name):
        return f"/registry/pods/{self.namespace}/{name}".encode()

    def _copy(self, index, revision):
        values = pods.variables(index, revision)
        values["uid"] = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.namespace}/{index}"))
        stored = self._template
        for field, marker in self._markers.items():
            stored = stored.replace(marker.encode(), values[field].encode())
        return self._key(values["name"]), stored

    def write(self, indexes):
        """Create or change these Pods in etcd, and return the last resource version."""
        revision = next(self._revisions)
        return self._store.put(self._copy(index, revision) for index in indexes)

    def delete(self, indexes):
        self._store.delete(self._key(pods.name(index)) for index in indexes)

    def wait_for_server(self, version):
        """Wait until the server's cache has caught up with etcd, so that this work is in no measurement."""
        query = (
            f"resourceVersion={version}&resourceVersionMatch=NotOlderThan&fieldSelector=metadata.name=none"
        )
        with Api(self._access) as api:
            wait_until(lambda: api.get(f"{self._path}?{query}"), "the API server to read etcd", timeout=300)

    def patch(self, names, rate):
        """Change these Pods, evenly spaced as far as the server keeps up. Return when each request began."""
        start = time.monotonic() + 0.1
        schedule = [(n, name, next(self._revisions)) for n, name in enumerate(names)]
        sent = [0.0] * len(names)

        def keep_to(share):
            with Api(self._access) as api:
                for n, name, revision in share:
                    time.sleep(max(0, start + n / rate - time.monotonic()))
                    sent[n] = time.monotonic()
                    api.request("PATCH", f"{self._path}/{name}", pods.change(revision))

        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(keep_to, (schedule[first::WRITERS] for first in range(WRITERS))))
        return sent

    def patch_singly(self, names, gap):
        """Change these Pods with a silence before each, and return when each request began."""
        sent = []
        with Api(self._access) as api:
            api.get("/version")
            for name in names:
                time.sleep(gap)
                change = pods.change(next(self._revisions))
                sent.append(time.monotonic())
                api.request("PATCH", f"{self._path}/{name}", change)
        return sent

    def cycle(self, count):
        return list(itertools.islice(itertools.cycle(self.names), count))
