"""The rig's own requests to the API server. They share the cores, so they are kept cheap."""

import contextlib
import time

import orjson

from tests.bench.processes import BrokenMeasurement


class Api:
    """One connection, for one thread."""

    def __init__(self, access):
        self._headers = access.headers
        self._connection = access.connection(timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()

    def request(self, method, path, body=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._headers | {"Content-Type": content_type}
        self._connection.request(method, path, body and orjson.dumps(body), headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status >= 300:
            raise BrokenMeasurement(f"{method} {path} gave {response.status}: {content[:300].decode()}")
        return content

    def get(self, path):
        return orjson.loads(self.request("GET", path))


def wait_until(condition, what, timeout=120, interval=0.1):
    """Poll until `condition` holds. A request that is refused counts as not yet."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(BrokenMeasurement):
            if condition():
                return
        time.sleep(interval)
    if not condition():
        raise BrokenMeasurement(f"waited {timeout} s for {what}")
