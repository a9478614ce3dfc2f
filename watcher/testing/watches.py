"""What the harness's stand-ins for watches show of each change: to the watcher, and to each of its caches."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from watcher.behaviour.spec import ChildSpec
from watcher.journal.records import Subject
from watcher.model.events import split_resource, with_resource
from watcher.model.observations import Listed, Observation, Resource, Watched
from watcher.model.resources import is_named
from watcher.model.settings import ALL_NAMESPACES, Settings
from watcher.reconciler.cache import RelatedCache, matcher, only_metadata
from watcher.reconciler.feeds import cache_settings
from watcher.reconciler.server import key_of, version_of
from watcher.testing.memory_kinds import Kinds
from watcher.testing.storage import Change, Object


def is_selected(obj: Object, labels: str, fields: str) -> bool:
    for path, sign, wanted in re.findall(r"\s*([^,=!]+?)\s*(!=|==?)([^,]*)", fields):
        value: Any = obj
        for name in path.split("."):
            value = (value or {}).get(name)
        text = str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
        if (text == wanted) == (sign == "!="):
            return False
    return matcher(labels)(obj["metadata"].get("labels") or {})


def _covers(settings: Settings, namespace: str) -> bool:
    if settings.namespace_filter:
        return settings.namespace_filter.allows_name(namespace)
    return bool({ALL_NAMESPACES, namespace} & set(settings.namespaces))


def _shown(change: Change, is_seen: Callable[[Object], bool]) -> Iterator[tuple[Object, bool]]:
    """Yield the object and whether it has gone. One that leaves a selector has, in its last state inside."""
    if is_seen(change.obj):
        yield change.obj, change.gone
    elif change.old and is_seen(change.old):
        metadata = {**change.old["metadata"], "resourceVersion": version_of(change.obj)}
        yield {**change.old, "metadata": metadata}, True


class OwnWatch:
    def __init__(self, settings: Settings, kinds: Kinds, applies_selectors: bool) -> None:
        self._settings = settings
        self._selectors = (settings.label_selector, settings.field_selector) if applies_selectors else None
        self.only = None if settings.kinds.several else kinds.named(settings.kind, settings.api_version)
        self.resources = {str(self.only): self.only} if self.only else {}
        scopes = (ALL_NAMESPACES,) if self.only and not self.only.namespaced else settings.namespaces
        self.home = scopes[0] or "default"
        """The namespace of an object that is given none."""
        terms = settings.namespace_filter.terms if settings.namespace_filter else scopes
        self.subject = Subject("", str(self.only or settings.kind), terms, "", "", False)

    def covers(self, namespace: str) -> bool:
        return _covers(self._settings, namespace)

    def first_lists(self, existing: Iterable[Change]) -> list[Listed]:
        pages: dict[str, list[Observation]] = {}
        for seen in self._observations(existing):
            pages.setdefault(with_resource(split_resource(seen.key)[0], ALL_NAMESPACES), []).append(seen)
        return [Listed(stream, page, True, "1") for stream, page in pages.items()]

    def watched(self, changes: Iterable[Change]) -> Watched | None:
        observations = list(self._observations(changes))
        return Watched(ALL_NAMESPACES, observations, "1") if observations else None

    def _observations(self, changes: Iterable[Change]) -> Iterator[Observation]:
        for change in changes:
            resource, namespace = change.resource, change.obj["metadata"].get("namespace")
            if not self._takes(resource) or (resource.namespaced and not self.covers(namespace or "")):
                continue
            for obj, gone in _shown(change, self._is_selected):
                key = with_resource(str(resource), key_of(obj))
                raw = msgspec.json.encode(only_metadata(obj) if self._settings.metadata_only else obj)
                yield Observation(key, obj["metadata"]["uid"], version_of(obj), raw, gone)

    def _is_selected(self, obj: Object) -> bool:
        return self._selectors is None or is_selected(obj, *self._selectors)

    def _takes(self, resource: Resource) -> bool:
        if self.only:
            return resource == self.only
        kinds = self._settings.kinds
        is_listed = any(is_named(resource, name) for name in kinds.names)
        is_excluded = any(is_named(resource, name) for name in kinds.exclusions)
        if is_listed or (not is_excluded and kinds.matches(resource, not self._settings.has_all_namespaces)):
            self.resources[str(resource)] = resource
        return str(resource) in self.resources


class CacheFeed:
    """See `Feed` in reconciler/cache.py."""

    def __init__(self, cache: RelatedCache, spec: ChildSpec) -> None:
        self._cache = cache
        self._settings = cache_settings(spec, cache.name, cache.declaration, cache.selector)

    def is_failing(self) -> bool:
        return False

    def is_filling(self, namespace: str) -> bool:
        return False

    def covers(self, namespace: str) -> bool:
        return _covers(self._settings, namespace)

    def show(self, changes: Iterable[Change]) -> None:
        cache = self._cache
        for change in changes:
            namespace = change.obj["metadata"].get("namespace")
            if change.resource == cache.resource and (not namespace or self.covers(namespace)):
                for obj, gone in _shown(change, lambda obj: is_selected(obj, cache.selector, "")):
                    cache.update(cache.as_watched(obj), gone)
