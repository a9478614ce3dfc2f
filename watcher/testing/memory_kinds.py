"""The harness's stand-in for discovery."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from watcher.model.observations import Resource
from watcher.model.resources import built_in, is_named


class Kinds:
    """A kind that is neither built in nor defined by a CRD among `objects` is guessed from its name."""

    def __init__(self, objects: Iterable[Mapping[str, Any]]) -> None:
        self._known: list[Resource] = []
        self.without_status: set[Resource] = set()
        """The kinds whose CRD has no `status` subresource."""
        typed = []
        for obj in objects:
            if obj.get("kind") == "CustomResourceDefinition" and "spec" in obj:
                self._known.append(resource := _defined_by(obj["spec"]))
                if (obj["spec"]["versions"][0].get("subresources") or {}).get("status") is None:
                    self.without_status.add(resource)
            elif obj.get("kind") and obj.get("apiVersion"):
                typed.append((obj["kind"], obj["apiVersion"]))
        for kind, api_version in typed:
            self.named(kind, api_version)

    def __iter__(self) -> Iterator[Resource]:
        return iter(self._known)

    def named(self, name: str, api_version: str | None = None) -> Resource:
        group = api_version.rpartition("/")[0] if api_version else None
        for resource in self._known:
            # A custom kind has no group only because none was given when it was first named.
            is_vague = not resource.group and not built_in(resource.kind, None)
            if is_named(resource, name) and (is_vague or group in (None, resource.group)):
                return resource
        self._known.append(resource := built_in(name, api_version) or _guessed(name, api_version))
        return resource

    def of(self, obj: Mapping[str, Any]) -> Resource:
        return self.named(obj["kind"], obj.get("apiVersion"))


def _defined_by(spec: Mapping[str, Any]) -> Resource:
    names, version = spec["names"], spec["versions"][0]["name"]
    return Resource(spec["group"], version, names["plural"], names["kind"], spec["scope"] == "Namespaced")


def _guessed(name: str, api_version: str | None) -> Resource:
    word, _, group = name.partition(".")
    given_group, _, version = (api_version or "v1").rpartition("/")
    if word.islower() and word.endswith("s"):
        plural, word = word, re.sub(r"(?<=ss)e$|(?<=x)e$", "", re.sub(r"ie$", "y", word[:-1])).capitalize()
    else:
        plural = re.sub(r"(?<![aeiou])y$", "ie", re.sub(r"(s|x|ch|sh)$", r"\1e", word.lower())) + "s"
    return Resource(given_group or group, version, plural, word, word != "CustomResourceDefinition")
