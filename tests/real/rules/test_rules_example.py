"""The starter rules, on objects that the API server has accepted and filled in."""

import re

import pytest

from tests.support.api import unique
from tests.support.objects import manifest, pod
from tests.support.rules import started

pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")

LABELS = {"app": "a"}
TEMPLATE = {"metadata": {"labels": LABELS}, "spec": {"containers": [{"name": "main", "image": "example"}]}}
TIME = "2026-01-01T00:00:00Z"


def container(ready, restarts, **state):
    return {
        "name": "main",
        "image": "example",
        "imageID": "",
        "ready": ready,
        "restartCount": restarts,
        "state": state,
    }


def conditions(**statuses):
    return [{"type": type, "status": status, "reason": "Because"} for type, status in statuses.items()]


def test_each_starter_rule_fires_on_a_real_example_and_stays_quiet_on_a_healthy_one(
    python, cluster, api, namespace, tmp_path
):
    def create(obj, **status):
        created = api.create(obj)
        return api.set_status(created, **status) if status else created

    def deployment(name, replicas):
        spec = {"replicas": replicas, "selector": {"matchLabels": LABELS}, "template": TEMPLATE}
        return manifest("apps/v1", "Deployment", namespace, name, spec=spec)

    def job(name):
        template = {"spec": {**TEMPLATE["spec"], "restartPolicy": "Never"}}
        return manifest("batch/v1", "Job", namespace, name, spec={"template": template})

    def event(name, type):
        about = {"kind": "Pod", "namespace": namespace, "name": "web"}
        return manifest(
            "v1", "Event", namespace, name, type=type, involvedObject=about, reason="R", message="M"
        )

    printing = python("-m", "watcher", "rules", "example")
    assert printing.wait() == 0
    path, env = tmp_path / "rules.yaml", {"KUBECONFIG": cluster.kubeconfig}
    path.write_text(re.sub(r"for: \w+", "for: 200ms", "\n".join(printing.stdout)))
    nodes = {word: unique(word) for word in ("ready", "lost")}
    running, looping = {"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}
    for name, phase, status in (
        ("healthy", "Running", container(True, 5, **running)),
        ("done", "Succeeded", container(False, 3, terminated={"exitCode": 0})),
        ("looping", "Running", container(False, 1, **looping)),
        ("between-crashes", "Running", container(False, 4, **running)),
    ):
        create(pod(namespace, name), phase=phase, containerStatuses=[status])
    create(pod(namespace, "pending"))
    create(job("busy"))
    create(job("failed"), startTime=TIME, conditions=conditions(FailureTarget="True", Failed="True"))
    up = {"replicas": 2, "readyReplicas": 1, "availableReplicas": 1}
    create(deployment("up", 1), **up, conditions=conditions(Available="True"))
    create(deployment("off", 0))
    create(deployment("short", 2), **up, conditions=conditions(Available="False"))
    create(deployment("down", 1))
    create(manifest("v1", "Node", None, nodes["ready"]), conditions=conditions(Ready="True"))
    create(manifest("v1", "Node", None, nodes["lost"]), conditions=conditions(Ready="Unknown"))
    process = started(python("-m", "watcher", "run", path, "-n", namespace, env=env), kinds=5)
    create(event("normal", "Normal"))
    create(event("warning", "Warning"))

    expected = [
        ("crash-loop", "between-crashes"),
        ("crash-loop", "looping"),
        ("deployment-unavailable", "down"),
        ("deployment-unavailable", "short"),
        ("job-failed", "failed"),
        ("node-not-ready", nodes["lost"]),
        ("pod-pending", "pending"),
        ("warning-event", "warning"),
    ]
    trial = python("-m", "watcher", "rules", "test", path, "-n", namespace, "-o", "json", env=env)
    assert trial.wait() == 0
    process.wait_for_stdout(count=len(expected))
    assert process.stop() == 0
    for each in (process, trial):
        assert sorted((line["rule"], line["object"]["name"]) for line in each.json_lines()) == expected
    assert "[unknown]" not in process.output
    assert "has failed, so" not in process.output
