"""A second API server for a cluster, whose watch cache can be made to lag behind etcd.

with lagging_server(cluster) as second:
    second.lag(5)
    proxy.lead_to(second.port)
    proxy.reset()
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.support.proxy import Proxy, _Link
from watcher.testing import LocalCluster
from watcher.testing.process_group import ProcessGroup
from watcher.testing.server import LOOPBACK

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS = 0, 1


class _Frame(NamedTuple):
    type: int
    is_last: bool
    stream: int
    raw: bytes


async def _frames(source: asyncio.StreamReader):
    with suppress(asyncio.IncompleteReadError):
        while head := await source.readexactly(9):
            raw = head + await source.readexactly(int.from_bytes(head[:3]))
            yield _Frame(head[3], bool(head[4] & 1), int.from_bytes(head[5:]), raw)


class _WatchDelay(Proxy):
    """Stands before etcd, and delays what its watches send. Reads and writes share their connections.

    In gRPC's HTTP/2, a watch is a stream that the client has not ended.
    """

    def __init__(self, etcd_port: int) -> None:
        self.seconds = 0.0
        self._watches: dict[_Link, set[int]] = {}
        super().__init__(etcd_port)

    async def _pump_requests(self, link, source, sink) -> None:
        watches = self._watches.setdefault(link, set())
        try:
            with suppress(asyncio.IncompleteReadError):
                sink.write(await source.readexactly(len(_PREFACE)))
            async for frame in _frames(source):
                if frame.type in (_DATA, _HEADERS):
                    (watches.discard if frame.is_last else watches.add)(frame.stream)
                sink.write(frame.raw)
        finally:
            del self._watches[link]

    async def _pump_replies(self, link, source, sink) -> None:
        held: deque[tuple[float, bytes]] = deque()

        async def release() -> None:
            while held:
                if time.monotonic() - held[0][0] >= self.seconds:
                    sink.write(held.popleft()[1])
                else:
                    await asyncio.sleep(0.05)

        async with asyncio.TaskGroup() as releases:
            async for frame in _frames(source):
                if frame.type == _DATA and frame.stream in self._watches.get(link, ()):
                    held.append((time.monotonic(), frame.raw))
                    if len(held) == 1:
                        releases.create_task(release())
                else:
                    sink.write(frame.raw)


class LaggingServer:
    """It has the first server's certificate and token."""

    def __init__(self, url: str, delay: _WatchDelay) -> None:
        self.url = url
        self.port = int(url.rpartition(":")[2])
        self._delay = delay

    def lag(self, seconds: float) -> None:
        """Keep its cache this far behind from now on. With 0 it catches up at once."""
        self._delay.seconds = seconds


@contextmanager
def lagging_server(cluster: LocalCluster) -> Iterator[LaggingServer]:
    with _WatchDelay(int(cluster.etcd_url.rpartition(":")[2])) as delay, ProcessGroup("lagging-") as group:
        server = cluster._api_server.replica(group, f"http://{LOOPBACK}:{delay.port}")
        server.start()
        yield LaggingServer(server.url, delay)
