"""One server process on loopback: its port, its log, and the wait until it answers."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from watcher.model.errors import WatcherError
from watcher.testing.process_group import ProcessGroup

LOOPBACK = "127.0.0.1"
START_TIMEOUT = 90.0

# Below the range that the kernel hands to outgoing connections, one of which could otherwise take
# the port of a server that is stopped for a moment.
_PORTS = range(12_000, 30_000)


class PortTaken(WatcherError):
    """Another process bound the port first."""


def free_port() -> int:
    """Return a loopback port that is free at this moment."""
    for _ in range(1000):
        # Parallel tests often give `random` the same seed.
        port = secrets.choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        return port
    raise WatcherError(f"no port from {_PORTS[0]} to {_PORTS[-1]} can be bound on {LOOPBACK}.")


class Server:
    """A program that can be started and killed any number of times."""

    def __init__(self, program: Path, group: ProcessGroup) -> None:
        self.program = program
        self._group = group
        self._log = group.directory / f"{program.name}.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def start(self, flags: Sequence[str], ready: Callable[[], bool]) -> None:
        """Return once `ready` holds. Otherwise kill the process and raise with the end of its log."""
        with self._log.open("wb") as log:
            self._process = self._group.start(
                [self.program, *flags], stdout=log, stderr=log, env=_environment()
            )
        deadline = time.monotonic() + START_TIMEOUT
        try:
            while not ready():
                if not self.running:
                    raise self._failure(f"exited with status {self._process.returncode}")
                if time.monotonic() > deadline:
                    raise self._failure(f"was not ready after {START_TIMEOUT:g} s")
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        # After SIGTERM, kube-apiserver would wait up to a minute for open watches.
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _failure(self, what: str) -> WatcherError:
        log = self.log
        error = PortTaken if "address already in use" in log else WatcherError
        return error("\n".join([f"{self.program.name} {what}. Its log ends:", *log.splitlines()[-15:]]))


def _environment() -> dict[str, str]:
    """Leave out what could configure the servers, or point them at a real cluster or a proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ETCD_", "KUBE")) and not name.lower().endswith("_proxy")
    }
