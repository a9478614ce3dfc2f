"""The harness's stand-in for the server: it fills in metadata, and says what a watch would show."""

import itertools
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from watcher.journal.records import Subject
from watcher.model.errors import WatcherError
from watcher.model.events import decode, object_key, split_key, split_resource, with_resource
from watcher.model.kinds import built_in, is_named
from watcher.model.observations import Listed, Observation, Resource
from watcher.model.settings import ALL_NAMESPACES, Settings

Object = dict[str, Any]
Written = tuple[Object, list[Observation]]


class Objects:
    """Among several kinds, an object says which it is of, and a name alone will do while only one has it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stored: dict[str, Object] = {}
        self._versions = itertools.count(1)
        self._only: Resource | None = None
        self.resources: dict[str, Resource] = {}
        self.kind, kinds, self.scopes = "", settings.kind, settings.namespaces
        if not settings.kinds.several:
            self._only = only = _resource(settings.kind, settings.api_version)
            self.resources[str(only)] = only
            self.kind, kinds = only.kind, str(only)
            self.scopes = settings.namespaces if only.namespaced else (ALL_NAMESPACES,)
        scope = settings.namespace_filter
        self.subject = Subject("", kinds, scope.terms if scope else self.scopes, "", "", False)

    def first_lists(self, given: Iterable[Mapping[str, Any] | str]) -> list[Listed]:
        pages: dict[str, list[Observation]] = {}
        for seen in (seen for obj in given for seen in self.create(obj)[1]):
            pages.setdefault(with_resource(split_resource(seen.key)[0], ALL_NAMESPACES), []).append(seen)
        return [Listed(stream, page, True, "1") for stream, page in pages.items()]

    def create(self, given: Mapping[str, Any] | str, patch: Mapping[str, Any] | None = None) -> Written:
        obj = _merged(self._filled(given, patch or {}), patch or {})
        if self._key(obj) in self._stored:
            raise WatcherError(f"{self._key(obj)} exists already. Modify it, or delete it first.")
        obj["metadata"]["uid"] = str(uuid.UUID(int=next(self._versions)))
        return self._write(obj, gone=False)

    def modify(self, given: Mapping[str, Any] | str, patch: Mapping[str, Any]) -> Written:
        before = self._existing(given, patch)
        obj = _merged(before if isinstance(given, str) else self._filled(given, before), patch)
        identity = {field: before["metadata"][field] for field in ("uid", "resourceVersion")}
        obj = decode(msgspec.json.encode(_merged(obj, {"metadata": identity})))
        if self._key(obj) != self._key(before):
            raise WatcherError(f"{self._key(before)} cannot be renamed. Delete it, and create another.")
        # The server, too, reports nothing for a write that changes nothing.
        return (obj, []) if obj == before else self._write(obj, gone=False)

    def delete(self, given: Mapping[str, Any] | str) -> Written:
        return self._write(self._existing(given, {}), gone=True)

    def _filled(self, given: Mapping[str, Any] | str, hint: Mapping[str, Any]) -> Object:
        if isinstance(given, str):
            namespace, name = split_key(given)
            given = {"metadata": {"name": name, **({"namespace": namespace} if namespace else {})}}
        if not given.get("metadata", {}).get("name"):
            raise WatcherError('an object needs a name, as in {"metadata": {"name": "web"}}')
        resource = self._resource_of({**hint, **given})
        home = {"namespace": self.scopes[0] or "default"} if resource.namespaced else {}
        defaults = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": home}
        return _merged(defaults, decode(msgspec.json.encode(given)))

    def _resource_of(self, obj: Mapping[str, Any]) -> Resource:
        if self._only:
            return self._only
        if not obj.get("kind"):
            raise WatcherError('the watcher has several kinds. Say which, as in create("web", kind="Pod").')
        same = (r for r in self.resources.values() if r.kind == obj["kind"] and "apiVersion" not in obj)
        return next(same, None) or _resource(obj["kind"], obj.get("apiVersion"))

    def _key(self, obj: Object) -> str:
        key = object_key(obj["metadata"]["name"], obj["metadata"].get("namespace"))
        return key if self._only else with_resource(str(self._resource_of(obj)), key)

    def _is_watched(self, obj: Object) -> bool:
        settings, resource, namespace = (
            self._settings,
            self._resource_of(obj),
            obj["metadata"].get("namespace"),
        )
        if not self._only:
            is_listed = any(is_named(resource, name) for name in settings.kinds.names)
            is_excluded = any(is_named(resource, name) for name in settings.kinds.exclusions)
            is_matched = not is_excluded and settings.kinds.matches(resource, not settings.has_all_namespaces)
            if not (is_listed or is_matched):
                return False
            self.resources[str(resource)] = resource
        if not resource.namespaced:
            return True
        if settings.namespace_filter:
            return settings.namespace_filter.allows_name(namespace or "")
        return bool({ALL_NAMESPACES, namespace} & set(self.scopes))

    def _existing(self, given: Mapping[str, Any] | str, hint: Mapping[str, Any]) -> Object:
        if isinstance(given, str) and not self._only and "kind" not in hint:
            named = [obj for key, obj in self._stored.items() if self._key(self._filled(given, obj)) == key]
            if len(named) != 1:
                raise WatcherError(f"{len(named)} objects are named {given}. Give the object, with its kind.")
            return named[0]
        key = self._key(self._filled(given, hint))
        if key not in self._stored:
            raise WatcherError(f"there is no object {key}. Create it first.")
        return self._stored[key]

    def _write(self, obj: Object, gone: bool) -> Written:
        obj = _merged(obj, {"metadata": {"resourceVersion": str(next(self._versions))}})
        key, metadata, settings = self._key(obj), obj["metadata"], self._settings
        shown = (
            {field: obj[field] for field in ("apiVersion", "kind", "metadata")}
            if settings.metadata_only
            else obj
        )
        raw = msgspec.json.encode(shown)
        if gone:
            del self._stored[key]
        else:
            self._stored[key] = decode(msgspec.json.encode(obj))
        watched = self._is_watched(obj)
        return obj, [
            Observation(key, metadata["uid"], metadata["resourceVersion"], raw, gone)
        ] if watched else []


def _resource(kind: str, api_version: str | None) -> Resource:
    """With no server to ask, a kind that is not built in is namespaced and has the usual plural."""
    group, _, version = (api_version or "v1").rpartition("/")
    plural = re.sub(r"(?<![aeiou])y$", "ie", re.sub(r"(s|x|ch|sh)$", r"\1e", kind.lower())) + "s"
    return built_in(kind, api_version) or Resource(group, version, plural, kind, True)


def _merged(base: Any, patch: Mapping[str, Any]) -> Object:
    """A JSON merge patch: None removes a field."""
    merged = dict(base) if isinstance(base, Mapping) else {}
    for field, value in patch.items():
        if value is None:
            merged.pop(field, None)
        else:
            merged[field] = _merged(merged.get(field), value) if isinstance(value, Mapping) else value
    return merged
