"""The server's refusals of a one-off command, as messages that name the cure."""

import contextlib
from collections.abc import Iterator

from watcher.cluster import advice
from watcher.cluster.client import Cluster, info_of
from watcher.model.errors import ApiError, ConfigError


@contextlib.contextmanager
def explained(cluster: Cluster, resource: str, verb: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        plural, _, group = resource.partition(".")
        if error.status == 401:
            raise advice.unauthorized(info_of(cluster).credentials.server) from None
        if error.status == 403 and " cannot " in error.message:
            raise advice.forbidden(error, group, plural, "", [verb]) from None
        if error.status in (400, 403, 404, 409, 422):
            raise ConfigError(error.message) from None
        raise
