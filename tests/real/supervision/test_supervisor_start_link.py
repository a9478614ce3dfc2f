"""One watcher in a user's own program: its start, its threads and its stop."""

import dataclasses
import threading
import time
import zlib

import pytest

from tests.support.script import Gate, Script, Scripted, captured_logs
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Continue, Pool, StartTimeout, Stop, WatcherError


@pytest.fixture
def start(cluster, namespace):
    return lambda script, **options: Scripted.start_link(
        script, **{"cluster": cluster, "namespace": namespace, **options}
    )


def test_start_link_fixes_the_starting_point_and_never_waits_for_an_event(start, api, namespace):
    api.create_configmap(namespace, "old")
    gate = Gate()
    script = Script({"created old": gate})
    with start(script, existing=True) as ref, gate:
        api.create_configmap(namespace, "new")
        wait_for(lambda: ref.status.pending == 2)
        assert (ref.status.phase, ref.status.synced) == ("running", False)
        gate.open()
        assert script.wait_for("created new") == ["init", "created old", "SYNCED", "created new"]
        assert ref.status.synced
    with pytest.raises(dataclasses.FrozenInstanceError):
        ref.status.phase = "running"
    with pytest.raises(WatcherError, match="not running"):
        ref.send("x")


def test_init_runs_before_any_connection_and_its_error_fails_the_start(start, proxy):
    with pytest.raises(OSError, match="no disk"):
        start(Script({"init": OSError("no disk")}), cluster=proxy.cluster)
    assert proxy.connections == 0


def test_init_that_stops_gives_a_ref_that_has_ended(start):
    assert start(Script({"init": Stop("normal", 0)})).wait(0) == "normal"


@pytest.mark.parametrize("fault", ["refuse", "blackhole"])
def test_unreachable_server_fails_the_start_after_start_timeout(start, proxy, fault):
    getattr(proxy, fault)()
    script = Script()
    with pytest.raises(StartTimeout, match=r"did not start in 0\.3s"):
        start(script, cluster=proxy.cluster, start_timeout=0.3)
    assert script.calls == ["init", "terminate StartTimeout"]


def test_server_that_comes_up_within_start_timeout_is_used(start, proxy):
    def heal_after_a_failure():
        wait_for(lambda: any(entry["event"] == "cannot start yet" for entry in logs))
        proxy.heal()

    proxy.refuse()
    with captured_logs() as logs:
        healer = threading.Thread(target=heal_after_a_failure)
        healer.start()
        with start(Script(), cluster=proxy.cluster) as ref:
            assert (ref.status.phase, ref.status.error) == ("running", None)
        healer.join()


def test_all_hooks_of_an_instance_run_on_one_daemon_thread(start, api, namespace):
    threads = []
    hooks = ("init", "SYNCED", "created", "terminate")
    script = Script(dict.fromkeys(hooks, lambda watcher: threads.append(threading.current_thread())))
    before = set(threading.enumerate())
    with start(script):
        api.create_configmap(namespace, "a")
        script.wait_for("created a")
        assert all(thread.daemon for thread in set(threading.enumerate()) - before)
    assert threads == [threads[0]] * 4
    assert threads[0] not in before


@pytest.mark.parametrize("workers", [4, Pool(4)], ids=["pinned", "pool"])
def test_slow_worker_holds_up_no_other(start, api, namespace, workers):
    gate = Gate()
    script = Script({"created a": gate})
    with start(script, workers=workers), gate:
        api.create_configmap(namespace, "a")
        script.wait_for("created a")
        for name in "bcdefgh":
            api.create_configmap(namespace, name)
        home = {name: zlib.crc32(f"{namespace}/{name}".encode()) % 4 for name in "abcdefgh"}
        others = [name for name in "bcdefgh" if isinstance(workers, Pool) or home[name] != home["a"]]
        wait_for(lambda: len(script.events) == 1 + len(others))


@pytest.mark.parametrize("durable", [False, True])
def test_stop_lets_the_hook_finish_starts_no_more_and_accounts_for_the_backlog(
    start, api, namespace, tmp_path, durable
):
    for name in "abc":
        api.create_configmap(namespace, name)
    gate, options = Gate(), {"existing": True, "journal": tmp_path / "journal.db" if durable else None}
    script = Script({"created a": gate})
    with captured_logs() as logs, start(script, **options) as ref, gate:
        script.wait_for("created a")
        ref.send("never handled")
        for wait in (ref.wait, ref.stop):
            with pytest.raises(TimeoutError):
                wait(timeout=0.01)
        assert (ref.status.phase, script.watchers[0].stopping.is_set()) == ("stopping", True)
    assert script.calls == ["init", "created a", "terminate shutdown"]
    assert (logs[-1]["log_level"], logs[-1]["pending"]) == ("info" if durable else "warning", 2)
    if durable:
        script = Script()
        with start(script, **options):
            assert script.wait_for("SYNCED") == ["init", "created b", "created c", "SYNCED"]


def test_after_a_durable_restart_synced_comes_before_any_event(start, api, namespace, tmp_path):
    answers = []
    actions = {"created": lambda watcher: answers.append(watcher.once("x"))}
    script = Script(actions | {"modified": actions["created"], "SYNCED": lambda watcher: len(watcher.cache)})
    with start(script, journal=tmp_path / "journal.db", debounce=3600) as ref:
        api.label(api.create_configmap(namespace, "a"), n="1")
        wait_for(lambda: ref.status.events.get(("created", "handled")) and ref.status.pending == 1)
    script.take()
    with start(script, journal=tmp_path / "journal.db"):
        assert script.wait_for("modified a") == ["init", "SYNCED", "modified a"]
    assert (answers, script.states[-1]) == ([True, False], 1)


def test_at_stop_ends_a_call_that_blocks(start):
    def block(watcher):
        gate = Gate()
        watcher.at_stop(gate.open)
        gate(watcher)

    script = Script({"SYNCED": block})
    with start(script):
        script.wait_for("SYNCED")
    assert script.calls == ["init", "SYNCED", "terminate shutdown"]


def test_endless_continue_cannot_keep_a_watcher_from_stopping(start, api, namespace, monkeypatch):
    monkeypatch.setattr("watcher.behaviour.instance.EVENT_CHAIN_GRACE", 0.1)

    def again(watcher):
        time.sleep(0.01)
        return Continue(1, 0)

    script = Script({"created": again, "continue": again})
    with start(script) as ref:
        api.create_configmap(namespace, "a")
        script.wait_for("continue 1")
        ref.stop(TIMEOUT)
    assert (script.calls[-1], ref.status.pending) == ("terminate shutdown", 1)


def test_slow_hook_pauses_reading_and_then_gets_every_change(start, api, namespace):
    gate = Gate()
    script = Script({"created": gate})
    with start(script, max_pending=3) as ref, gate:
        obj = api.create_configmap(namespace, "a")
        for number in range(30):
            api.label(obj, n=str(number))
        wait_for(lambda: ref.status.pending >= 3)
        assert ref.status.pending == 3
        gate.open()
        script.wait_for("modified a", 30)
    assert [int(event.obj["metadata"]["labels"]["n"]) for event in script.events[1:]] == list(range(30))


def test_list_larger_than_the_backlog_is_read_to_its_end(start, api, namespace):
    for name in "abcdef":
        api.create_configmap(namespace, name)
    gate = Gate()
    script = Script({"created": gate})
    with start(script, existing=True, max_pending=1) as ref, gate:
        assert ref.status.objects == 6
        gate.open()
        assert script.wait_for("SYNCED") == ["init", *(f"created {name}" for name in "abcdef"), "SYNCED"]


def test_stuck_hook_is_reported_with_its_stack(start):
    gate = Gate()
    with captured_logs() as logs, start(Script({"SYNCED": gate}), stuck_after=0.05) as ref, gate:
        wait_for(lambda: any("_opened.wait" in entry.get("stack", "") for entry in logs))
        assert ref.status.stuck
        gate.open()
        wait_for(lambda: not ref.status.stuck)


GUEST = """
import asyncio, gc, logging, os, resource, signal, socket, sys, threading, structlog

threading.active_count = lambda: 1000

def settings():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, logging.root.handlers[:], structlog.is_configured()),
        "threads": threading.enumerate(),
        "files": sorted(os.listdir("/dev/fd")),
        "hooks": (sys.excepthook, threading.excepthook),
        "interpreter": (gc.get_threshold(), sys.getswitchinterval(), sys.getrecursionlimit()),
        "memory": (gc.get_freeze_count(), threading.stack_size()),
        "limits": [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)],
        "process": (os.getcwd(), os.umask(0o022), signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "sockets": socket.getdefaulttimeout(),
        "environment": dict(os.environ),
    }

os.umask(0o022)
before = settings()
import watcher, watcher.testing
assert settings() == before, "changed by the import"
assert "kubernetes" not in sys.modules

class Guest(watcher.Watcher):
    kind = "ConfigMap"
    workers = 2

    async def handle_info(self, message, state):
        if message == "end":
            await asyncio.to_thread(self.cluster.get, "Namespace", "default")
            return watcher.Stop("normal", state)

gc.disable()
for options in ({}, {"journal": "journal.db"}):
    Guest.start_link(**options).stop()
    ref = Guest.start_link(**options)
    ref.send("end")
    assert ref.wait() == "normal"
with watcher.connect("Pod", ["default", "kube-system"]):
    pass
try:
    Guest.start_link(kind="Pdo")
except watcher.ConfigError:
    pass
assert settings() == before, (settings(), before)
Guest.start_link()
"""


def test_library_is_a_guest_and_a_forgotten_watcher_does_not_keep_the_program_alive(
    python, cluster, tmp_path
):
    process = python("-c", GUEST, env={"KUBECONFIG": cluster.kubeconfig}, cwd=tmp_path)
    assert (process.wait(), process.stdout) == (0, [])
