"""An HTTP server that records requests and answers as it is told."""

import json
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import Any, Self

from tests.support.waiting import TIMEOUT, wait_for
from watcher.testing.server import LOOPBACK, free_port


@dataclass(frozen=True)
class Request:
    """`path` includes the query. `connection` numbers connections from 1, and `at` is monotonic time."""

    method: str
    path: str
    headers: Message = field(repr=False)
    body: bytes = field(repr=False)
    connection: int
    at: float

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Reply:
    """`hold` keeps the reply back until it is set. `drop` closes the connection in place of replying."""

    status: int = 200
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    hold: threading.Event | None = None
    drop: bool = False


Answer = Reply | int


class Receiver:
    """Speaks HTTP/1.1 with keep-alive at `url`, with a thread for each connection.

    A request is added to `requests` before it is answered. The answer is the next one from `reply_next`,
    or else `default`: a status, a `Reply`, or a function from the `Request` to either.
    """

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.requests: list[Request] = []
        self.default: Answer | Callable[[Request], Answer] = 200
        self.connections = 0
        self._queued: deque[Answer] = deque()
        self._server: _Server | None = None
        self.start()

    def reply_next(self, *answers: Answer) -> None:
        self._queued.extend(answers)

    def wait_for(self, count: int, timeout: float = TIMEOUT) -> list[Request]:
        """Return all requests, once there are at least this many."""
        requests = self.requests
        wait_for(lambda: len(requests) >= count, f"{count} requests", timeout=timeout)
        return list(requests)

    def start(self) -> None:
        """Listen, on the same port as before."""
        self._server = self._server or _Server(self)

    def stop(self) -> None:
        """Close every connection, and refuse new ones."""
        if self._server:
            self._server.stop()
            self._server = None

    def answer(self, request: Request) -> Reply:
        try:
            answer = self._queued.popleft()
        except IndexError:
            answer = None
        default = self.default
        self.requests.append(request)
        if answer is None:
            answer = default(request) if callable(default) else default
        return Reply(answer) if isinstance(answer, int) else answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class _Server(TCPServer):
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, receiver: Receiver) -> None:
        super().__init__((LOOPBACK, receiver.port), BaseHTTPRequestHandler)
        self.receiver = receiver
        self.stopping = threading.Event()
        self._open: dict[socket.socket, threading.Thread] = {}
        self._thread = threading.Thread(
            target=self.serve_forever, args=[0.02], name="rig-receiver", daemon=True
        )
        self._thread.start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.receiver.connections += 1
        arguments = (request, self.receiver.connections)
        thread = threading.Thread(target=self._serve, args=arguments, name="rig-receiver", daemon=True)
        self._open[request] = thread
        thread.start()

    def stop(self) -> None:
        self.shutdown()
        self._thread.join()
        self.server_close()
        connections = dict(self._open)
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.stopping.set()
        for thread in connections.values():
            thread.join(TIMEOUT)

    def _serve(self, connection: socket.socket, number: int) -> None:
        try:
            with connection, suppress(OSError):
                _Handler(connection, self, number)
        finally:
            del self._open[connection]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def __init__(self, connection: socket.socket, server: _Server, number: int) -> None:
        self._number = number
        super().__init__(connection, (LOOPBACK, 0), server)

    def _respond(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            # The sender died in mid-request, and a real server would not act on it.
            self.close_connection = True
            return
        request = Request(self.command, self.path, self.headers, body, self._number, time.monotonic())
        reply = self.server.receiver.answer(request)
        while reply.hold and not reply.hold.wait(0.02) and not self.server.stopping.is_set():
            pass
        if reply.drop:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(len(reply.body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _respond

    def log_message(self, format: str, *args: Any) -> None:
        pass
