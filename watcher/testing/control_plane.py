"""A real Kubernetes API server on loopback, for tests and demos."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from watcher.cluster.client import Cluster
from watcher.testing.api_server import ApiServer
from watcher.testing.etcd import Etcd
from watcher.testing.garbage_collector import collecting_garbage
from watcher.testing.process_group import ProcessGroup
from watcher.testing.programs import find_program
from watcher.testing.server import PortTaken


class LocalCluster(Cluster):
    """A `Cluster` with an administrator's rights, whose API server can be stopped and started.

    `kubeconfig` is a file for other processes. `url`, `token` and `ca_file` are for other clients, and
    `etcd_url` is the store behind the server. None of them changes across a restart.
    """

    def __init__(self, api_server: ApiServer, etcd_url: str) -> None:
        super().__init__(kubeconfig=api_server.kubeconfig)
        self.kubeconfig: Path = api_server.kubeconfig
        self.url = api_server.url
        self.token = api_server.token
        self.ca_file = api_server.ca_file
        self.etcd_url = etcd_url
        self._api_server = api_server

    @property
    def cluster(self) -> Self:
        """This same object, which can be passed wherever a `Cluster` is wanted."""
        return self

    def program(self, name: str) -> Path:
        """Return the path of `kubectl`, `kube-apiserver` or `etcd`, installing it if need be."""
        # A kubectl from PATH may be too many releases away from the server.
        sibling = find_program("kube-apiserver").with_name(name)
        return sibling if name == "kubectl" and sibling.is_file() else find_program(name)

    def stop_server(self) -> None:
        """Kill the API server. Its connections break, and its objects stay in etcd."""
        self._api_server.stop()

    def start_server(self) -> None:
        """Start the API server on the same port, unless it is running, and wait until it is ready."""
        self._api_server.start()

    def restart_server(self) -> None:
        """Stop and start the API server. A watch from before the last write then gets a 410."""
        self.stop_server()
        self.start_server()


@contextmanager
def local_cluster(*, flags: Sequence[str] = (), garbage_collector: bool = False) -> Iterator[LocalCluster]:
    """Run etcd and kube-apiserver on free loopback ports, and remove them and their data afterwards.

    The programs are installed into the user's cache on first use. `flags` are added to kube-apiserver's.
    There is no kubelet, so Pods stay Pending. The only controllers are those that `garbage_collector` starts:
    they delete the objects whose owner has gone, and empty a deleted namespace.
    The user's own kubeconfig and cluster are neither read nor changed.
    """
    cluster, cleanup = _start(find_program("etcd"), find_program("kube-apiserver"), flags)
    with cleanup:
        if garbage_collector:
            cleanup.enter_context(collecting_garbage(cluster.kubeconfig))
        yield cluster


@retry(retry=retry_if_exception_type(PortTaken), stop=stop_after_attempt(5), reraise=True)
def _start(etcd_program: Path, api_program: Path, flags: Sequence[str]) -> tuple[LocalCluster, ExitStack]:
    with ExitStack() as stack:
        group = stack.enter_context(ProcessGroup("local-cluster-"))
        etcd = Etcd(etcd_program, group)
        etcd.start()
        api_server = ApiServer(api_program, group, etcd.url, flags)
        api_server.start()
        cluster = stack.enter_context(closing(LocalCluster(api_server, etcd.url)))
        return cluster, stack.pop_all()
