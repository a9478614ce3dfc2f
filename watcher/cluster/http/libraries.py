"""Checking the attributes of other libraries that we set, and that they do not promise to keep."""

from collections.abc import Iterable

from watcher.model.errors import ConfigError


def require_attributes(owner: object, names: Iterable[str], distribution: str) -> None:
    """Call it before setting them: an assignment to a name that has gone would succeed, and do nothing."""
    for name in names:
        if not hasattr(owner, name):
            from importlib.metadata import version

            raise ConfigError(
                f"k8s-watcher cannot work with {distribution} {version(distribution)}, whose "
                f"{type(owner).__name__} has no {name}.\n"
                f"Install another version of {distribution}, or upgrade k8s-watcher."
            )
