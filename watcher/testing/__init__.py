"""What a watcher's own tests need."""

from watcher.testing.control_plane import LocalCluster, local_cluster

__all__ = ["LocalCluster", "local_cluster"]
