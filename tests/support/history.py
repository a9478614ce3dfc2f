"""Making the server forget its history."""

import httpx

from tests.support.api import Api
from watcher.testing import LocalCluster


def expire_history(cluster: LocalCluster, api: Api) -> None:
    """Make a watch, an `Exact` list or a `continue` token from any earlier version fail with a 410.

    This restarts the API server. To put changes into the gap, first cut the watcher off with
    `proxy.refuse()`, then make them, call this, and `proxy.heal()`.
    """
    # A watch from the very last write would still be served.
    api.create_namespace()
    api.create_namespace()
    revision = api.resource_version()
    # A restart only empties the watch cache. Lists are served from etcd's own history.
    compaction = {"revision": revision, "physical": True}
    httpx.post(f"{cluster.etcd_url}/v3/kv/compaction", json=compaction, trust_env=False).raise_for_status()
    cluster.restart_server()
