"""What discovery says about a watcher's kinds: which to watch, and which are gone."""

import contextlib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from watcher.cluster.catalog import Catalog
from watcher.cluster.http.session import Session
from watcher.journal.records import Subject
from watcher.model.errors import ApiError, ConfigError, WatcherError
from watcher.model.observations import Resource
from watcher.model.scope import KindScope, is_called
from watcher.model.settings import ALL_NAMESPACES, Settings

_TIMEOUT = 15.0
_WATCHABLE = {"list", "watch"}
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def has_namespaces(settings: Settings, named: Iterable[Resource]) -> bool:
    return bool(settings.kinds.patterns) or any(resource.namespaced for resource in named)


def subject_of(settings: Settings, server: str, named: Collection[Resource]) -> Subject:
    scopes = settings.namespace_filter.terms if settings.namespace_filter else settings.namespaces
    return Subject(
        server,
        canonical(settings.kinds, named),
        scopes if has_namespaces(settings, named) else (ALL_NAMESPACES,),
        settings.label_selector,
        settings.field_selector,
        settings.metadata_only,
    )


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


def failed_groups(scope: KindScope, catalog: Catalog) -> set[str]:
    """Return the groups whose discovery has failed, and of which a pattern may match a kind."""
    # A pattern's first part matches itself, so it stands in for the kinds that are not known.
    words = {pattern.partition(".")[0] for pattern in scope.patterns}
    return {
        g for g in catalog.failed if any(scope.matches(Resource(g, "", w, w, True), False) for w in words)
    }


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


def is_defined(session: Session, resource: str) -> bool:
    """Whether a CRD shows that a kind still has its objects, although no version of it is served."""
    try:
        session.read("GET", f"{_DEFINITIONS}/{resource}", timeout=_TIMEOUT)
    except ApiError as error:
        if error.status in (403, 404):
            return False
        raise
    return True
