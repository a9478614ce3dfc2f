"""Applying and pruning, against the server's own defaults, rewriting and field managers."""

import copy

import pytest
from kubernetes.client import V1ConfigMap, V1ObjectMeta

from tests.support.objects import manifest
from tests.support.reconciling import Scripted, named
from tests.support.waiting import wait_for
from watcher import Owned, WatcherError
from watcher.reconciler import janitor
from watcher.reconciler.drift import is_intact

CONTAINER = {
    "name": "web",
    "image": "nginx",
    "args": ["a"],
    "env": [{"name": "A", "value": ""}],
    "volumeMounts": [],
    "ports": [{"containerPort": 80}],
    "resources": {"requests": {"cpu": 0.5}, "limits": {}},
}
TEMPLATE = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [CONTAINER], "hostNetwork": False}}
SPECS = {
    "Deployment": ("apps/v1", {"replicas": 2, "selector": {"matchLabels": {"a": "b"}}, "template": TEMPLATE}),
    "Service": ("v1", {"clusterIP": "None", "selector": {"a": "b"}, "ports": [{"port": 80}]}),
    "NetworkPolicy": ("networking.k8s.io/v1", {"podSelector": {}, "ingress": [{"ports": [{"port": 80}]}]}),
    "Website": (None, {"map": {"a": 1}, "list": [1], "other": 1}),
}
FIRST = "/spec/template/spec/containers/0"


@pytest.mark.parametrize(
    ("kind", "operation", "path", "value", "is_drift"),
    [
        ("Deployment", "replace", "/spec/replicas", 3, True),
        ("Deployment", "replace", f"{FIRST}/resources/requests/cpu", "1", True),
        ("Deployment", "remove", f"{FIRST}/resources/requests", None, True),
        ("Deployment", "add", f"{FIRST}/args/-", "b", True),
        ("Deployment", "add", f"{FIRST}/env/0/value", "set", True),
        ("Deployment", "remove", f"{FIRST}/ports/0", None, True),
        ("Deployment", "add", "/spec/template/spec/hostNetwork", True, True),
        ("Deployment", "add", f"{FIRST}/env/-", {"name": "B", "value": "1"}, False),
        ("Deployment", "add", f"{FIRST}/resources/limits", {"cpu": "2"}, False),
        ("Deployment", "add", "/spec/template/spec/containers/0", {"name": "sidecar", "image": "x"}, False),
        ("Deployment", "add", "/metadata/labels/theirs", "1", False),
        ("Service", "add", "/spec/selector/c", "d", True),
        ("NetworkPolicy", "add", "/spec/podSelector/matchLabels", {"a": "b"}, True),
        ("NetworkPolicy", "replace", "/spec/ingress/0/ports/0/port", 81, True),
        ("Website", "replace", "/spec/map/a", 2, True),
        ("Website", "remove", "/spec/map/a", None, True),
        ("Website", "add", "/spec/map/b", 2, False),
    ],
)
def test_drift_is_a_change_to_what_was_applied_and_nothing_else(
    cluster, api, namespace, definition, kind, operation, path, value, is_drift
):
    api_version, spec = SPECS[kind]
    api_version = api_version or f"{definition['spec']['group']}/v1"
    wanted = manifest(api_version, kind, namespace, "a", labels={"ours": "1"}, spec=copy.deepcopy(spec))
    assert is_intact(wanted, cluster.apply(wanted, manager="us"), "us")
    patch = [{"op": operation, "path": path, "value": value}]
    changed = cluster.patch(kind, "a", patch, namespace, api_version=api_version)
    assert is_intact(wanted, changed, "us") != is_drift
    assert is_intact(wanted, cluster.apply(wanted, manager="us", force=True), "us")
    api.delete(wanted)


def test_prune_deletes_what_a_pass_that_returns_neither_applied_nor_kept(sites, api):
    def reconcile(self, site):
        for name in site["spec"]["apply"]:
            self.maps.apply(V1ConfigMap(metadata=V1ObjectMeta(name=name)))
        for name in site["spec"]["keep"]:
            self.maps.keep(name or None)
        self.set_status()
        if site["spec"].get("fail"):
            raise ValueError

    def children_after(**spec):
        generation = api.patch(site, {"spec": spec})["metadata"]["generation"]
        wait_for(lambda: api.get(site)["status"]["observedGeneration"] == generation)
        return "".join(obj["metadata"]["name"] for obj in api.items("v1", "ConfigMap", sites.namespace))

    sites.reconcile, site = reconcile, sites.create(apply=list("xyz"), keep=[])
    sites.create_marked("w", "a")
    sites.start()
    assert children_after(apply=[], fail=True) == "wxyz"
    assert children_after(keep=[""], fail=False) == "wxyz"
    assert children_after(apply=["x"], keep=["y"]) == "wxy"


def test_a_mark_that_is_taken_off_is_put_back(sites, api):
    sites.reconcile = lambda self, site: self.maps.apply(named("c"))
    sites.create()
    sites.start()
    before = api.get(sites.map("c"))["metadata"]
    for field in ("labels", "annotations", "ownerReferences"):
        api.patch(sites.map("c"), {"metadata": {field: None}})
        wait_for(lambda field=field: api.get(sites.map("c"))["metadata"].get(field) == before[field])


def test_a_secrets_digest_leaves_out_its_values_which_are_compared_directly(sites, api):
    class Secrets(Scripted):
        secrets = Owned("Secret")

    sites.reconcile = lambda self, site: self.secrets.apply(
        {"metadata": {"name": "s"}, "stringData": site["spec"]}
    )
    site, secret = sites.create(k="one"), manifest("v1", "Secret", sites.namespace, "s")
    sites.start(Secrets).stop()
    before = api.get(secret)
    sites.start(Secrets)
    assert sites.writes() == ["PATCH secrets/s"]
    api.patch(site, {"spec": {"k": "two"}})
    wait_for(lambda: api.get(secret)["data"] == {"k": "dHdv"})
    assert api.get(secret)["metadata"]["annotations"] == before["metadata"]["annotations"]


def test_later_reads_see_a_write_that_the_stream_has_not_shown_until_it_is_known_gone(
    sites, api, monkeypatch
):
    monkeypatch.setattr(janitor, "CONFIRM_AFTER", 0.1)
    seen = []

    def reconcile(self, site):
        if not seen:
            self.maps._cache().update = lambda *change: None
            self.maps.apply(named("c", v="1"))
        self.maps.keep()
        seen.append([child["data"] for child in self.maps.list()])

    sites.reconcile = reconcile
    sites.create()
    sites.start()
    api.delete(sites.map("c"))
    wait_for(lambda: seen == [[{"v": "1"}], []])


def test_a_wrong_child_or_a_thread_that_outlives_its_pass_raises(sites):
    kept, wrong = (
        [],
        {"needs metadata.name": {}, "whose kind is ConfigMap": {"kind": "Pod"}, "is a dict": "c"},
    )

    def reconcile(self, site):
        for message, child in wrong.items():
            with pytest.raises((ValueError, TypeError), match=message):
                self.maps.apply(child)
        kept.append(self.maps)

    sites.reconcile = reconcile
    sites.create()
    sites.start()
    with pytest.raises(WatcherError, match="the pass has ended"):
        kept[0].apply(named("c"))
