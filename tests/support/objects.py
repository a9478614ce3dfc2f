"""Manifests, as plain values."""

from collections.abc import Mapping, Sequence
from typing import Any

Object = dict[str, Any]


def manifest(
    api_version: str,
    kind: str,
    namespace: str | None,
    name: str,
    *,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    **fields: Any,
) -> Object:
    """Any object. With no fields, it is enough to name one to `Api.get`, `patch` or `delete`."""
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    given = {key: value for key, value in metadata.items() if value}
    return {"apiVersion": api_version, "kind": kind, "metadata": given, **fields}


def pod(namespace: str, name: str, **fields: Any) -> Object:
    fields.setdefault("spec", {"containers": [{"name": "main", "image": "example"}]})
    return manifest("v1", "Pod", namespace, name, **fields)


def configmap(namespace: str, name: str, data: Mapping[str, str] | None = None, **fields: Any) -> Object:
    return manifest("v1", "ConfigMap", namespace, name, data=dict(data or {}), **fields)


def crd(group: str, kind: str, *, namespaced: bool = True, short_names: Sequence[str] = ()) -> Object:
    """A definition with one version, `v1`, that accepts any fields and has a status subresource."""
    plural = f"{kind.lower()}s"
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
    }
    spec = {
        "group": group,
        "scope": "Namespaced" if namespaced else "Cluster",
        "names": {"kind": kind, "plural": plural, "shortNames": list(short_names)},
        "versions": [version],
    }
    return manifest(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", None, f"{plural}.{group}", spec=spec
    )


def custom(definition: Object, namespace: str | None, name: str, **fields: Any) -> Object:
    """An object of the kind that a CRD defines."""
    spec = definition["spec"]
    api_version = f"{spec['group']}/{spec['versions'][0]['name']}"
    return manifest(api_version, spec["names"]["kind"], namespace, name, **fields)


def rule(resource: str, verbs: Sequence[str] = ("list", "watch"), group: str = "") -> Object:
    """One rule of a Role."""
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
