"""The parts of `tests/support` that need no cluster. A fault that does nothing would make tests pass."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from tests.support.environment import isolated
from tests.support.proxy import Proxy
from tests.support.receiver import Reply
from tests.support.waiting import wait_for


def test_failed_wait_shows_the_condition_and_its_values():
    seen = ["created"]
    with pytest.raises(AssertionError, match=r"(?s)two events.*len\(seen\) == 2.*seen = \['created'\]"):
        wait_for(lambda: len(seen) == 2, "two events", timeout=0)


def test_tests_see_no_cluster_proxy_or_option_of_the_user(monkeypatch, tmp_path):
    names = {"KUBECONFIG", "KUBERNETES_SERVICE_HOST", "WATCHER_KIND", "FISSION_X", "https_proxy", "NO_PROXY"}
    for name in names:
        monkeypatch.setenv(name, "x")
    with isolated(tmp_path):
        assert not names & set(os.environ)
        assert os.environ["HOME"] == str(tmp_path)


def test_process_that_exits_fails_a_wait_with_its_output(python):
    process = python("-c", "print('{}'); raise SystemExit('broken')")
    with pytest.raises(AssertionError, match=r"(?s)exit status 1.*broken"):
        process.wait_for_stdout("never")
    assert process.json_lines() == [{}]


def test_process_gets_signals(python):
    process = python("-c", "import signal; print('ready', flush=True); signal.pause()")
    process.wait_for_stdout("ready")
    assert process.stop() == -15


def test_receiver_keeps_connections_and_comes_back_on_its_port(receiver):
    receiver.reply_next(503, Reply(429, headers={"Retry-After": "1"}))
    with httpx.Client(base_url=receiver.url) as client:
        assert [client.post("/a", json=n).status_code for n in range(3)] == [503, 429, 200]
        receiver.stop()
        with pytest.raises(httpx.ConnectError):
            client.post("/a")
        receiver.start()
        client.post("/a", json=3)
    assert [(r.json(), r.connection) for r in receiver.requests] == [(0, 1), (1, 1), (2, 1), (3, 2)]


def test_receiver_holds_a_reply_until_told(receiver):
    release = threading.Event()
    receiver.default = lambda request: Reply(201, hold=release)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, receiver.url)
        receiver.wait_for(1)
        assert not reply.done()
        release.set()
        assert reply.result().status_code == 201


def test_proxy_resets_refuses_and_heals(receiver):
    with Proxy(receiver.port) as proxy:
        address = ("127.0.0.1", proxy.port)
        with socket.create_connection(address) as connection:
            wait_for(lambda: receiver.connections == 1)
            proxy.reset()
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        proxy.refuse()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        proxy.heal()
        assert httpx.get(f"http://127.0.0.1:{proxy.port}/a?b").status_code == 200
        assert (proxy.connections, proxy.requests) == (2, ["GET /a?b"])
        wait_for(lambda: proxy.open_connections == 0)


def test_silent_proxy_hides_even_the_end_of_the_server(receiver):
    with Proxy(receiver.port) as proxy, httpx.Client(base_url=f"http://127.0.0.1:{proxy.port}") as client:
        client.get("/")
        proxy.blackhole()
        receiver.stop()
        for _connection in ("old", "new"):
            with pytest.raises(httpx.ReadTimeout):
                client.get("/", timeout=httpx.Timeout(5, read=0.2))
        receiver.start()
        proxy.heal()
        assert client.get("/").status_code == 200


def test_postgres_keeps_what_was_committed_across_a_restart(postgres):
    postgres.execute("CREATE TABLE notes AS SELECT 'café' AS text")
    postgres.stop()
    with pytest.raises(psycopg.OperationalError):
        postgres.execute("SELECT 1")
    postgres.start()
    with (
        Proxy(postgres.server.port) as proxy,
        psycopg.connect(postgres.url_through(proxy.port)) as connection,
    ):
        assert connection.execute("SELECT text FROM notes").fetchall() == [("café",)]
