"""A kind that is used the moment after its CRD was created, while the server's discovery still lags."""

import json

import pytest

from tests.support.gateway import Canned, gateway_to, refusal
from tests.support.objects import custom
from tests.support.recorder import Record, Recorder
from tests.support.streams import watching
from watcher import ConfigError
from watcher.cluster import info

ACCEPT = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"}
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.fixture
def gateway(cluster):
    with gateway_to(cluster) as started:
        yield started


def lag(gateway, api, answers=3, may_read_crds=True):
    """Have discovery give the kinds of this moment some more times."""
    stale = [Canned(200, [api.http.get("/apis", headers=ACCEPT).content])] * answers

    def intercept(asked):
        if asked.path.startswith(DEFINITIONS) and not may_read_crds:
            return refusal(403)
        return stale.pop() if stale and asked.path == "/apis" else None

    gateway.intercept = intercept


def discoveries(gateway):
    return [asked.path for asked in gateway.asked].count("/apis")


@pytest.mark.parametrize("may_read_crds", [True, False], ids=["reads CRDs", "may not"])
@pytest.mark.parametrize("name", ["Fresh", "freshs.v1.{group}"])
def test_watcher_starts_though_discovery_lags(gateway, api, namespace, monkeypatch, name, may_read_crds):
    monkeypatch.setattr(info, "BLIND_WAIT", info.CRD_WAIT)
    lag(gateway, api, may_read_crds=may_read_crds)
    definition = api.create_crd("Fresh")
    with watching(gateway.cluster, kind=name.format(**definition["spec"]), namespace=namespace) as watch:
        api.create(custom(definition, namespace, "a"))
        watch.expect("created a")


def test_call_finds_a_version_that_was_just_added(gateway, api, namespace):
    definition = api.create_crd("Grower")
    lag(gateway, api)
    (first,) = definition["spec"]["versions"]
    api.patch(definition, {"spec": {"versions": [first, first | {"name": "v2", "storage": False}]}})
    assert gateway.cluster.list("Grower", namespace, api_version=f"{definition['spec']['group']}/v2") == []


def test_watcher_starts_though_another_server_does_not_serve_the_kind_yet(gateway, api, namespace):
    kind = api.create_crd()["metadata"]["name"]
    gateway.answer("list", Canned(404, [b"404 page not found"]))
    Recorder.start_link(Record(), cluster=gateway.cluster, kind=kind, namespace=namespace).stop()


def test_misspelt_kind_is_refused_with_no_wait_even_while_another_is_coming(gateway, api):
    lag(gateway, api, answers=100)
    api.create_crd("Fresh")
    with pytest.raises(ConfigError, match="has no kind 'Frehs'"):
        Recorder.start_link(Record(), cluster=gateway.cluster, kind="Frehs")
    assert discoveries(gateway) == 1


def test_kind_whose_crd_serves_nothing_is_refused_with_no_wait(gateway, api):
    definition = api.create_crd("Dormant")
    (first,) = definition["spec"]["versions"]
    api.patch(definition, {"spec": {"versions": [first | {"served": False}]}})
    without = json.dumps({"kind": "APIGroupDiscoveryList", "items": []}).encode()
    gateway.intercept = lambda asked: Canned(200, [without]) if asked.path == "/apis" else None
    with pytest.raises(ConfigError, match="has no kind 'Dormant'"):
        gateway.cluster.list("Dormant")
    assert discoveries(gateway) == 1


def test_whoever_may_not_read_crds_waits_for_a_missing_kind_only_once(gateway, api, monkeypatch):
    monkeypatch.setattr(info, "BLIND_WAIT", 0.2)
    lag(gateway, api, answers=0, may_read_crds=False)
    with pytest.raises(ConfigError, match="has no kind"):
        gateway.cluster.list("Nothing")
    before = discoveries(gateway)
    with pytest.raises(ConfigError, match="has no kind"):
        gateway.cluster.list("Nothing")
    assert discoveries(gateway) == before + 1
