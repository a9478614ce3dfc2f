"""Kubeconfigs, an exec plugin, and servers that stand between a client and its cluster."""

import base64
import json
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import yaml

EXEC_V1 = "client.authentication.k8s.io/v1"


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def document(
    user: dict | None = None, cluster: dict | None = None, name: str = "main", **context: str
) -> dict:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
        "clusters": [{"name": name, "cluster": {"server": "https://127.0.0.1:1", **(cluster or {})}}],
        "users": [{"name": name, "user": user or {}}],
    }


def write(path: Path, content: dict) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(content))
    return path


class Plugin:
    """An exec plugin that notes each run, then runs the shell commands in `before`, then answers."""

    def __init__(self, folder: Path, before: str = "") -> None:
        self.path = folder / "plugin"
        self.path.write_text(
            f'#!/bin/sh\nprintf "%s\\n" "$KUBERNETES_EXEC_INFO" >> "$0.runs"\n{before}\ncat "$0.answer"\n'
        )
        self.path.chmod(0o700)
        self.path.with_suffix(".runs").write_text("")
        self.answer(token="first")

    def answer(self, **status: str) -> None:
        self.prints(json.dumps({"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": status}))

    def prints(self, text: str) -> None:
        self.path.with_suffix(".answer").write_text(text)

    def user(self, **settings: Any) -> dict:
        spec = {"apiVersion": EXEC_V1, "command": str(self.path), "interactiveMode": "Never"}
        return {"exec": spec | settings}

    @property
    def runs(self) -> list[dict]:
        return [json.loads(line) for line in self.path.with_suffix(".runs").read_text().split("\n") if line]


class Request(BaseHTTPRequestHandler):
    def body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def reply(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serving(
    handle: Callable[[Request], None], tls: ssl.SSLContext | None = None, host: str = "127.0.0.1"
) -> Iterator[str]:
    """Answer HTTP on a free loopback port, and give the URL."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            if not isinstance(sys.exception(), OSError):
                super().handle_error(request, client_address)

    handler = type("Handler", (Request,), dict.fromkeys(("do_GET", "do_POST", "do_CONNECT"), handle))
    with Server((host, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), name="test-server")
        thread.start()
        try:
            address = f"[{host}]" if ":" in host else host
            yield f"{'https' if tls else 'http'}://{address}:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def refusing_proxy(status: int) -> Iterator[str]:
    """Answer every request with this status, lead nowhere, and give `HOST:PORT`."""

    def refuse(request: Request) -> None:
        request.body()
        request.send_response(status, "echoed hunter2")
        request.send_header("Content-Length", "0")
        request.end_headers()

    with serving(refuse) as url:
        yield url.removeprefix("http://")
