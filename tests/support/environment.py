"""Keeping tests away from the cluster, settings and home of whoever runs them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from unittest import mock

from watcher.testing.cache import cache_home

ROOT = Path(__file__).parents[2]

_PREFIXES = (
    "KUBECONFIG",
    "KUBERNETES_",
    "WATCHER_",
    "FISSION_",
    "ROUTER_",
    "LEADER_ELECTION_",
    "PG",
    "XDG_STATE_HOME",
    "XDG_CONFIG_HOME",
)


def _configures_product(name: str) -> bool:
    return name.startswith(_PREFIXES)


#: For `pip` and other installers, which need the real home and proxy settings to reach their registries.
INSTALLER_ENVIRONMENT: Mapping[str, str] = {
    **{name: value for name, value in os.environ.items() if not _configures_product(name)},
    "KUBECONFIG": os.devnull,
    "XDG_CACHE_HOME": str(cache_home()),
}


def as_installer(**changes: str) -> AbstractContextManager[object]:
    """Put `INSTALLER_ENVIRONMENT` in force for a while."""
    return mock.patch.dict(os.environ, {**INSTALLER_ENVIRONMENT, **changes}, clear=True)


@contextmanager
def isolated(home: Path) -> Iterator[None]:
    """Use another home, and no variable that names a cluster, a proxy or an option. The cache stays."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not _configures_product(name) and not name.lower().endswith("_proxy")
    }
    kept.update(HOME=str(home), XDG_CACHE_HOME=INSTALLER_ENVIRONMENT["XDG_CACHE_HOME"])
    with mock.patch.dict(os.environ, kept, clear=True):
        yield
