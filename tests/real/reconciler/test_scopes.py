"""Reconcilers of several kinds, and of namespaces that come and go."""

import pytest

from tests.support.objects import custom, manifest
from tests.support.reconciling import Finalizing, Scripted, named
from tests.support.waiting import wait_for
from watcher import Namespaces, Related


def test_owners_of_two_kinds_with_one_name_have_their_own_children(sites, api):
    far = api.create_namespace()
    sites.reconcile = lambda self, owner: self.maps.apply(named(owner["kind"].lower(), far))
    site, account = sites.create(), api.create(manifest("v1", "ServiceAccount", sites.namespace, "a"))
    sites.start(kind=[sites.kind, "ServiceAccount"])
    api.delete(account)
    wait_for(lambda: not api.exists(sites.map("serviceaccount", far)))
    assert api.exists(sites.map("website", far))
    api.delete(sites.map("website", far))
    wait_for(lambda: api.exists(sites.map("website", far)))
    api.delete(site)
    wait_for(lambda: not api.exists(sites.map("website", far)))


@pytest.mark.parametrize("while_down", [False, True])
def test_a_namespace_that_enters_is_read_whole_and_one_that_leaves_is_released(sites, api, while_down):
    class Reading(Finalizing):
        others = Related("ConfigMap")

    def reconcile(self, site):
        seen.append(self.others.get("settings") is not None)
        self.maps.apply(named("c", far))

    seen, far, namespace = [], api.create_namespace(), manifest("v1", "Namespace", None, sites.namespace)
    sites.reconcile, site = reconcile, sites.create()
    api.create(sites.map("settings"))
    options = {"namespace": Namespaces(selector={sites.name: "on"}), "finalizer": "example.com/x"}
    ref = sites.start(Reading, **options)
    api.label(namespace, **{sites.name: "on"})
    wait_for(lambda: api.exists(sites.map("c", far)))
    if while_down:
        ref.stop()
    api.label(namespace, **{sites.name: None})
    if while_down:
        sites.start(Reading, **options)
    wait_for(lambda: not api.get(site)["metadata"].get("finalizers"))
    sites.rest()
    assert all(seen)
    assert "finalize a" not in sites.calls
    assert api.exists(sites.map("c", far))


def test_a_pass_that_finds_its_namespace_gone_from_a_cache_prunes_nothing(sites, api):
    class Reading(Scripted):
        accounts = Related("ServiceAccount")

    def reconcile(self, site):
        if site["spec"].get("leave"):
            api.label(namespace, **{sites.name: None})
            wait_for(lambda: not self.accounts.list())
        for account in self.accounts.list():
            self.maps.apply(named(account["metadata"]["name"]))

    namespace = manifest("v1", "Namespace", None, sites.namespace)
    api.label(namespace, **{sites.name: "on"})
    api.create(manifest("v1", "ServiceAccount", sites.namespace, "c"))
    sites.reconcile, site = reconcile, sites.create()
    ref = sites.start(Reading, namespace=Namespaces(selector={sites.name: "on"}))
    api.patch(site, {"spec": {"leave": True}})
    wait_for(lambda: ref.status.objects == 0)
    sites.rest()
    assert api.exists(sites.map("c"))


def test_the_children_of_a_deleted_crds_objects_go_too(sites, api):
    definition, far = api.create_crd(), api.create_namespace()
    api.create(custom(definition, sites.namespace, "a"))
    sites.reconcile = lambda self, owner: self.maps.apply(named("c", far))
    sites.start(Scripted, kind=definition["metadata"]["name"], namespace=sites.namespace[:-1] + "*")
    assert api.exists(sites.map("c", far))
    api.delete(definition)
    wait_for(lambda: not api.exists(sites.map("c", far)))
