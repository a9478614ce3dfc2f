"""A function that never answers for one object."""

import sqlite3
import threading
from contextlib import closing

from tests.support.invoking import Invoker, calls, name_in
from tests.support.receiver import Reply
from tests.support.script import Gate, Script, Scripted, captured_logs
from tests.support.waiting import wait_for
from watcher import FunctionInvoker, Pool

NAMES = {f"o{number}" for number in range(400)}


def pending_and_suspects(journal):
    with closing(sqlite3.connect(journal)) as database:
        query = (
            "SELECT (SELECT count(*) FROM watcher_events), json_array_length(running) FROM watcher_holders"
        )
        return database.execute(query).fetchone()


def test_one_hung_call_holds_up_none_of_400_objects_before_or_after_a_kill(
    cluster, api, namespace, receiver, python, tmp_path
):
    journal, never = tmp_path / "journal.db", threading.Event()

    def run():
        flags = ("--kind", "cm", "-n", namespace, "--journal", journal, "--kubeconfig", cluster.kubeconfig)
        options = ("--set", f"url={receiver.url}", "--set", "timeout=1h")
        return python("-m", "watcher.run", "handlers.function_invoker", *flags, *options)

    def arrived(change):
        return {name for each, name in calls(receiver.requests) if each == change}

    receiver.default = lambda request: Reply(hold=never if name_in(request) == "hung" else None)
    first = run()
    first.wait_for_stderr('"watching"')
    api.create_configmap(namespace, "hung")
    receiver.wait_for(1)
    for name in NAMES:
        api.create_configmap(namespace, name, labels={"healthy": "yes"})
    wait_for(lambda: arrived("ADDED") == {"hung", *NAMES})

    # Seven calls are running beside the hung one at the kill, and the other events only wait.
    receiver.default = Reply(hold=never)
    api.request("DELETE", f"/api/v1/namespaces/{namespace}/configmaps?labelSelector=healthy")
    wait_for(lambda: len(arrived("DELETED")) == 7)
    wait_for(lambda: pending_and_suspects(journal) == (401, 8), lambda: pending_and_suspects(journal))
    first.kill()

    suspects, seven_at_once, waited = arrived("DELETED"), threading.Event(), []

    def answer(request):
        if name_in(request) == "hung":
            return Reply(hold=never)
        if name_in(request) in suspects:
            return 200
        waited.append(request)
        if len(waited) >= 7:
            seven_at_once.set()
        return Reply(hold=seven_at_once)

    receiver.requests.clear()
    receiver.default = answer
    run()
    wait_for(lambda: arrived("DELETED") == NAMES)
    wait_for(lambda: pending_and_suspects(journal) == (1, 1))
    assert sorted(calls(receiver.requests)) == [("ADDED", "hung"), *(("DELETED", n) for n in sorted(NAMES))]


def test_call_that_has_run_for_long_is_logged_once_with_its_object(
    cluster, api, namespace, receiver, monkeypatch
):
    monkeypatch.setattr(FunctionInvoker, "_watcher_slow_after", 0.2)
    release = threading.Event()
    receiver.default = Reply(hold=release)
    with (
        captured_logs() as logs,
        Invoker.start_link(cluster=cluster, namespace=namespace, url=receiver.url) as ref,
    ):
        api.create_configmap(namespace, "hung")
        wait_for(lambda: any("seconds" in line for line in logs))
        wait_for(lambda: ref.status.oldest_running > 0.6)
        # A restart would not cure the function, so the liveness probe must go on passing.
        assert not ref.status.stuck
        release.set()
    (line,) = [line for line in logs if "seconds" in line]
    assert (line["log_level"], line["name"], line["seconds"] >= 0.2) == ("warning", "hung", True)


def test_oldest_running_is_the_age_of_the_longest_hook_or_none(cluster, api, namespace):
    with Gate() as first, Gate() as second:
        script = Script({"created a": first, "created b": second})
        with Scripted.start_link(script, cluster=cluster, namespace=namespace, workers=Pool(2)) as ref:
            wait_for(lambda: ref.status.synced and ref.status.oldest_running is None)
            api.create_configmap(namespace, "a")
            wait_for(lambda: (ref.status.oldest_running or 0) > 0.2)
            api.create_configmap(namespace, "b")
            script.wait_for("created b")
            assert ref.status.oldest_running > 0.2
            first.open()
            second.open()
            wait_for(lambda: ref.status.oldest_running is None)
