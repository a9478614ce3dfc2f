"""The access that a watcher needs, as RBAC names it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from watcher.cluster.client import Cluster, resource_of
from watcher.cluster.lease import GROUP as LEASE_GROUP
from watcher.model.errors import ConfigError, WatcherError
from watcher.model.kinds import built_in
from watcher.model.observations import Resource


class Grant(NamedTuple):
    namespace: str
    """Empty for the whole cluster."""
    group: str | None
    """None if `resource` is a path."""
    resource: str
    verbs: Sequence[str]
    name: str | None = None


def find_kind(cluster: Cluster, kind: str, api_version: str | None = None) -> Resource:
    try:
        return built_in(kind, api_version) or resource_of(cluster, kind, api_version)
    except WatcherError as error:
        raise ConfigError(f"cannot look up the RBAC name of {kind!r} in a cluster: {error}") from None


def grants_for(
    resource: Resource, subresource: str, verbs: Sequence[str], namespaces: Iterable[str]
) -> list[Grant]:
    name = f"{resource.plural}/{subresource}" if subresource else resource.plural
    return [
        Grant(scope, resource.group, name, verbs) for scope in (namespaces if resource.namespaced else [""])
    ]


def lease_grants(namespace: str, name: str) -> list[Grant]:
    # RBAC cannot hold `create` to one name.
    return [
        Grant(namespace, LEASE_GROUP, "leases", ["create"]),
        Grant(namespace, LEASE_GROUP, "leases", ["get", "update"], name),
    ]
