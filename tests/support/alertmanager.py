"""A real Alertmanager on loopback."""

import shutil
from pathlib import Path
from typing import Any, Self

import httpx

from tests.support.debian import unpacked
from tests.support.process import Process
from tests.support.waiting import TIMEOUT, wait_for
from watcher.testing.server import LOOPBACK, free_port

_PACKAGE = "prometheus-alertmanager"
_TEMPLATES = "/usr/share/prometheus/alertmanager"


def find_alertmanager() -> Path | None:
    """Look on `PATH`, or else unpack Debian's package into the cache. Return None if apt-get cannot."""
    if found := shutil.which("alertmanager") or shutil.which(_PACKAGE):
        return Path(found)
    return (root := unpacked(_PACKAGE)) and root / "usr/bin" / _PACKAGE


def _relocated(program: Path, directory: Path) -> Path:
    """Debian's build has the path of its templates compiled in. Return a copy that looks in `directory`."""
    templates = Path(f"{program.parent}/../..{_TEMPLATES}")
    if Path(_TEMPLATES).exists() or not templates.exists():
        return program
    # A path of the same length, so that nothing else in the program moves.
    link = "templates".ljust(len(_TEMPLATES), "_")
    (directory / link).symlink_to(templates)
    copy = directory / program.name
    copy.write_bytes(program.read_bytes().replace(_TEMPLATES.encode(), link.encode()))
    copy.chmod(0o755)
    return copy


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
        command = [_relocated(program, directory), *flags, "--cluster.listen-address="]
        self._process = Process(command, cwd=directory)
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
