"""The server behind `--listen`."""

import socket
import threading

import httpx
import pytest

from watcher import ConfigError, Supervisor
from watcher.service.listener import listening, split_address
from watcher.service.probes import probes


@pytest.mark.parametrize(
    ("address", "parts"),
    [(":8080", ("", 8080)), ("localhost:0", ("localhost", 0)), ("[::1]:65535", ("::1", 65535))],
)
def test_address_is_a_host_and_a_port(address, parts):
    assert split_address(address) == parts


@pytest.mark.parametrize("address", ["8080", "localhost", "a:http", ":65536", "::1:80", "http://a:80"])
def test_anything_else_is_refused_with_an_example(address):
    with pytest.raises(ConfigError, match="HOST:PORT, such as"):
        split_address(address)


def test_routes_answer_beside_a_silent_client_and_end_with_the_block():
    with Supervisor() as supervisor, listening("127.0.0.1:0", probes(supervisor)) as url:
        address = ("127.0.0.1", httpx.URL(url).port)
        with socket.create_connection(address), httpx.Client(base_url=url, timeout=30) as client:
            assert client.head("/healthz").status_code == 200
            assert client.get("/readyz?verbose").text == "ok\n"
            assert "python_info" in client.get("/metrics").text
            assert client.get("/").status_code == 404

    assert "watcher listener" not in [thread.name for thread in threading.enumerate()]
    with socket.socket() as again:
        again.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        again.bind(address)
