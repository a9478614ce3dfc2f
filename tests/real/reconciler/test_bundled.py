"""The replicator and the reloader, run as a user runs them, with the rights that `manifests` gives."""

import base64

import pytest

from handlers.reloader import Reloader
from handlers.replicator import SELECTOR, Replicator
from tests.support.api import unique
from tests.support.environment import ROOT
from tests.support.objects import configmap, manifest
from tests.support.reconciling import least_rights
from tests.support.service import LISTEN, Probes
from tests.support.waiting import wait_for
from watcher import ConfigError
from watcher.testing import Harness

RELOAD = {"k8s-watcher/reload": "true"}


@pytest.fixture
def command(python, api, cluster, namespace):
    def prepare(handler, *flags):
        arguments = (f"handlers.{handler}", "-n", namespace)
        env = {"KUBECONFIG": least_rights(python, api, cluster, *arguments)}
        return lambda: python("-m", "watcher.run", *arguments, *flags, env=env)

    return prepare


def secret(namespace, name, value="", **fields):
    data = {"k": base64.b64encode(value.encode()).decode()}
    return manifest("v1", "Secret", namespace, name, data=data, **fields)


@pytest.mark.parametrize("handler", ["replicator", "reloader"])
def test_handler_is_under_40_lines(handler):
    assert len((ROOT / "handlers" / f"{handler}.py").read_text().splitlines()) < 40


def test_replicator_keeps_copies_where_they_are_wanted_and_nowhere_else(command, api, namespace):
    label, (taken, first, later) = unique("wants"), sorted(api.create_namespace() for _ in range(3))
    wanted = {"annotations": {SELECTOR: label}}

    def pick(name, value="yes"):
        api.label(manifest("v1", "Namespace", None, name), **{label: value})

    def data(obj):
        return api.get(obj).get("data")

    for name in (namespace, taken, first):
        pick(name)
    theirs = api.create(secret(taken, "s", "theirs"))
    source = api.create(secret(namespace, "s", "hunter2", type="example.com/mine", **wanted))
    settings = api.create_configmap(namespace, "s", {"a": "1"}, binaryData={"b": "/w=="}, **wanted)
    api.create(secret(first, "untrusted", **wanted))
    start = command("replicator")
    process = start()
    wait_for(lambda: data(secret(first, "s")) == source["data"], lambda: process)
    assert api.get(secret(first, "s"))["type"] == "example.com/mine"
    wait_for(lambda: api.get(configmap(taken, "s"))["binaryData"] == {"b": "/w=="})
    (event,) = wait_for(lambda: api.items("v1", "Event", namespace))
    assert event["reason"] == "NotCopied" and f"{taken}/s exists" in event["message"]

    pick(later)
    source = api.patch(source, {"data": {"k": None, "new": "eA=="}})
    wait_for(lambda: data(secret(later, "s")) == data(secret(first, "s")) == source["data"])
    api.patch(secret(later, "s"), {"data": {"new": "eQ=="}})
    wait_for(lambda: data(secret(later, "s")) == source["data"])
    pick(first, None)
    wait_for(lambda: not api.exists(secret(first, "s")) and not api.exists(configmap(first, "s")))
    api.patch(settings, {"metadata": {"annotations": None}})
    wait_for(lambda: not api.exists(configmap(later, "s")))

    process.kill()
    api.delete(source)
    second = start()
    wait_for(lambda: not api.exists(secret(later, "s")), lambda: second)
    assert api.get(theirs) == theirs
    assert not api.exists(secret(namespace, "untrusted"))
    assert second.stop() == 0
    assert "forbidden" not in process.output + second.output


def test_replicator_copies_no_token_and_no_copy():
    objects = [manifest("v1", "Namespace", None, name, labels={name: ""}) for name in "abc"]
    with Harness(Replicator, namespace=["a", "b"], objects=objects) as harness:
        harness.create(
            secret("a", "t", type="kubernetes.io/service-account-token", annotations={SELECTOR: "b"})
        )
        harness.create(secret("a", "blank", annotations={SELECTOR: " "}))
        harness.create(secret("a", "s", annotations={SELECTOR: "b"}))
        harness.modify("b/s", kind="Secret", metadata={"annotations": {SELECTOR: "c"}})
        assert [copy["metadata"]["name"] for name in "bc" for copy in harness.list("Secret", name)] == ["s"]
        assert harness.status.pending == 0


def test_replicator_records_one_event_however_many_copies_fail():
    names = [f"n{number}" for number in range(12)]
    objects = [manifest("v1", "Namespace", None, name, labels={"on": ""}) for name in names]
    objects += (secret(name, "s") for name in names)
    with Harness(Replicator, namespace="a", objects=objects) as harness:
        harness.create(secret("a", "s", annotations={SELECTOR: "on"}))
        harness.advance(61)
        (event,) = harness.list("Event", "a")
        assert event["count"] == 3 and event["message"].startswith("12 not copied: Secret n0/s exists")


def test_replicator_says_so_when_names_are_given_in_place_of_a_selector():
    with Harness(Replicator, namespace="a", objects=[manifest("v1", "Namespace", None, "b")]) as harness:
        harness.create(secret("a", "s", annotations={SELECTOR: "b,c"}))
        (event,) = harness.list("Event", "a")
        assert event["message"] == "no namespace has labels that match 'b,c'"


@pytest.mark.parametrize("namespace", [None, "*", ["a", "team-?"], "selector=x"])
def test_replicator_needs_its_source_namespaces_named(namespace):
    with pytest.raises(ConfigError, match="Name each with -n"):
        Harness(Replicator, namespace=namespace)


def workload(kind, namespace, name, labels=RELOAD, volumes=(), **container):
    pod = {"containers": [{"name": "c", "image": "i", **container}], "volumes": list(volumes)}
    spec = {
        "selector": {"matchLabels": {"a": "b"}},
        "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod},
    }
    return manifest("apps/v1", kind, namespace, name, labels=labels, spec=spec)


def test_reloader_restarts_once_for_each_change_of_data_and_not_at_its_start(
    command, api, namespace, tmp_path
):
    settings, password = api.create_configmap(namespace, "s", {"a": "1"}), api.create(secret(namespace, "s"))
    from_map = {"envFrom": [{"configMapRef": {"name": "s"}}]}
    projected = {"name": "v", "projected": {"sources": [{"configMap": {"name": "s"}}]}}
    workloads = [
        api.create(each)
        for each in (
            workload("Deployment", namespace, "w", **from_map),
            workload("StatefulSet", namespace, "w", volumes=[{"name": "v", "secret": {"secretName": "s"}}]),
            workload("DaemonSet", namespace, "w", volumes=[projected]),
            workload("Deployment", namespace, "not-opted-in", labels=None, **from_map),
        )
    ]

    def restarts():
        return [api.get(each)["metadata"]["generation"] - 1 for each in workloads]

    def synced(process):
        probes = Probes(process)
        probes.wait_for("/readyz", 200)
        wait_for(lambda: probes.metric("watcher_events_total") >= 3)
        return process

    start = command("reloader", "--journal", tmp_path / "journal.db", LISTEN)
    process = synced(start())
    api.label(settings, only="metadata")
    api.patch(password, {"data": {"k": "eA=="}})
    wait_for(lambda: restarts() == [0, 1, 0, 0], lambda: (restarts(), process))
    api.patch(settings, {"data": {"a": "2"}})
    wait_for(lambda: restarts() == [1, 1, 1, 0], restarts)

    assert process.stop() == 0
    api.patch(password, {"data": {"k": "eQ=="}})
    process = synced(start())
    wait_for(lambda: restarts() == [1, 2, 1, 0], restarts)
    assert process.stop() == 0
    assert restarts() == [1, 2, 1, 0]


def test_reloader_restarts_for_a_source_that_appears_but_not_for_one_that_goes_or_is_newly_used():
    def using(name):
        reference = {"secretKeyRef": {"name": name, "key": "k"}}
        return workload("Deployment", "default", "w", env=[{"name": "A", "valueFrom": reference}])

    with Harness(
        Reloader, objects=[using("old"), secret("default", "old"), secret("default", "s", "1")]
    ) as it:
        it.modify(using("s"))
        it.delete("s", kind="Secret")
        it.create(secret("default", "s", "1"))
        it.modify(using("later"))
        assert it.requests == []
        it.create(secret("default", "later"))
        assert (it.requests, it.status.pending) == (["patch Deployment default/w"], 0)
