"""An administrator's client on plain httpx, so that no test checks the product against itself."""

import secrets
import ssl
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from tests.support import objects
from tests.support.kubeconfig import write_kubeconfig
from tests.support.objects import Object, manifest
from tests.support.waiting import TIMEOUT, wait_for
from watcher.testing import LocalCluster

_RBAC = "rbac.authorization.k8s.io"
_CRD = "CustomResourceDefinition"


def unique(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Account:
    """A ServiceAccount. `user` is the name that the server knows it by."""

    user: str
    token: str
    kubeconfig: Path
    service_account: Object
    role: Object
    binding: Object


class _PoolPerThread(httpx.BaseTransport):
    """httpcore's pool is not safe to share between threads.

    It finds a connection idle and then readable, and closes it as one that the server has left. Between
    the two checks another thread may have sent a request on it, and what is readable is the reply.
    """

    def __init__(self, trust: ssl.SSLContext) -> None:
        self._pools = defaultdict[int, httpx.HTTPTransport](lambda: httpx.HTTPTransport(verify=trust))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return self._pools[threading.get_ident()].handle_request(request)

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


class Api:
    """Methods take an object, or a manifest that names one, and return what the server answered.

    A refused request raises `AssertionError` with the server's message. `http` is the client itself.
    Threads may share it.
    """

    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster
        self.http = httpx.Client(
            base_url=cluster.url,
            headers={"Authorization": f"Bearer {cluster.token}"},
            transport=_PoolPerThread(ssl.create_default_context(cafile=cluster.ca_file)),
            trust_env=False,
            timeout=TIMEOUT,
        )
        self._resources: dict[tuple[str, str], str] = {}
        self._namespaces: list[str] = []
        self._collections: set[str] = set()
        self._others: dict[str, Object] = {}

    def request(self, method: str, path: str, **options: Any) -> Object:
        reply = self.http.request(method, path, **options)
        assert reply.is_success, f"{method} {path}: HTTP {reply.status_code}: {reply.text[:1000]}"
        answer: Object = reply.json()
        return answer

    def create(self, obj: Object) -> Object:
        """Create an object. For a CRD, wait until its kind is served and shows in discovery."""
        namespace = obj["metadata"].get("namespace")
        collection = self._collection(obj["apiVersion"], obj["kind"], namespace)
        created = self.request("POST", collection, json=obj)
        if obj["kind"] == "Namespace":
            self._namespaces.append(created["metadata"]["name"])
        elif namespace in self._namespaces:
            self._collections.add(collection)
        else:
            self._others[self.path(created)] = created
        if obj["kind"] == _CRD:
            wait_for(lambda: self._serves(created), "the CRD to be served")
        return created

    def adopt(self, *made: Object) -> None:
        """Have `clean_up` also remove objects that something else has created."""
        for obj in made:
            if obj["kind"] == "Namespace":
                self._namespaces.append(obj["metadata"]["name"])
            else:
                self._others[self.path(obj)] = obj

    def get(self, obj: Object) -> Object:
        return self.request("GET", self.path(obj))

    def exists(self, obj: Object) -> bool:
        return self.http.get(self.path(obj)).status_code != 404

    def items(self, api_version: str, kind: str, namespace: str | None = None) -> list[Object]:
        listed = self.request("GET", self._collection(api_version, kind, namespace))
        return [{"apiVersion": api_version, "kind": kind, **item} for item in listed["items"]]

    def patch(self, obj: Object, changes: Object, subresource: str = "") -> Object:
        """Apply a JSON merge patch, in which `None` removes a field."""
        path = f"{self.path(obj)}/{subresource}".rstrip("/")
        return self.request(
            "PATCH", path, json=changes, headers={"Content-Type": "application/merge-patch+json"}
        )

    def label(self, obj: Object, **labels: str | None) -> Object:
        return self.patch(obj, {"metadata": {"labels": labels}})

    def set_status(self, obj: Object, **status: Any) -> Object:
        return self.patch(obj, {"status": status}, "status")

    def delete(self, obj: Object) -> Object:
        """Delete an object. For a CRD, wait until it is gone.

        The server marks a Pod before it removes it, so a watch sees `MODIFIED` and then `DELETED`.
        """
        answer = self.request("DELETE", self.path(obj), params={"gracePeriodSeconds": 0})
        if obj["kind"] == _CRD:
            wait_for(lambda: not self.exists(obj), "the CRD to go")
        return answer

    def create_namespace(self, name: str | None = None) -> str:
        name = name or unique("test")
        self.create(manifest("v1", "Namespace", None, name))
        return name

    def create_pod(self, namespace: str, name: str, **fields: Any) -> Object:
        return self.create(objects.pod(namespace, name, **fields))

    def create_configmap(
        self, namespace: str, name: str, data: Mapping[str, str] | None = None, **fields: Any
    ) -> Object:
        return self.create(objects.configmap(namespace, name, data, **fields))

    def create_crd(self, kind: str = "Widget", group: str | None = None, **options: Any) -> Object:
        """Define a kind, by default in a group of its own. `objects.custom` makes objects of it."""
        return self.create(objects.crd(group or f"{unique('g')}.example.com", kind, **options))

    def create_account(
        self, namespace: str, rules: Sequence[Object], *, cluster_wide: bool = False
    ) -> Account:
        """Make a ServiceAccount with a Role or a ClusterRole, and wait until the rules are in force."""
        name = unique("account")
        user = f"system:serviceaccount:{namespace}:{name}"
        scope, kind = (None, "ClusterRole") if cluster_wide else (namespace, "Role")
        service_account = self.create(manifest("v1", "ServiceAccount", namespace, name))
        role = self.create(manifest(f"{_RBAC}/v1", kind, scope, name, rules=list(rules)))
        grant: Object = {
            "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
        }
        binding = self.create(manifest(f"{_RBAC}/v1", f"{kind}Binding", scope, name, **grant))
        if rules:
            wait_for(lambda: self.allows(user, scope, rules[0]), "the rules to be in force")
        token = self.create_token(service_account)
        return Account(user, token, self.kubeconfig({"token": token}), service_account, role, binding)

    def create_token(self, service_account: Object) -> str:
        answer = self.request("POST", f"{self.path(service_account)}/token", json={"spec": {}})
        return str(answer["status"]["token"])

    def allows(self, user: str, namespace: str | None, rule: Object) -> bool:
        """Tell whether the user may use the rule's first verb on its first resource."""
        attributes = {
            "namespace": namespace,
            "group": rule["apiGroups"][0],
            "resource": rule["resources"][0],
            "verb": rule["verbs"][0],
            "name": rule.get("resourceNames", [""])[0],
        }
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        answer = self.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", json=review)
        return bool(answer["status"]["allowed"])

    def kubeconfig(self, user: Mapping[str, Any]) -> Path:
        """Write a kubeconfig for this cluster with other credentials."""
        path = self._cluster.kubeconfig.with_name(unique("kubeconfig"))
        return write_kubeconfig(path, self._cluster.url, self._cluster.ca_file, user)

    def resource_version(self) -> str:
        """Return the newest version in the whole store."""
        listed = self.request(
            "GET", "/api/v1/namespaces", params={"limit": 1, "fieldSelector": "metadata.name=-"}
        )
        return str(listed["metadata"]["resourceVersion"])

    def path(self, obj: Object) -> str:
        metadata = obj["metadata"]
        collection = self._collection(obj["apiVersion"], obj["kind"], metadata.get("namespace"))
        return f"{collection}/{metadata['name']}"

    def clean_up(self) -> None:
        """Remove what `create` made, and any other Pod or ConfigMap in the namespaces that it made.

        No controller runs that would empty a namespace, and a later test may watch all of them.
        """
        for name in self._namespaces:
            self._collections.update(self._collection("v1", kind, name) for kind in ("Pod", "ConfigMap"))
        for collection in self._collections:
            self.http.delete(collection, params={"gracePeriodSeconds": 0})
        for obj in reversed(self._others.values()):
            if self.exists(obj):
                self.delete(obj)
        for name in self._namespaces:
            namespace = manifest("v1", "Namespace", None, name, spec={"finalizers": []})
            self.http.delete(self.path(namespace))
            self.http.put(f"{self.path(namespace)}/finalize", json=namespace)

    def close(self) -> None:
        self.http.close()

    def _collection(self, api_version: str, kind: str, namespace: str | None) -> str:
        root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        if (api_version, kind) not in self._resources:
            for resource in self.request("GET", root)["resources"]:
                if "/" not in resource["name"]:
                    self._resources[api_version, resource["kind"]] = resource["name"]
        assert (api_version, kind) in self._resources, f"{api_version} has no {kind}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self._resources[api_version, kind]}"

    def _serves(self, definition: Object) -> bool:
        spec = definition["spec"]
        version = next(version["name"] for version in spec["versions"] if version["served"])
        plural = spec["names"]["plural"]
        accepted = "application/json;g=apidiscovery.k8s.io;v={};as=APIGroupDiscoveryList"
        aggregated = {"Accept": ",".join(map(accepted.format, ("v2", "v2beta1")))}
        root = f"/apis/{spec['group']}/{version}"
        return (
            self.http.get(f"{root}/{plural}").is_success
            and f'"{plural}"' in self.http.get(root).text
            and f'"{spec["group"]}"' in self.http.get("/apis").text
            and f'"{spec["group"]}"' in self.http.get("/apis", headers=aggregated).text
        )
