"""A one-member etcd that trades durability for speed."""

import subprocess
from pathlib import Path

import httpx

from watcher.testing.process_group import ProcessGroup
from watcher.testing.server import LOOPBACK, Server, free_port


class Etcd:
    """Without `quick_progress`, an API server's cache of a quiet kind stays minutes behind, as by default."""

    def __init__(self, program: Path, group: ProcessGroup, quick_progress: bool = True) -> None:
        self._quick_progress = quick_progress
        self.url = f"http://{LOOPBACK}:{free_port()}"
        self._server = Server(program, group)
        self._directory = group.directory

    def start(self) -> None:
        name = self._directory.name
        peer = f"http://{LOOPBACK}:{free_port()}"
        flags = [
            f"--name={name}",
            f"--data-dir={self._directory / 'etcd'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster={name}={peer}",
            "--unsafe-no-fsync",
        ]
        if self._quick_progress:
            # Without it, a watch with no resource version can fail with a 504.
            # More often would keep both servers busy when idle: a sixth of a core at 200 ms.
            flags.append(f"{self._progress_flag()}=1s")
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            self._server.start(flags, lambda: _answers_as(name, client))

    def _progress_flag(self) -> str:
        usage = subprocess.run([self._server.program, "--help"], capture_output=True, text=True, check=False)
        flag = "watch-progress-notify-interval"
        return f"--{flag}" if f"--{flag}" in usage.stdout + usage.stderr else f"--experimental-{flag}"


def _answers_as(name: str, client: httpx.Client) -> bool:
    # A health check could be answered by another etcd that won the race for the port.
    try:
        return name in client.post("/v3/cluster/member/list", json={}).text
    except httpx.TransportError:
        return False
