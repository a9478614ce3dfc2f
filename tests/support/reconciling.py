"""What the reconciler's tests on a real server share."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.support.api import Api, unique
from tests.support.objects import Object, configmap, custom
from tests.support.proxy import ClusterProxy
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Owned, Reconciler, WatcherRef
from watcher.testing import LocalCluster


class Scripted(Reconciler):
    """Its argument is the `Sites`, whose `reconcile` and `finalize` are called with the instance."""

    maps = Owned("ConfigMap", prune=True, namespace=None)

    def init(self, sites):
        self.sites = sites

    def reconcile(self, site):
        self.sites.calls.append(f"reconcile {site['metadata']['name']}")
        return self.sites.reconcile(self, site)


class Finalizing(Scripted):
    def finalize(self, site):
        self.sites.calls.append(f"finalize {site['metadata']['name']}")
        return self.sites.finalize(self, site)


class Sites:
    """Websites in a namespace of their own, and reconcilers of them whose requests pass through `proxy`."""

    def __init__(self, api: Api, definition: Object, proxy: ClusterProxy, stack: ExitStack) -> None:
        self.namespace = api.create_namespace()
        self.name = unique("sites")
        self.kind = definition["metadata"]["name"]
        self.calls: list[str] = []
        self.reconcile: Any = lambda self, site: None
        self.finalize: Any = lambda self, site: None
        self.api, self.definition, self.proxy, self._stack = api, definition, proxy, stack

    def start(self, cls: Any = Scripted, timeout: float = TIMEOUT, **options: Any) -> WatcherRef:
        """Return once each object that exists has had a pass."""
        given = {"kind": self.kind, "namespace": self.namespace, "name": self.name, **options}
        self.ref: WatcherRef = cls.start_link(self, **{"cluster": self.proxy.cluster, **given})
        self._stack.callback(self.ref.stop)
        wait_for(lambda: self.ref.status.synced, timeout=timeout)
        return self.ref

    def create(self, name: str = "a", labels: Any = None, **spec: Any) -> Object:
        return self.api.create(custom(self.definition, self.namespace, name, labels=labels, spec=spec))

    def map(self, name: str, namespace: str | None = None) -> Object:
        return configmap(namespace or self.namespace, name)

    def rest(self) -> None:
        wait_for(lambda: self.ref.status.pending == 0, lambda: self.ref.status)

    def barrier(self) -> None:
        """Return once the streams of Websites and of children have passed all that happened so far."""
        script, name = self.reconcile, unique("barrier")
        self.reconcile = lambda watcher, site: (
            watcher.maps.get(name) if site["metadata"]["name"] == name else script(watcher, site)
        )
        self.create(name)
        wait_for(lambda: f"reconcile {name}" in self.calls)
        passes = self.calls.count(f"reconcile {name}")
        self.create_marked(name, name)
        wait_for(lambda: self.calls.count(f"reconcile {name}") > passes)
        self.calls[:] = [call for call in self.calls if name not in call]

    def create_marked(self, name: str, owner: str, namespace: str | None = None) -> Object:
        """Make a ConfigMap with a copy of our label and annotation, and so without our field manager."""
        labels = {"k8s-watcher/managed-by": self.name}
        annotations = {"k8s-watcher/owner": f"{self.kind}/{self.namespace}/{owner}"}
        return self.api.create_configmap(
            namespace or self.namespace, name, labels=labels, annotations=annotations
        )

    def requests(self, since: int = 0) -> list[str]:
        """Each write and each lookup by name, as "PATCH websites/a/status" or "GET configmaps"."""
        lines = [line for line in self.proxy.requests[since:] if line[0] != "G" or "metadata.name" in line]
        return [re.sub(r" \S*?/v1/(namespaces/[^/]+/)?", " ", line.partition("?")[0]) for line in lines]

    def writes(self, since: int = 0) -> list[str]:
        return [line for line in self.requests(since) if not line.startswith("GET")]


def named(name: str, namespace: str | None = None, **data: str) -> Object:
    return {"metadata": {"name": name, "namespace": namespace}, "data": data}


@pytest.fixture(scope="module")
def definition(cluster: LocalCluster) -> Iterator[Object]:
    cluster.start_server()
    with closing(Api(cluster)) as api:
        yield api.create_crd("Website")
        api.clean_up()


@pytest.fixture
def sites(api: Api, definition: Object, proxy: ClusterProxy) -> Iterator[Sites]:
    with ExitStack() as stack:
        yield (made := Sites(api, definition, proxy, stack))
    for site in api.items(f"{definition['spec']['group']}/v1", "Website", made.namespace):
        if site["metadata"].get("finalizers"):
            api.patch(site, {"metadata": {"finalizers": None}})


def conditions(api: Api, obj: Object) -> dict[str, Object]:
    return {it["type"]: it for it in api.get(obj).get("status", {}).get("conditions", ())}


def least_rights(python: Any, api: Api, cluster: LocalCluster, *arguments: object, **options: Any) -> Path:
    """Create the RBAC that `watcher manifests` prints, and return a kubeconfig of its ServiceAccount."""
    flags = ["--image=example", f"--name={unique('operator')}", f"--kubeconfig={cluster.kubeconfig}"]
    printing = python("-m", "watcher", "manifests", *arguments, *flags, **options)
    assert printing.wait() == 0
    return grant(api, list(yaml.safe_load_all("\n".join(printing.stdout))))


def grant(api: Api, printed: list[Object]) -> Path:
    account, *rbac = (obj for obj in printed if re.search("Account|Role", obj["kind"]))
    for obj in (account, *rbac):
        api.create(obj)
    user = "system:serviceaccount:{namespace}:{name}".format(**account["metadata"])
    for role in (obj for obj in rbac if "rules" in obj):
        wait_for(partial(api.allows, user, role["metadata"].get("namespace"), role["rules"][-1]))
    return api.kubeconfig({"token": api.create_token(account)})
