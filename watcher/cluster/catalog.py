"""The kinds that a server has, and which of them a name such as `po` or `deployments.apps` stands for."""

import re
from collections.abc import Iterable

from msgspec import Struct

from watcher.model.errors import UnknownKind, WatcherError, suggestion
from watcher.model.observations import Resource

_VERSION = re.compile(r"v\d+((alpha|beta)\d+)?")


class Named(Struct, frozen=True):
    resource: Resource
    singular: str
    short_names: tuple[str, ...]


class GroupVersion(Struct, frozen=True):
    """What one version of one API group serves, or why that is not known."""

    group: str
    version: str
    kinds: tuple[Named, ...] = ()
    error: WatcherError | None = None

    def __str__(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version


class Catalog:
    """Takes group versions in the server's order of preference. It never changes."""

    def __init__(self, versions: Iterable[GroupVersion]) -> None:
        self._versions = tuple(versions)
        self.resources = _preferred(named for served in self._versions for named in served.kinds)
        """One for each kind, in the most preferred version that serves it."""
        self.failed = frozenset(served.group for served in self._versions if served.error)
        """The groups whose discovery failed or is stale. They may have kinds that `resources` lacks."""

    def find(self, kind: str, api_version: str | None) -> tuple[Resource, ...]:
        """Return what the name can mean, with kubectl's choice first. Raise if there is nothing."""
        name, _, qualifier = kind.lower().partition(".")
        allowed = self._allowed(qualifier, api_version)
        kinds = [named for served in allowed for named in served.kinds]
        found = [n for n in kinds if name in (n.resource.plural, n.resource.kind.lower(), n.singular)]
        if found := found or [named for named in kinds if name in named.short_names]:
            return _preferred(found)
        failed = {str(served): served.error for served in allowed if served.error}
        if failed and not kinds:
            raise next(iter(failed.values())).with_traceback(None)
        where = f" in {api_version}" if api_version else ""
        known = [word for named in kinds for word in (named.resource.plural, named.resource.kind)]
        cure = suggestion(kind.partition(".")[0], known, 3)
        cure = cure or " See kubectl api-resources. For a custom kind, apply its CRD first."
        unasked = f"\nDiscovery failed for {', '.join(failed)}, which may have it." if failed else ""
        raise UnknownKind(f"the server has no kind {kind!r}{where}.{cure}{unasked}")

    def _allowed(self, qualifier: str, api_version: str | None) -> list[GroupVersion]:
        groups = {served.group for served in self._versions}
        version, _, group = qualifier.partition(".")
        # A group's own name can begin like a version.
        if qualifier in groups or not _VERSION.fullmatch(version):
            version, group = "", qualifier
        # kubectl also takes the start of a group's name, as in storageclass.storage.
        groups = {group} if group and group in groups else {g for g in groups if g.startswith(group)}
        return [
            served
            for served in self._versions
            if served.group in groups and version in ("", served.version)
            if api_version in (None, str(served))
        ]


def may_be_core(kind: str, api_version: str | None) -> bool:
    return kind.lower().partition(".")[2] in ("", "v1", "v1.") and api_version in (None, "v1")


def _preferred(kinds: Iterable[Named]) -> tuple[Resource, ...]:
    first: dict[str, Resource] = {}
    for named in kinds:
        first.setdefault(str(named.resource), named.resource)
    return tuple(first.values())
