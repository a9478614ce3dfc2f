"""An HTTP server in front of the real API server, for the replies that only a proxy or a fault gives."""

import json
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from tests.support.logins import Request, serving
from watcher import Cluster
from watcher.testing import LocalCluster


@dataclass(frozen=True)
class Asked:
    path: str
    query: dict[str, str]
    at: float

    @property
    def step(self) -> str:
        """Which of a stream's requests this is."""
        if "watch" in self.query:
            return "watch"
        if self.query.get("resourceVersionMatch") == "NotOlderThan":
            return "check"
        return "page" if "continue" in self.query else "list" if "limit" in self.query else "other"


@dataclass(frozen=True)
class Canned:
    """With no `status`, nothing is sent until the client hangs up."""

    status: int | None
    body: Iterable[bytes] = ()
    headers: Mapping[str, str] = field(default_factory=dict)


def refusal(code: int, **headers: str) -> Canned:
    return Canned(code, [json.dumps({"kind": "Status", "code": code, "message": "no"}).encode()], headers)


class Gateway:
    """Passes GETs on as the administrator, unless `intercept` returns a reply of its own."""

    cluster: Cluster

    def __init__(self, target: LocalCluster) -> None:
        self.asked: list[Asked] = []
        self.intercept: Callable[[Asked], Canned | None] = lambda asked: None
        self.aggregated_discovery = True
        """If false, discovery is answered as Kubernetes 1.26 does."""
        self.idle_limit: float | None = None
        """The seconds of silence after which a watch is cut."""
        self.holds_headers = False
        """If true, a reply's headers wait for its body or its end."""
        self._target = target
        self._tls = ssl.create_default_context(cafile=target.ca_file)
        self._forwarding: set[socket.socket] = set()

    @property
    def steps(self) -> list[str]:
        return [asked.step for asked in self.asked if asked.step != "other"]

    def answer(self, step: str, *replies: Canned) -> None:
        """Give these replies to the next requests of one step."""
        left = list(replies)
        self.intercept = lambda asked: left.pop(0) if left and asked.step == step else None

    def cut(self) -> None:
        """End the replies that are being passed on."""
        for connection in self._forwarding.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle(self, request: Request) -> None:
        url = urlsplit(request.path)
        asked = Asked(url.path, dict(parse_qsl(url.query)), time.monotonic())
        self.asked.append(asked)
        canned = self.intercept(asked)
        if canned is None:
            self._forward(request)
        elif canned.status is None:
            request.connection.recv(1)
        else:
            request.send_response(canned.status)
            for header in canned.headers.items():
                request.send_header(*header)
            request.end_headers()
            request.wfile.writelines(canned.body)

    def _forward(self, request: Request) -> None:
        client, target = request.connection, urlsplit(self._target.url)
        old = request.path == "/apis" and not self.aggregated_discovery
        accept = "application/json" if old else request.headers["Accept"]
        headers = f"Authorization: Bearer {self._target.token}\r\nAccept: {accept}"
        plain = socket.create_connection((target.hostname, target.port))
        with self._tls.wrap_socket(plain, server_hostname=target.hostname) as server:
            server.sendall(f"GET {request.path} HTTP/1.0\r\n{headers}\r\n\r\n".encode())
            server.setblocking(False)
            self._forwarding.add(client)
            limit = self.idle_limit if "watch=" in request.path else None
            held, is_holding = b"", self.holds_headers
            try:
                while select.select([client, server], [], [], limit)[0] == [server]:
                    with suppress(ssl.SSLWantReadError):
                        held += (data := server.recv(1 << 16))
                        is_holding &= bool(data) and not held.partition(b"\r\n\r\n")[2]
                        if not is_holding:
                            client.sendall(held)
                            held = b""
                        if not data:
                            return
                if limit:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    # This resets the connection, before the HTTP server can end it cleanly.
                    os.close(client.detach())
            finally:
                self._forwarding.discard(client)


@contextmanager
def gateway_to(target: LocalCluster) -> Iterator[Gateway]:
    gateway = Gateway(target)
    with serving(lambda request: gateway.handle(request)) as url, Cluster(server=url) as gateway.cluster:
        yield gateway
