"""Triggers as Fission's users write them, with our CRD and with Fission's."""

import pytest

from tests.support.objects import manifest, pod
from tests.support.triggers import Triggers, fissions_crd
from tests.support.waiting import wait_for
from watcher.triggers.definition import crd

CONTAINERS = [{"name": "main", "image": "example"}]
TEMPLATE = {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": CONTAINERS}}
JOB = {"template": {"spec": {"containers": CONTAINERS, "restartPolicy": "Never"}}}
KINDS = {
    "POD": ("v1", "Pod", {"containers": CONTAINERS}),
    "service": ("v1", "Service", {"clusterIP": "None"}),
    "ReplicationController": ("v1", "ReplicationController", {"template": TEMPLATE}),
    "jOb": ("batch/v1", "Job", JOB),
}


@pytest.fixture(params=[crd, fissions_crd])
def triggers(request, cluster, api, receiver, python):
    return Triggers(cluster, api, receiver, python, request.param())


def test_all_four_types_give_added_modified_and_deleted(triggers, api):
    home, controller = triggers.namespace, triggers.serve()
    for created in [triggers.create(type.lower(), type=type) for type in KINDS]:
        assert triggers.condition(created)["reason"] == "Subscribed"
        assert triggers.condition(created, "Subscribed")["reason"] == "Subscribed"
        triggers.condition(created, "Delivering")

    for type, (api_version, kind, spec) in KINDS.items():
        added = api.create(manifest(api_version, kind, home, "web", spec=spec))
        modified = api.label(added, tier="front")
        # By default a Job or a ReplicationController waits for the garbage collector, and none runs.
        api.request("DELETE", api.path(added), params={"propagationPolicy": "Background"})
        # The server marks a Pod before it removes it.
        changes = ["ADDED", *["MODIFIED"] * (2 if kind == "Pod" else 1), "DELETED"]
        assert triggers.calls(type.lower(), len(changes)) == [(change, "web") for change in changes]
        requests = triggers.requests(type.lower())
        assert [request.json() for request in requests[:2]] == [added, modified]
        for request in requests:
            assert (request.method, request.path) == ("POST", f"/fission-function/{home}/{type.lower()}")
            assert request.headers["Content-Type"] == "application/json"
            assert request.headers["X-Kubernetes-Object-Type"] == request.json()["kind"] == kind
            assert "Authorization" not in request.headers
    assert controller.stop() == 0
    assert [line for line in controller.stderr if '"level": "error"' in line] == []


def test_trigger_starts_with_what_exists_follows_an_edit_and_stops_when_deleted(triggers, api):
    home, controller = triggers.namespace, triggers.serve("--workers", 1)
    api.create_pod(home, "before", labels={"app": "web"})
    api.create_pod(home, "unlabelled")
    created = triggers.create("first", labelselector={"app": "web"})
    triggers.create("witness")
    triggers.condition(created)
    api.create_pod(home, "a", labels={"app": "web"})
    assert triggers.calls("first", 2) == [("ADDED", "before"), ("ADDED", "a")]

    triggers.edit(created, functionref={"name": "second", "alias": "prod"})
    api.label(pod(home, "a"), app="db")
    assert triggers.calls("second:prod", 1) == [("DELETED", "a")]

    api.delete(created)
    controller.wait_for_stderr("the trigger has been deleted")
    api.create_pod(home, "after", labels={"app": "web"})
    wait_for(lambda: ("ADDED", "after") in triggers.calls("witness"))
    assert controller.stop() == 0
    assert (len(triggers.calls("first")), len(triggers.calls("second:prod"))) == (2, 1)


def test_each_rejected_trigger_says_why_calls_nothing_and_can_be_mended(triggers, api, receiver):
    home, other = triggers.namespace, api.create_namespace()
    api.create_pod(other, "foreign")
    api.create_pod(home, "own")
    cases = {
        "spec.namespace must be empty or": {"namespace": other},
        'functionref.type must be "name"': {"functionref": {"type": "function-weights", "name": "f"}},
        "selector": {"labelselector": {"not a key": "x"}},
        "',', '=' or '!'": {"labelselector": {"a": "b,c=d"}},
    }
    # Fission's schema refuses these itself.
    schemas = {
        "spec.type 'Secret' is not allowed": {"type": "Secret"},
        "functionref.name must be a DNS": {"functionref": {"type": "name", "name": "../other/f"}},
        "functionref.alias must be a DNS": {"functionref": {"type": "name", "name": "f", "alias": "a/b"}},
        "functionref.version must be a DNS": {"functionref": {"type": "name", "name": "f", "version": "?"}},
    }
    if "additionalPrinterColumns" in triggers.definition["spec"]["versions"][0]:
        cases |= schemas
    rejected = {why: triggers.create(f"bad-{n}", **spec) for n, (why, spec) in enumerate(cases.items())}
    triggers.serve()
    for why, created in rejected.items():
        for type in ("Subscribed", "Ready"):
            condition = triggers.condition(created, type, "False")
            assert condition["reason"] == "WatchStartFailed"
            assert why in condition["message"]

    first, _, third, *_ = rejected.values()
    triggers.edit(first, namespace=home)
    triggers.edit(third, labelselector=None)
    assert triggers.calls("bad-0", 1) == triggers.calls("bad-2", 1) == [("ADDED", "own")]
    assert len(receiver.requests) == 2
