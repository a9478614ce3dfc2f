"""Finding the resource that a name such as `po` or `deployments.apps` stands for."""

import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from watcher.cluster.advice import unauthorized
from watcher.cluster.session import Session
from watcher.model.errors import ApiError, ConfigError, UnknownKind, Unreachable, Unreadable, suggestion
from watcher.model.observations import Resource

_TIMEOUT = 15.0
_VERSION = re.compile(r"v\d+((alpha|beta)\d+)?")


def resource_path(resource: Resource, namespace: str | None, *rest: str | None) -> str:
    parts = [resource.plural, *rest]
    if namespace and resource.namespaced:
        parts = ["namespaces", namespace, *parts]
    if any(part is not None and (part in ("", ".", "..") or "/" in part) for part in parts):
        raise ValueError(f"a name cannot be empty, '.' or '..', or hold a slash; got {parts!r}")
    return "/".join([_root(resource.api_version), *(quote(part, safe="") for part in parts if part)])


def discover(session: Session, kind: str, api_version: str | None) -> Resource:
    """Ask the server. Groups are tried in its order, and a full name beats a short one, as in kubectl."""
    try:
        return _search(session, kind, api_version)
    except ApiError as error:
        if error.status == 401:
            raise unauthorized(session.server) from None
        if error.status == 403:
            raise ConfigError(
                f"{session.server} refused to list its kinds: {error}.\n"
                "Check the credentials: any user who is logged in has the role system:discovery."
            ) from None
        if error.status < 500 and error.status not in (408, 429):
            raise ConfigError(
                f"{session.server} is not a Kubernetes API server: {error}. Check its URL."
            ) from None
        raise
    except (KeyError, TypeError, AttributeError):
        raise Unreadable(f"{session.server} does not answer discovery as an API server does") from None


def _search(session: Session, kind: str, api_version: str | None) -> Resource:
    name, _, qualifier = kind.lower().partition(".")
    by_short_name: Resource | None = None
    seen: set[str] = set()
    failed: dict[str, Exception] = {}
    for group_version in _group_versions(session, qualifier, api_version):
        began = time.monotonic()
        try:
            listed = session.json("GET", _root(group_version), timeout=_TIMEOUT)["resources"]
        except (ApiError, Unreachable, Unreadable) as error:
            if group_version == "v1" or not _group_is_down(error, time.monotonic() - began):
                raise
            failed[group_version] = error
            continue
        for entry in listed or ():
            if "/" in entry["name"]:
                continue
            names = {entry["name"], entry["kind"].lower(), entry.get("singularName")}
            if name in names:
                return _resource(group_version, entry)
            if by_short_name is None and name in (entry.get("shortNames") or ()):
                by_short_name = _resource(group_version, entry)
            seen |= {entry["name"], entry["kind"]}
        if by_short_name and group_version == "v1":
            return by_short_name
    if by_short_name:
        return by_short_name
    if failed and not seen:
        raise next(iter(failed.values()))
    where = f" in {api_version}" if api_version else ""
    cure = suggestion(kind.partition(".")[0], seen, 3) or " See kubectl api-resources."
    unasked = f"\nDiscovery failed for {', '.join(failed)}, which may have it." if failed else ""
    raise UnknownKind(f"the server has no kind {kind!r}{where}.{cure}{unasked}")


def _group_is_down(error: Exception, waited: float) -> bool:
    """Whether the fault can be one group's alone. An aggregated one can be down while the rest works."""
    if isinstance(error, Unreachable):
        return waited >= _TIMEOUT
    return not (isinstance(error, ApiError) and error.status in (401, 429))


def _group_versions(session: Session, qualifier: str, api_version: str | None) -> Iterator[str]:
    """Yield the group versions that the name allows, each group's preferred one first."""
    version, _, group = qualifier.partition(".")
    if not _VERSION.fullmatch(version):
        version, group = "", qualifier
    if not group and version in ("", "v1") and api_version in (None, "v1"):
        yield "v1"
    if api_version == "v1":
        return
    groups = session.json("GET", "/apis", timeout=_TIMEOUT)["groups"]
    if any(g["name"] == qualifier for g in groups):
        # A group's own name can begin like a version.
        version, group = "", qualifier
    # kubectl also takes the start of a group's name, as in storageclass.storage.
    groups = [g for g in groups if g["name"] == group] or [g for g in groups if g["name"].startswith(group)]
    preferred = [g["preferredVersion"] for g in groups if g.get("preferredVersion")]
    for served in preferred + [v for g in groups for v in g["versions"] if v not in preferred]:
        if version in ("", served["version"]) and api_version in (None, served["groupVersion"]):
            yield served["groupVersion"]


def _resource(group_version: str, entry: dict[str, Any]) -> Resource:
    group, _, version = group_version.rpartition("/")
    verbs = tuple(entry.get("verbs") or ())
    return Resource(group, version, entry["name"], entry["kind"], entry["namespaced"], verbs)


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
