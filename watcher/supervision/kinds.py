"""What discovery says about a watcher's kinds: which to watch, and which are gone."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from watcher.cluster.catalog import Catalog
from watcher.cluster.session import Session
from watcher.model.errors import ApiError, ConfigError, WatcherError
from watcher.model.observations import Resource
from watcher.model.scope import KindScope, is_called
from watcher.model.settings import Settings

_TIMEOUT = 15.0
_WATCHABLE = {"list", "watch"}
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def check_watchable(resource: Resource) -> None:
    if not set(resource.verbs) >= _WATCHABLE:
        raise ConfigError(
            f"{resource} cannot be watched: the server offers only {', '.join(resource.verbs)}.\n"
            "See kubectl api-resources --verbs=list,watch."
        )


def matched_kinds(settings: Settings, catalog: Catalog) -> list[Resource]:
    """Return the kinds that the patterns take."""
    scope, excluded = settings.kinds, set()
    for term in scope.exclusions:
        # Only the server knows a short name.
        with contextlib.suppress(WatcherError):
            excluded |= set(map(str, catalog.find(term, None)))
    namespaced_only = not settings.has_all_namespaces
    return [
        resource
        for resource in catalog.resources
        if set(resource.verbs) >= _WATCHABLE and str(resource) not in excluded
        if scope.matches(resource, namespaced_only)
    ]


def idle_patterns(scope: KindScope, matched: Iterable[Resource]) -> list[str]:
    resources = list(matched)
    return [p for p in scope.patterns if not any(is_called(resource, p) for resource in resources)]


def idle_exclusions(scope: KindScope, catalog: Catalog) -> list[str]:
    """Return those that leave nothing out, and so may be misspelt."""
    idle = []
    for term in scope.exclusions:
        if not any(is_called(resource, term) for resource in catalog.resources):
            try:
                catalog.find(term, None)
            except WatcherError:
                idle.append(f"!{term}")
    return idle


def canonical(scope: KindScope, named: Iterable[Resource]) -> str:
    """Return text that is the same however the kinds are spelt or ordered."""
    return ",".join(replace(scope, names=tuple(sorted(set(map(str, named))))).terms)


def is_gone(session: Session, catalog: Catalog, resource: str) -> bool:
    """Whether a kind that the catalog lacks is gone for sure. Raise if the server cannot tell now.

    A server that has just started may leave groups out of its catalog, but does not answer 404 for them.
    """
    plural, _, group = resource.partition(".")
    if not group or group in catalog.failed:
        return not group
    for served in (_find(session, f"/apis/{group}") or {}).get("versions") or ():
        listed = _find(session, f"/apis/{served['groupVersion']}") or {}
        if any(entry["name"] == plural for entry in listed.get("resources") or ()):
            return False
    try:
        # A definition that serves no version still has its objects.
        return _find(session, f"{_DEFINITIONS}/{resource}") is None
    except ApiError as error:
        if error.status == 403:
            return True
        raise


def _find(session: Session, path: str) -> dict[str, Any] | None:
    try:
        return session.json("GET", path, timeout=_TIMEOUT)
    except ApiError as error:
        if error.status == 404:
            return None
        raise
