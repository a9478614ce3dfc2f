"""The bundled handlers that act on what they see, run as a user runs them."""

import base64
import errno
import io
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from handlers.change_log import ChangeLog
from handlers.crash_alerts import CrashAlerts
from handlers.job_notifier import JobNotifier
from handlers.pod_logger import PodLogger
from tests.support.environment import ROOT
from tests.support.journal_commands import as_json
from tests.support.objects import manifest
from tests.support.waiting import TIMEOUT
from watcher.testing import Harness

LOOPING = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}
RUNNING = {"state": {"running": {}}}
BEGAN, ENDED = "2025-01-01T00:00:00Z", "2025-01-01T00:01:00Z"
KILLED = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": ENDED}}


@pytest.fixture
def run(python, cluster, namespace):
    def run(handler, *flags, **variables):
        variables["KUBECONFIG"] = cluster.kubeconfig
        process = python("-m", "watcher.run", f"handlers.{handler}", "-n", namespace, *flags, env=variables)
        process.wait_for_stderr("watching")
        return process

    return run


@pytest.mark.parametrize("handler", ["crash_alerts", "job_notifier", "change_log"])
def test_handler_is_short(handler):
    assert len((ROOT / "handlers" / f"{handler}.py").read_text().splitlines()) <= 60


def container(name, restarts=0, **fields):
    return {
        "name": name,
        "restartCount": restarts,
        "image": "example",
        "imageID": "",
        "ready": False,
        **fields,
    }


def test_crash_alerts_posts_once_per_container_and_outlasts_a_failing_webhook(run, api, namespace, receiver):
    spec = {"containers": [{"name": name, "image": "example"} for name in ("main", "side")]}
    pod = api.create_pod(namespace, "web", spec=spec)
    sentinel = api.create_pod(namespace, "sentinel")
    receiver.reply_next(503)
    process = run("crash_alerts", "--workers", 1, WATCHER_SET_URL=f"{receiver.url}/services/private-path")
    for main, side in [
        (container("main", **RUNNING), container("side", **RUNNING)),
        (container("main", 3, **LOOPING), container("side", **RUNNING)),
        (container("main", 4, **LOOPING), container("side", **RUNNING)),
        (container("main", 5, **LOOPING), container("side", 1, **RUNNING, lastState=KILLED)),
    ]:
        api.set_status(pod, containerStatuses=[main, side])
    receiver.wait_for(3)
    api.delete(pod)
    api.set_status(sentinel, containerStatuses=[container("main", state=KILLED)])
    requests = receiver.wait_for(4)
    assert [request.json()["text"] for request in requests] == [
        *[f"{namespace}/web: container main is in CrashLoopBackOff after 3 restarts"] * 2,
        f"{namespace}/web: container side was OOM-killed",
        f"{namespace}/sentinel: container main was OOM-killed",
    ]
    assert {(request.path, request.headers["Content-Type"]) for request in requests} == {
        ("/services/private-path", "application/json")
    }
    assert process.stop() == 0
    assert "private-path" not in process.output


def test_crash_alerts_speaks_again_after_the_cooldown_but_only_of_something_new(receiver):
    with Harness(CrashAlerts, url=receiver.url, cooldown=60, objects=["web"]) as harness:
        for restarts, ready in [(1, False), (2, False), (2, True), (3, True)]:
            statuses = [container("setup", restarts, **LOOPING, ready=ready)]
            harness.modify("web", status={"initContainerStatuses": statuses})
            harness.advance(40)
    assert [request.json()["text"].split()[-2] for request in receiver.requests] == ["1", "3"]


def test_crash_alerts_keeps_text_from_the_cluster_as_text(receiver):
    with Harness(CrashAlerts, url=receiver.url) as harness:
        harness.create("web", status={"containerStatuses": [container("<!channel> & co", state=KILLED)]})
    [body] = (request.json() for request in receiver.requests)
    assert "&lt;!channel&gt; &amp; co" in body["text"]
    assert body["mrkdwn"] is False


def create_job(api, namespace, name):
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "example"}]}
    return api.create(manifest("batch/v1", "Job", namespace, name, spec={"template": {"spec": pod}}))


def finish(api, job, outcome):
    """Take the two steps that the Job controller takes."""
    interim = "SuccessCriteriaMet" if outcome == "Complete" else "FailureTarget"
    conditions = [{"type": type, "status": "True", "reason": "Because"} for type in (interim, outcome)]
    api.set_status(job, startTime=BEGAN, conditions=conditions[:1])
    api.set_status(job, conditions=conditions, completionTime=ENDED if outcome == "Complete" else None)


def reports(process):
    process.wait_for_stdout("sentinel")
    assert process.stop() == 0
    return [(line["name"], line["outcome"]) for line in process.json_lines()]


@pytest.mark.parametrize("history", ["kept", "expired"])
def test_job_notifier_reports_each_job_once_also_if_it_finished_while_down(
    run, api, namespace, tmp_path, expire_history, history
):
    names = ["before", "good", "meanwhile", "running", "sentinel-1", "sentinel-2"]
    jobs = {name: create_job(api, namespace, name) for name in names}
    finish(api, jobs["before"], "Complete")
    process = run("job_notifier", "--journal", tmp_path / "jobs.db")
    finish(api, jobs["good"], "Complete")
    api.label(jobs["good"], seen="1")
    api.delete(jobs["before"])
    finish(api, jobs["sentinel-1"], "Failed")
    assert reports(process) == [("good", "completed"), ("sentinel-1", "failed")]
    assert process.json_lines()[1]["reason"] == "Because"

    finish(api, jobs["meanwhile"], "Failed")
    finish(api, create_job(api, namespace, "new"), "Complete")
    api.label(jobs["good"], seen="2")
    if history == "expired":
        expire_history()
    process = run("job_notifier", "--journal", tmp_path / "jobs.db")
    process.wait_for_stdout(count=2)
    finish(api, jobs["sentinel-2"], "Complete")
    assert reports(process) == [("meanwhile", "failed"), ("new", "completed"), ("sentinel-2", "completed")]


def test_change_log_names_the_keys_of_a_secret_and_never_its_values(run, api, namespace):
    def secret(value):
        applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps({"password": value})}
        return manifest("v1", "Secret", namespace, "db", annotations=applied, stringData={"password": value})

    process = run("change_log", "--kind", "secret", "--log-level", "debug")
    obj = api.create(secret("hunter-one"))
    api.patch(obj, secret("hunter-two"))
    api.label(obj, tier="gold")
    api.patch(obj, {"data": None})
    api.delete(obj)
    process.wait_for_stdout("deleted")
    assert process.stop() == 0
    applied = 'metadata.annotations["kubectl.kubernetes.io/last-applied-configuration"]'
    assert [
        (line["change"], sorted(tuple(c.values()) for c in line["changes"])) for line in process.json_lines()
    ] == [
        ("created", []),
        ("modified", [("data.password", "[hidden]", "[hidden]"), (applied, "[hidden]", "[hidden]")]),
        ("modified", [("metadata.labels.tier", None, "gold")]),
        ("modified", [("data.password", "[hidden]", None)]),
        ("deleted", []),
    ]
    assert "hunter" not in process.output
    assert base64.b64encode(b"hunter").decode() not in process.output


def test_change_log_is_readable_on_a_terminal_and_cannot_steer_it(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stdout", terminal)
    with Harness(ChangeLog, kind="Node") as harness:
        harness.create("a", spec={"size": 1})
        harness.modify("a", spec={"size": 2, "\x1b[2J": "\x1b[2J"})
        harness.modify("a", metadata={"managedFields": [{}]})
    lines = terminal.getvalue().splitlines()
    assert lines[:3] == ["created Node a", "modified Node a", "  spec.size: 1 -> 2"]
    assert [line.isprintable() for line in lines[3:]] == [True]


def test_pod_logger_cannot_steer_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stdout", terminal)
    with Harness(PodLogger) as harness:
        harness.create("a", status={"phase": "\x1b[2J\nRunning"})
    (line,) = terminal.getvalue().splitlines()
    assert line.isprintable()
    assert "Running" in line


def test_change_log_ends_cleanly_when_its_reader_has_gone(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    harness = Harness(ChangeLog, kind="Node")
    harness.create("a")
    assert harness.reason == "normal"


class Failing(io.StringIO):
    error = None

    def write(self, text):
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        return super().write(text)


@pytest.mark.parametrize("handler", [ChangeLog, PodLogger, JobNotifier])
@pytest.mark.parametrize("error", [errno.EPIPE, errno.ENOSPC], ids=["closed pipe", "full disk"])
def test_event_is_not_done_until_its_line_is_written(monkeypatch, handler, error):
    monkeypatch.setattr(sys, "stdout", output := Failing())
    output.error = error
    with Harness(handler, kind="Pod", cluster=SimpleNamespace(name=None)) as harness:
        harness.create("a", status={"conditions": [{"type": "Complete", "status": "True"}]})
        assert (harness.status.pending, harness.dead_letters) == (1, [])
        if error == errno.EPIPE:
            assert harness.reason == "normal"
        else:
            harness.advance(7200)
            output.error = None
            harness.advance(60)
            assert json.loads(output.getvalue())["name"] == "a"


def test_change_log_repeats_a_line_whose_reader_left_in_the_middle(cluster, api, namespace, tmp_path):
    obj, journal = api.create_configmap(namespace, "a"), tmp_path / "journal.db"
    flags = ("--kind", "cm", "-n", namespace, "--journal", journal, "--kubeconfig", cluster.kubeconfig)
    command = [sys.executable, "-u", "-m", "watcher.run", "handlers.change_log", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        try:
            next(line for line in process.stderr if b"watching" in line)
            api.patch(obj, {"data": {"more-than-a-pipe-holds": "x" * 500_000}})
            process.stdout.read(1)
            process.stdout.close()
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()
    assert as_json(journal, "journal", "status")[0]["pending"] == 1
