"""kube-controller-manager with only its garbage collector and its namespace controller."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from watcher.model.errors import ConfigError
from watcher.testing.process_group import ProcessGroup
from watcher.testing.programs import find_program
from watcher.testing.server import Server

_PROGRAM = "kube-controller-manager"
_FLAGS = (
    "--controllers=garbage-collector-controller,namespace-controller",
    "--leader-elect=false",
    "--secure-port=0",
    "--kube-api-qps=500",
    "--kube-api-burst=500",
)


@contextmanager
def collecting_garbage(kubeconfig: Path) -> Iterator[None]:
    """The collector looks for new kinds every 30 seconds, so it is late for those defined after this."""
    beside = find_program("kube-apiserver").parent
    found = shutil.which(_PROGRAM, path=beside) or shutil.which(_PROGRAM)
    if not found:
        raise ConfigError(
            f"the garbage collector needs {_PROGRAM}, which is neither in {beside} nor on PATH.\n"
            "It comes with conda-forge's kubernetes-server, and not with the envtest archive."
        )
    with ProcessGroup("garbage-collector-") as group:
        server = Server(Path(found), group)
        # With no port, its log is the only sign that it works.
        server.start([f"--kubeconfig={kubeconfig}", *_FLAGS], lambda: "to collect garbage" in server.log)
        yield
