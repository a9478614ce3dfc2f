"""A real Alertmanager on loopback."""

import shutil
import subprocess
from pathlib import Path
from typing import Any, Self

import httpx

from tests.support.environment import as_installer
from tests.support.process import Process
from tests.support.waiting import TIMEOUT, wait_for
from watcher.testing.cache import InstallFailed, cached, report
from watcher.testing.server import LOOPBACK, free_port

_PACKAGE = "prometheus-alertmanager"


def find_alertmanager() -> Path | None:
    """Look on `PATH`, or else unpack Debian's package into the cache. Return None where there is no apt."""
    if found := shutil.which("alertmanager") or shutil.which(_PACKAGE):
        return Path(found)
    if not shutil.which("apt-get"):
        return None
    with as_installer():
        return cached("alertmanager", _install) / "usr" / "bin" / _PACKAGE


def _install(directory: Path) -> None:
    report(f"Unpacking {_PACKAGE} from Debian into {directory}")
    # With lists of its own, apt needs no root and changes nothing on the machine.
    lists = directory / "lists"
    (lists / "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}"]
    subprocess.run([*apt, "update"], check=False)
    if subprocess.run([*apt, "download", _PACKAGE], cwd=directory, check=False).returncode:
        raise InstallFailed(f"apt-get could not download {_PACKAGE}")
    (package,) = directory.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
    package.unlink()
    shutil.rmtree(lists)


class Alertmanager:
    """It passes each alert on to `receiver`, also when the alert resolves."""

    def __init__(self, program: Path, directory: Path, receiver: str, resolve_timeout: str) -> None:
        address = f"{LOOPBACK}:{free_port()}"
        self.url = f"http://{address}"
        config = directory / "alertmanager.yml"
        config.write_text(
            f"global: {{resolve_timeout: {resolve_timeout}}}\n"
            "route: {receiver: test, group_by: ['...'], group_wait: 0s, group_interval: 200ms}\n"
            f"receivers: [{{name: test, webhook_configs: [{{url: '{receiver}'}}]}}]\n"
        )
        flags = [f"--config.file={config}", f"--storage.path={directory}", f"--web.listen-address={address}"]
        # Debian's build reads its templates from a fixed place, unless it has none to read.
        self._process = Process([program, *flags, "--cluster.listen-address="])
        self._client = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=TIMEOUT)

    def alerts(self) -> list[Any]:
        """Return those that are firing."""
        return list(self._client.get("/api/v2/alerts").raise_for_status().json())

    def __enter__(self) -> Self:
        try:
            wait_for(self._is_ready, lambda: self._process)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._client.close()
        self._process.close()

    def _is_ready(self) -> bool:
        try:
            return self._client.get("/-/ready").is_success
        except httpx.TransportError:
            return False
