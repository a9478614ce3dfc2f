"""What a watcher's own tests need."""

from watcher.testing.control_plane import LocalCluster, local_cluster
from watcher.testing.harness import DeadLetter, Harness

__all__ = ["DeadLetter", "Harness", "LocalCluster", "local_cluster"]
