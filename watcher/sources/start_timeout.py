"""What a start that has run out of time was waiting for."""

from collections.abc import Collection

from watcher.cluster.http.session import is_network_fault
from watcher.cluster.info import ClusterInfo
from watcher.model.errors import StartTimeout
from watcher.watch.reader import Reader

_NETWORK = "Check the server's address and the network, or"


def timed_out(
    name: str, limit: float, error: str | None, info: ClusterInfo, readers: Collection[Reader]
) -> StartTimeout:
    """`error` is the latest failure, if anything has failed."""
    is_waiting = any(not reader.opened and reader.source.session.is_busy for reader in readers)
    if error:
        cause, cure = error.rstrip("."), _NETWORK if is_network_fault(error) else "If that will pass,"
    elif is_waiting or info.is_discovering:
        cause, cure = "the server does not answer", _NETWORK
    elif info.has_answered:
        cause = "the server has answered, but the journal has not yet opened or stored the list"
        cure = "Check the journal's database or disk, or"
    else:
        cause, cure = "the credentials are still being read", "Check the kubeconfig's disk, or"
    return StartTimeout(f"{name} did not start in {limit:g}s: {cause}.\n{cure} raise start_timeout.")
