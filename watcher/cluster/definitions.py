"""Asking the CRDs themselves about a kind. Discovery shows a new one late: by seconds, on a busy cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any

from watcher.cluster.catalog import Catalog, GroupVersion, Named
from watcher.cluster.discovery import resource_path
from watcher.cluster.http.paging import each_object
from watcher.cluster.http.session import Session
from watcher.model.errors import ApiError, UnknownKind, Unreadable
from watcher.model.observations import Resource

_DEFINITIONS = Resource(
    "apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition", False
)
# The schemas of all CRDs can take a hundred megabytes.
_ONLY_NAMES = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"}


def is_coming(session: Session, catalog: Catalog, kind: str, api_version: str | None) -> bool | None:
    """Whether a CRD will serve a kind that the catalog lacks. None if the CRDs cannot be read."""
    settled = set(map(str, catalog.resources))
    with contextlib.suppress(UnknownKind, ApiError):
        # Their CRDs may just have gained the version.
        settled -= set(map(str, catalog.find(kind.partition(".")[0], None)))
    try:
        listed = each_object(session, _DEFINITIONS, None, {"limit": 500}, _ONLY_NAMES)
        names = [name for each in listed if (name := each["metadata"]["name"]) not in settled]
        definitions = (session.json("GET", resource_path(_DEFINITIONS, None, name)) for name in names)
        Catalog(version for each in definitions for version in _versions(each)).find(kind, api_version)
    except UnknownKind:
        return False
    except (ApiError, Unreadable):
        return None
    return True


def _versions(definition: dict[str, Any]) -> Iterator[GroupVersion]:
    conditions = {each["type"]: each["status"] for each in definition["status"].get("conditions") or ()}
    if conditions.get("NamesAccepted") == "False" or "deletionTimestamp" in definition["metadata"]:
        return
    spec, names = definition["spec"], definition["spec"]["names"]
    for version in (each["name"] for each in spec["versions"] if each["served"]):
        resource = Resource(
            spec["group"], version, names["plural"], names["kind"], spec["scope"] != "Cluster"
        )
        named = Named(resource, names["singular"], tuple(names.get("shortNames") or ()))
        yield GroupVersion(spec["group"], version, (named,))
