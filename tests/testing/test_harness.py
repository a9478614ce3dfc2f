"""The Harness itself. `tests/delivery/` uses it to test the dispatch code."""

import asyncio
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.recorder import Record, Recorder
from tests.support.script import Script, Scripted
from watcher import NoReply, Retry, Watcher, WatcherError, WatcherFailed
from watcher.testing import Harness


def test_harness_uses_no_thread_socket_sleep_or_file(monkeypatch, tmp_path):
    for owner, name in ((threading.Thread, "start"), (socket, "socket"), (time, "sleep")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was used"))
    script = Script({"created": [Retry(3000), OSError(), NoReply(0, timeout=600)]})
    with Harness(Scripted, script, workers=2, journal=tmp_path / "journal.db") as harness:
        harness.create("a")
        harness.advance(3601)
        assert script.calls[-2:] == ["created a", "TIMEOUT"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": "po"}, ("v1", "Pod", "default")),
        ({"kind": "deployments.apps", "namespace": "team"}, ("apps/v1", "Deployment", "team")),
        ({"kind": "Node", "namespace": "team"}, ("v1", "Node", None)),
        ({"kind": "Widget", "api_version": "example.com/v1"}, ("example.com/v1", "Widget", "default")),
    ],
)
def test_object_gets_what_the_server_would_fill_in(options, expected):
    harness = Harness(Recorder, Record(), **options)
    obj = harness.create("a")
    assert (obj["apiVersion"], obj["kind"], obj["metadata"].get("namespace")) == expected
    assert [event.obj for event in harness.state.events] == [obj]


def test_uid_lasts_as_long_as_the_object_and_each_write_has_a_version():
    harness = Harness(Recorder, Record())
    first = harness.create("a")
    writes = [first, harness.modify({**first, "data": {}}), harness.delete(first), harness.create(first)]
    assert [obj["metadata"]["uid"] == first["metadata"]["uid"] for obj in writes] == [True, True, True, False]
    assert len({obj["metadata"]["resourceVersion"] for obj in writes}) == 4


def test_keywords_patch_and_a_dict_replaces():
    harness = Harness(Recorder, Record())
    harness.create("a", data={"x": "1", "y": "1"})
    assert harness.modify("a", data={"x": None, "z": "1"})["data"] == {"y": "1", "z": "1"}
    assert harness.modify({"metadata": {"name": "a"}, "data": {"w": "1"}})["data"] == {"w": "1"}


def test_write_that_changes_nothing_is_no_event():
    harness = Harness(Recorder, Record())
    harness.modify(harness.create("a", spec={"ports": (80,)}))
    harness.modify("a", spec={"ports": (80,)})
    assert [seen.type for seen in harness.state.seen] == ["created"]


def test_objects_that_the_test_holds_are_its_own():
    harness, ports = Harness(Recorder, Record()), [80]
    harness.create("a", spec={"ports": ports})["spec"]["ports"].append(1)
    ports.append(443)
    harness.modify("a", spec={"ports": ports})
    assert harness.state.events[1].changes == [("spec.ports", [80], [80, 443])]


def test_objects_outside_the_watched_namespaces_are_not_seen():
    harness = Harness(Recorder, Record(), namespace=["x", "y"], objects=["y/a", "z/b"], existing=True)
    harness.create("z/c")
    harness.create("x/d")
    assert harness.state.seen == [("created", "a", "initial"), ("created", "d", "watch")]


def test_metadata_only_hides_the_rest():
    harness = Harness(Recorder, Record(), metadata_only=True)
    harness.create("a", data={"k": "v"})
    assert harness.state.events[0].obj.keys() == {"apiVersion", "kind", "metadata"}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda harness: harness.create("a"), "default/a exists already"),
        (lambda harness: harness.modify("b"), "there is no object default/b"),
        (lambda harness: harness.delete("other/a"), "there is no object other/a"),
        (lambda harness: harness.create({"spec": {}}), "needs a name"),
        (lambda harness: harness.modify("a", metadata={"name": "b"}), "cannot be renamed"),
        (lambda harness: (harness.stop(), harness.create("b")), "has ended, with the reason 'shutdown'"),
    ],
)
def test_write_that_cannot_be_made_says_why(misuse, message):
    with pytest.raises(WatcherError, match=message):
        misuse(Harness(Recorder, Record(), objects=["a"]))


def test_hooks_get_the_stand_in_for_the_cluster_or_are_told_of_it():
    script = Script({"init": lambda watcher: watcher.cluster.get("Pod", "a")})
    assert Harness(Scripted, script, cluster=SimpleNamespace(get=lambda kind, name: name)).state == "a"
    with pytest.raises(WatcherError, match=r"used self\.cluster\.get\. Give the Harness a stand-in"):
        Harness(Scripted, script)


def test_watcher_that_never_rests_is_an_error_and_not_a_hang(monkeypatch):
    monkeypatch.setattr("watcher.testing.harness._MOST_STEPS", 100)
    harness = Harness(Scripted, Script({"info": lambda watcher: watcher.send("again")}))
    with pytest.raises(WatcherError, match="never rests"):
        harness.send("go")


def test_failure_is_raised_once_and_then_shown_in_the_status():
    with Harness(Scripted, Script({"info": OSError()}), max_restarts=1) as harness:
        with pytest.raises(WatcherFailed):
            harness.send("x")
        assert harness.status.phase == "failed"
        assert "makes no progress" in harness.status.error


class Later(Watcher):
    kind = "Pod"

    async def init(self, loops):
        loops.append(asyncio.get_running_loop())
        return loops

    async def handle_event(self, event_type, obj, loops):
        await asyncio.sleep(0)
        self.task = asyncio.create_task(self.report())
        loops.append(asyncio.get_running_loop())

    async def report(self):
        for _ in range(5):
            await asyncio.sleep(0)
        self.send("reported")

    def handle_info(self, message, loops):
        if message == "reported":
            self.tally("reports")


def test_async_hooks_share_one_loop_that_closes_at_the_end():
    with Harness(Later, []) as harness:
        harness.create("a")
    first, second = harness.state
    assert first is second
    assert first.is_closed()


def test_task_that_needs_no_time_runs_between_hooks():
    with Harness(Later, []) as harness:
        harness.create("a")
        assert harness.status.tallies == {("reports", ()): 1}
