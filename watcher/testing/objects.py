"""The harness's stand-in for the server: it fills in metadata, and says what a watch would show."""

import itertools
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec

from watcher.model.errors import WatcherError
from watcher.model.events import decode, object_key, split_key
from watcher.model.kinds import built_in
from watcher.model.observations import Observation
from watcher.model.settings import ALL_NAMESPACES, Settings

Object = dict[str, Any]
Written = tuple[Object, list[Observation]]


class Objects:
    def __init__(self, settings: Settings) -> None:
        known = built_in(settings.kind, settings.api_version)
        self.kind = known.kind if known else settings.kind
        namespaced = known is None or known.namespaced
        self.scopes = settings.namespaces if namespaced else (ALL_NAMESPACES,)
        self._defaults = {
            "apiVersion": known.api_version if known else settings.api_version or "v1",
            "kind": self.kind,
            "metadata": {"namespace": self.scopes[0] or "default"} if namespaced else {},
        }
        self._settings = settings
        self._stored: dict[str, Object] = {}
        self._versions = itertools.count(1)

    def create(self, given: Mapping[str, Any] | str, patch: Mapping[str, Any] | None = None) -> Written:
        obj = _merged(self._filled(given), patch or {})
        if _key(obj) in self._stored:
            raise WatcherError(f"{_key(obj)} exists already. Modify it, or delete it first.")
        obj["metadata"]["uid"] = str(uuid.UUID(int=next(self._versions)))
        return self._write(obj, gone=False)

    def modify(self, given: Mapping[str, Any] | str, patch: Mapping[str, Any]) -> Written:
        before = self._existing(given)
        obj = _merged(before if isinstance(given, str) else self._filled(given), patch)
        identity = {field: before["metadata"][field] for field in ("uid", "resourceVersion")}
        obj = decode(msgspec.json.encode(_merged(obj, {"metadata": identity})))
        if _key(obj) != _key(before):
            raise WatcherError(f"{_key(before)} cannot be renamed. Delete it, and create another.")
        # The server, too, reports nothing for a write that changes nothing.
        return (obj, []) if obj == before else self._write(obj, gone=False)

    def delete(self, given: Mapping[str, Any] | str) -> Written:
        return self._write(self._existing(given), gone=True)

    def _filled(self, given: Mapping[str, Any] | str) -> Object:
        if isinstance(given, str):
            namespace, name = split_key(given)
            given = {"metadata": {"name": name, **({"namespace": namespace} if namespace else {})}}
        if not given.get("metadata", {}).get("name"):
            raise WatcherError('an object needs a name, as in {"metadata": {"name": "web"}}')
        return _merged(self._defaults, decode(msgspec.json.encode(given)))

    def _existing(self, given: Mapping[str, Any] | str) -> Object:
        key = _key(self._filled(given))
        if key not in self._stored:
            raise WatcherError(f"there is no object {key}. Create it first.")
        return self._stored[key]

    def _write(self, obj: Object, gone: bool) -> Written:
        obj = _merged(obj, {"metadata": {"resourceVersion": str(next(self._versions))}})
        key, metadata, settings = _key(obj), obj["metadata"], self._settings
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
        watched = {ALL_NAMESPACES, metadata.get("namespace")} & set(self.scopes)
        return obj, [
            Observation(key, metadata["uid"], metadata["resourceVersion"], raw, gone)
        ] if watched else []


def _key(obj: Object) -> str:
    return object_key(obj["metadata"]["name"], obj["metadata"].get("namespace"))


def _merged(base: Any, patch: Mapping[str, Any]) -> Object:
    """A JSON merge patch: None removes a field."""
    merged = dict(base) if isinstance(base, Mapping) else {}
    for field, value in patch.items():
        if value is None:
            merged.pop(field, None)
        else:
            merged[field] = _merged(merged.get(field), value) if isinstance(value, Mapping) else value
    return merged
