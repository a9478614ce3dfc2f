"""Writes straight into etcd, through its JSON gateway."""

import base64
import http.client
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import orjson

from tests.bench.processes import BrokenMeasurement

# etcd commits concurrent writes together.
CONNECTIONS = 8
# etcd refuses more than 128 operations in a transaction.
BATCH = 100


def _text(data):
    return base64.b64encode(data).decode()


class Store:
    def __init__(self, url):
        self._address = urlsplit(url).netloc

    def get(self, key):
        (reply,) = self._calls("range", [{"key": _text(key)}])
        return base64.b64decode(reply["kvs"][0]["value"])

    def put(self, items):
        """Give each pair a revision of its own, as the API server does, and return the last revision."""
        requests = ({"key": _text(key), "value": _text(value)} for key, value in items)
        return max(int(reply["header"]["revision"]) for reply in self._calls("put", requests))

    def load(self, items):
        """Like `put`, but much faster, because many pairs share each revision."""
        puts = ({"request_put": {"key": _text(key), "value": _text(value)}} for key, value in items)
        batches = iter(lambda: list(itertools.islice(puts, BATCH)), [])
        replies = self._calls("txn", ({"success": batch} for batch in batches))
        return max(int(reply["header"]["revision"]) for reply in replies)

    def delete(self, keys):
        self._calls("deleterange", ({"key": _text(key)} for key in keys))

    def _calls(self, verb, requests):
        requests, lock = iter(requests), threading.Lock()

        def take():
            with lock:
                return next(requests, None)

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            callers = [pool.submit(self._call_each, verb, iter(take, None)) for _ in range(CONNECTIONS)]
            return [reply for caller in callers for reply in caller.result()]

    def _call_each(self, verb, requests):
        connection = http.client.HTTPConnection(self._address, timeout=120)
        replies = []
        try:
            for request in requests:
                connection.request("POST", f"/v3/kv/{verb}", orjson.dumps(request))
                response = connection.getresponse()
                content = response.read()
                if response.status != 200:
                    raise BrokenMeasurement(f"etcd refused a {verb}: {content[:300].decode()}")
                replies.append(orjson.loads(content))
        finally:
            connection.close()
        return replies
