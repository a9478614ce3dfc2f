"""A small HTTP server on a thread, for probes and for `watcher echo`."""

import contextlib
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from watcher.model.errors import ConfigError


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server_version, sys_version = "k8s-watcher", ""
    disable_nagle_algorithm = True
    timeout = 60

    def reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def split_address(address: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([^:/\s]*)):([0-9]{1,5})", address)
    if parts is None or int(parts[3]) > 65535:
        raise ConfigError(f"--listen takes HOST:PORT, such as 127.0.0.1:8080 or :8080; got {address!r}.")
    return parts[1] or parts[2], int(parts[3])


@contextlib.contextmanager
def listening(address: str, handler: Callable[..., Handler]) -> Iterator[str]:
    """Serve for as long as the block lasts, and yield the URL. An empty host is every address."""
    host, port = split_address(address)
    both = not host and socket.has_dualstack_ipv6()

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 128

        def server_bind(self) -> None:
            if both:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

    try:
        server = Server((host, port), handler)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot listen on {address}: {why}.\nChoose another port.") from None
    thread = threading.Thread(target=server.serve_forever, args=(0.25,), name="watcher listener", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host or 'localhost'}:{server.server_address[1]}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
