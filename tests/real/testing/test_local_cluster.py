import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.process import processes_using
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for
from watcher.cluster.client import Cluster
from watcher.model.errors import Unreachable, WatcherError
from watcher.testing import api_server, etcd, local_cluster
from watcher.testing.server import free_port

pytestmark = pytest.mark.usefixtures("control_plane_programs")


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_is_a_cluster_and_has_a_kubeconfig_for_kubectl(cluster):
    assert isinstance(cluster, Cluster)
    assert cluster.cluster is cluster
    assert cluster.get("namespace", "default")
    command = [cluster.program("kubectl"), "--kubeconfig", cluster.kubeconfig, "get", "ns", "-o", "name"]
    assert "namespace/default" in subprocess.check_output(command, text=True)


def test_objects_and_address_outlast_a_stop(cluster, api, namespace):
    api.create_pod(namespace, "web")
    cluster.stop_server()
    with pytest.raises(Unreachable):
        cluster.get("pod", "web", namespace)
    cluster.start_server()
    assert cluster.get("pod", "web", namespace)


def test_leaves_nothing_behind_after_an_error_and_ignores_the_users_settings(scratch, home, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(home / "config"))
    monkeypatch.setenv("ETCD_NAME", "mine")
    with pytest.raises(ZeroDivisionError), local_cluster() as cluster:
        assert cluster.get("namespace", "default")
        assert len(processes_using(scratch)) >= 2
        raise ZeroDivisionError
    assert not processes_using(scratch)
    assert not [*scratch.iterdir(), *home.iterdir()]


def test_failed_start_shows_the_log_and_leaves_nothing_behind(scratch):
    with pytest.raises(WatcherError, match="unknown flag: --nonsense"), local_cluster(flags=["--nonsense"]):
        pass
    assert not processes_using(scratch)
    assert not list(scratch.iterdir())


def test_port_that_is_taken_meanwhile_is_replaced(monkeypatch):
    with Receiver() as healthy_stranger, socket.create_server(("127.0.0.1", 0)) as listener:
        etcd_ports, api_ports = [healthy_stranger.port], [listener.getsockname()[1]]
        monkeypatch.setattr(etcd, "free_port", lambda: etcd_ports.pop() if etcd_ports else free_port())
        monkeypatch.setattr(api_server, "free_port", lambda: api_ports.pop() if api_ports else free_port())
        with local_cluster() as cluster:
            assert cluster.get("namespace", "default")
        assert not etcd_ports
        assert not api_ports


def test_outlives_the_thread_that_started_it():
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool:
            cluster = pool.submit(stack.enter_context, local_cluster()).result()
        assert cluster.get("namespace", "default")


def test_does_not_outlive_a_killed_parent(python, tmp_path):
    program = """
import signal
from watcher.testing import local_cluster
with local_cluster():
    print("ready", flush=True)
    signal.pause()
"""
    parent = python("-c", program, env={"TMPDIR": tmp_path})
    parent.wait_for_stdout("ready", timeout=90)
    assert processes_using(tmp_path)
    parent.kill()
    wait_for(lambda: not processes_using(tmp_path))
    assert not list(tmp_path.iterdir())


def test_pytest_plugin_gives_all_tests_one_cluster(python, tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["watcher.testing.pytest_plugin"]')
    (tmp_path / "test_mine.py").write_text("""
def test_write(local_cluster):
    local_cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "mine"}})

def test_read(local_cluster):
    assert local_cluster.get("namespace", "mine")
""")
    run = python("-m", "pytest", cwd=tmp_path)
    assert run.wait(timeout=120) == 0
    assert "2 passed" in run.output
