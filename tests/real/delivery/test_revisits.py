"""Memos and revisits across a kill and an outage, and batches across kills."""

import contextlib
import json

import pytest

from tests.support.script import Script, Scripted
from tests.support.waiting import wait_for
from watcher.journal.sql.shared_database import opener

TIMED = """
import sys
from watcher import Cluster, Retry, Watcher

class Timed(Watcher):
    def handle_event(self, event_type, obj, state):
        event, name = self.event, obj["metadata"]["name"]
        if event.origin == "revisit" and run == "first":
            raise Retry
        print(event.origin, name, event.memo.get("n"), flush=True)
        event.memo["n"] = event.memo.get("n", 0) + 1
        if event.origin != "revisit":
            event.revisit(None if obj.get("data") else 1)

kubeconfig, namespace, journal, run = sys.argv[1:]
options = {"existing": True, "cluster": Cluster(kubeconfig)}
Timed.start_link(kind="cm", namespace=namespace, journal=journal, **options).wait()
"""

BATCHED = """
import json, sys, time
from watcher import BatchWatcher, Cluster

class Batched(BatchWatcher):
    def handle_batch(self, events, state):
        time.sleep(0.02)
        print(json.dumps([(e.id, e.obj["metadata"]["name"], e.obj["data"]["v"]) for e in events]), flush=True)

kubeconfig, namespace, journal = sys.argv[1:]
options = {"existing": True, "batch_size": 8, "max_attempts": 9, "cluster": Cluster(kubeconfig)}
Batched.start_link(kind="cm", namespace=namespace, journal=journal, **options).wait()
"""


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else tmp_path / "journal.db"


def test_both_survive_a_kill_and_a_revisit_never_acts_on_what_changed_meanwhile(
    python, cluster, api, namespace, journal
):
    mended = api.create_configmap(namespace, "mended")
    api.create_configmap(namespace, "same")
    first = python("-c", TIMED, cluster.kubeconfig, namespace, journal, "first")
    first.wait_for_stdout(count=2)
    with contextlib.closing(opener(str(journal))(str(journal), False)) as database:
        wait_for(lambda: database.query("SELECT count(*) FROM watcher_memos") == [(2,)])
    first.kill()
    assert first.stdout == ["initial mended None", "initial same None"]
    api.patch(mended, {"data": {"v": "1"}})

    second = python("-c", TIMED, cluster.kubeconfig, namespace, journal, "second")
    wait_for(lambda: "revisit same 1" in second.stdout)
    api.create_configmap(namespace, "last", {"v": "1"})
    wait_for(lambda: "watch last None" in second.stdout)
    assert sorted(second.stdout) == ["revisit same 1", "watch last None", "watch mended 1"]


def test_a_revisit_waits_while_the_stream_fails_and_then_for_what_was_missed(proxy, api, namespace):
    def wait_for_the_outage(watcher):
        proxy.refuse()
        wait_for(lambda: ref.status.stream_error)
        watcher.event.revisit(0)
        watcher.send_after(0.2, "overdue")

    script = Script({"created": wait_for_the_outage})
    with Scripted.start_link(script, cluster=proxy.cluster, namespace=namespace) as ref:
        obj = api.create_configmap(namespace, "a")
        script.wait_for("info overdue")
        api.patch(obj, {"data": {"v": "1"}})
        assert len(script.events) == 1
        proxy.heal()
        script.wait_for("modified a", 2)
    assert [(event.origin, event.obj["data"]) for event in script.events[1:]] == [
        ("watch", {"v": "1"}),
        ("revisit", {"v": "1"}),
    ]


def test_batches_under_repeated_kills_lose_nothing_and_keep_each_objects_order(
    python, cluster, api, namespace, journal
):
    objects = [api.create_configmap(namespace, name, {"v": "0"}) for name in "abcde"]
    processes, version = [], 0

    def handled():
        lines = (line for process in processes for line in list(process.stdout) if line.endswith("]]"))
        return list(dict.fromkeys(tuple(event) for line in lines for event in json.loads(line)))

    for _ in range(3):
        processes.append(process := python("-c", BATCHED, cluster.kubeconfig, namespace, journal))
        wait_for(lambda: processes[-1].stdout)
        for step in range(8):
            version += 1
            for obj in objects:
                api.patch(obj, {"data": {"v": str(version)}})
            if step == 4:
                process.kill()
    processes.append(python("-c", BATCHED, cluster.kubeconfig, namespace, journal))
    wait_for(lambda: len(handled()) >= 5 * (version + 1))
    for name in "abcde":
        assert [int(v) for _, its, v in handled() if its == name] == list(range(version + 1))
    assert any(len(json.loads(line)) > 1 for line in processes[-1].stdout)
