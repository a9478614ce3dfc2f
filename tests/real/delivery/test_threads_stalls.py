"""What is blocked holds up nothing that does not need it."""

import asyncio
import contextlib
import sqlite3
import threading

from tests.support.script import Gate, Script, Scripted, captured_logs
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Pool, Supervisor, Watcher


def test_a_pool_that_cannot_grow_goes_on_with_the_instance_that_it_has(cluster, api, namespace):
    gate = Gate()
    script = Script({"created a": gate})
    spec = Scripted.child_spec(script, cluster=cluster, namespace=namespace, workers=Pool(8))
    with Supervisor([spec], max_restarts=1) as supervisor, gate:
        api.create_configmap(namespace, "a")
        script.wait_for("created a")
        script.actions["init"] = OSError("too many connections")
        api.create_configmap(namespace, "b")
        script.wait_for("init", 3)
        gate.open()
        script.wait_for("created b")
        assert supervisor.status.phase == "running"


def test_a_reader_that_waits_for_the_journal_holds_up_no_message(cluster, api, namespace, tmp_path):
    script, path = Script(), tmp_path / "journal.db"
    with (
        Scripted.start_link(script, cluster=cluster, namespace=namespace, journal=path, workers=3) as ref,
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        api.create_configmap(namespace, "a")
        wait_for(ref._child.run.group.intake._lock.locked)
        for message in ("first", "second"):
            ref.send(message)
            script.wait_for(f"info {message}", 3)
        assert (script.events, ref.status.stream_error) == ([], None)
        other.execute("ROLLBACK")
        script.wait_for("created a")


def test_a_resync_that_waits_for_the_journal_does_not_silence_the_log_of_a_stuck_hook(
    cluster, api, namespace, tmp_path
):
    api.create_configmap(namespace, "a")
    script, path = Script({"info hang": (gate := Gate())}), tmp_path / "journal.db"
    options = {"namespace": namespace, "journal": path, "resync": 1, "stuck_after": 0.2}
    with (
        captured_logs() as logs,
        Scripted.start_link(script, cluster=cluster, **options) as ref,
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other,
        gate,
    ):
        other.execute("BEGIN IMMEDIATE")
        wait_for(ref._child.run.group.intake._lock.locked)
        ref.send("hang")
        wait_for(lambda: any("stuck" in line["event"] for line in logs), lambda: logs)
        other.execute("ROLLBACK")


def test_terminate_that_waits_for_the_block_is_cancelled(cluster, namespace, monkeypatch):
    monkeypatch.setattr("watcher.behaviour.instance.TERMINATE_GRACE", 0.1)
    monkeypatch.setattr("watcher.supervision.aio.CANCEL_AFTER", 0.1)
    began = threading.Event()

    class Endless(Watcher):
        kind = "ConfigMap"

        async def terminate(self, reason, state):
            began.set()
            await asyncio.Event().wait()

    async def main():
        async with Endless.start_async(cluster=cluster, namespace=namespace):
            pass

    with captured_logs() as logs:
        asyncio.run(asyncio.wait_for(main(), TIMEOUT))
    assert began.is_set()
    assert "terminate was cancelled before it had finished" in [line["event"] for line in logs]
