"""A TCP proxy that makes faults on request."""

import asyncio
import re
import socket
import ssl
import struct
import threading
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tests.support.kubeconfig import write_kubeconfig
from watcher.cluster.client import Cluster
from watcher.testing import LocalCluster
from watcher.testing.server import LOOPBACK, free_port

_REQUEST_LINE = re.compile(rb"((?:GET|POST|PUT|PATCH|DELETE) /\S*) HTTP/1\.1\r\n")


@dataclass(eq=False)
class _Link:
    client: socket.socket
    silent: bool
    writers: list[asyncio.StreamWriter] = field(default_factory=list)


class Proxy:
    """Forwards `port` to another port on loopback. Each fault is in force when its method returns.

    `connections` counts all that were accepted, and `requests` holds each HTTP request that was forwarded,
    as `"GET /path?query"`.
    """

    def __init__(self, target_port: int, tls: tuple[ssl.SSLContext, ssl.SSLContext] | None = None) -> None:
        self.port = free_port()
        self.connections = 0
        self.requests: list[str] = []
        self._target_port = target_port
        self._client_tls = tls[0] if tls else None
        self._target_tls = tls[1] if tls else None
        self._blackhole = False
        self._piece: int | None = None
        self._links: dict[_Link, asyncio.Task[None]] = {}
        self._listener: socket.socket | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rig-proxy", daemon=True)
        self._thread.start()
        self.heal()

    @property
    def open_connections(self) -> int:
        return len(self._links)

    def reset(self) -> None:
        """Break every open connection with a TCP reset. New ones are not affected."""
        self._run(self._reset())

    def silence(self) -> None:
        """Make every open connection lose all it carries, for good, and stay open. New ones work."""
        self._run(self._silence(blackhole=self._blackhole))

    def blackhole(self) -> None:
        """As `silence`, and until `heal` new connections are accepted and never answered."""
        self._run(self._silence(blackhole=True))

    def refuse(self) -> None:
        """Reset every open connection, and until `heal` refuse new ones."""
        self._run(self._refuse())

    def heal(self) -> None:
        """Let new connections work again."""
        self._run(self._heal())

    def lead_to(self, port: int) -> None:
        """Send new connections to another port, as a load balancer may."""
        self._target_port = port

    def split_writes(self, size: int | None = 1) -> None:
        """Send replies in pieces of this many bytes, or whole again after `None`."""
        self._piece = size

    def close(self) -> None:
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    async def _heal(self) -> None:
        self._blackhole = False
        if self._listener is None:
            self._listener = socket.create_server((LOOPBACK, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept, self._listener)

    async def _refuse(self) -> None:
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        await self._reset()

    async def _silence(self, blackhole: bool) -> None:
        self._blackhole = blackhole
        for link in self._links:
            link.silent = True

    async def _reset(self) -> None:
        # A task that is cancelled before its first step would skip its cleanup.
        await asyncio.sleep(0)
        links = dict(self._links)
        for link, task in links.items():
            _reset_on_close(link.client)
            task.cancel()
        await asyncio.gather(*links.values(), return_exceptions=True)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client, _ = listener.accept()
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = _Link(client, silent=self._blackhole)
            self._links[link] = self._loop.create_task(self._serve(link))
            self.connections += 1

    async def _serve(self, link: _Link) -> None:
        try:
            if link.silent:
                while await self._loop.sock_recv(link.client, 65536):
                    pass
            else:
                await self._forward(link)
        except OSError:
            _reset_on_close(link.client)
        finally:
            for writer in link.writers:
                writer.transport.abort()
            link.client.close()
            del self._links[link]

    async def _forward(self, link: _Link) -> None:
        from_target, to_target = await asyncio.open_connection(
            LOOPBACK, self._target_port, ssl=self._target_tls
        )
        link.writers.append(to_target)
        from_client = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(from_client)
        # The transport gets a duplicate, so that `_serve` alone decides how the connection ends.
        transport, _ = await self._loop.connect_accepted_socket(
            lambda: protocol, link.client.dup(), ssl=self._client_tls
        )
        to_client = asyncio.StreamWriter(transport, protocol, from_client, self._loop)
        link.writers.append(to_client)
        pumps = [
            asyncio.create_task(self._pump_requests(link, from_client, to_target)),
            asyncio.create_task(self._pump_replies(link, from_target, to_client)),
        ]
        try:
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            for pump in done:
                pump.result()
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)

    async def _pump_requests(
        self, link: _Link, source: asyncio.StreamReader, sink: asyncio.StreamWriter
    ) -> None:
        while data := await source.read(65536):
            if not link.silent:
                self.requests.extend(line.decode() for line in _REQUEST_LINE.findall(data))
                sink.write(data)
                await sink.drain()

    async def _pump_replies(
        self, link: _Link, source: asyncio.StreamReader, sink: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError):
            while data := await source.read(65536):
                size = self._piece or len(data)
                for start in range(0, len(data), size):
                    if not link.silent:
                        sink.write(data[start : start + size])
                        await sink.drain()
                        await asyncio.sleep(0)
        if link.silent:
            # The client must not learn that the other end has gone.
            await asyncio.Future()
        sink.close()
        await sink.wait_closed()


class ClusterProxy(Proxy):
    """A proxy in front of the API server. `kubeconfig` and `cluster` lead through it, as administrator.

    It ends TLS with the server's own key, since a client reads whole TLS records however TCP splits them.
    So tokens pass through it, and client certificates do not.
    """

    def __init__(self, target: LocalCluster) -> None:
        towards_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        towards_client.load_cert_chain(target.ca_file, target.ca_file.with_suffix(".key"))
        towards_target = ssl.create_default_context(cafile=target.ca_file)
        super().__init__(int(target.url.rpartition(":")[2]), (towards_client, towards_target))
        self.url = f"https://{LOOPBACK}:{self.port}"
        self._ca_file = target.ca_file
        self._directory = target.kubeconfig.parent
        self._written = 0
        self.kubeconfig = self.kubeconfig_for(target.token)
        self.cluster = Cluster(kubeconfig=self.kubeconfig)

    def kubeconfig_for(self, token: str) -> Path:
        self._written += 1
        path = self._directory / f"kubeconfig-{self.port}-{self._written}"
        return write_kubeconfig(path, self.url, self._ca_file, {"token": token})

    def close(self) -> None:
        self.cluster.close()
        super().close()


def _reset_on_close(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
