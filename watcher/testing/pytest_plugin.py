"""Fixtures for pytest. Turn them on in the top `conftest.py`:

pytest_plugins = ["watcher.testing.pytest_plugin"]
"""

from collections.abc import Iterator

import pytest

from watcher.testing import control_plane


@pytest.fixture(scope="session")
def local_cluster() -> Iterator[control_plane.LocalCluster]:
    """A real API server on loopback, started on first use and shared by all tests of the run."""
    with control_plane.local_cluster() as cluster:
        yield cluster
