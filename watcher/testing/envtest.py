"""Installing the control plane from the Kubernetes project's envtest archive."""

import hashlib
import platform
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx

from watcher.testing.cache import PROGRESS_INTERVAL, InstallFailed, report

_RELEASE = "envtest-v1.34.1"
_RELEASES = "https://github.com/kubernetes-sigs/controller-tools/releases/download"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_SHA512 = {
    "linux-amd64": (
        "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0"
        "f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd"
    ),
    "linux-arm64": (
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63"
        "d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903"
    ),
    "darwin-amd64": (
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651"
        "b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0"
    ),
    "darwin-arm64": (
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffc"
        "af759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809"
    ),
}


@dataclass(frozen=True)
class Archive:
    url: str
    sha512: str


def archive_for_this_machine() -> Archive:
    machine = platform.machine()
    target = f"{platform.system().lower()}-{_ARCHITECTURES.get(machine, machine)}"
    if target not in _SHA512:
        raise InstallFailed(f"there is no envtest archive for {target}")
    return Archive(f"{_RELEASES}/{_RELEASE}/{_RELEASE}-{target}.tar.gz", _SHA512[target])


def install(directory: Path, programs: Iterable[str]) -> None:
    """Put the programs into `directory / "bin"`. Nothing is unpacked unless the pinned hash matches."""
    archive = archive_for_this_machine()
    with tempfile.TemporaryFile() as file:
        if _download(archive.url, file) != archive.sha512:
            raise InstallFailed(f"{archive.url} does not have the expected SHA-512")
        file.seek(0)
        _unpack(file, programs, directory / "bin")


def _download(url: str, file: IO[bytes]) -> str:
    report(f"Downloading {url}")
    digest = hashlib.sha512()
    reported = time.monotonic()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as reply:
            if not reply.is_success:
                raise InstallFailed(f"{url} gave HTTP {reply.status_code}")
            length = reply.headers.get("Content-Length")
            whole = f" of {int(length) / 2**20:.1f}" if length else ""
            for chunk in reply.iter_raw():
                digest.update(chunk)
                file.write(chunk)
                if time.monotonic() - reported >= PROGRESS_INTERVAL:
                    report(f"  {file.tell() / 2**20:.1f}{whole} MiB")
                    reported = time.monotonic()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InstallFailed(f"{url} could not be downloaded ({error})") from error
    return digest.hexdigest()


def _unpack(file: IO[bytes], programs: Iterable[str], target: Path) -> None:
    target.mkdir(parents=True)
    with tarfile.open(fileobj=file, mode="r:gz") as tar:
        for name in programs:
            member = f"controller-tools/envtest/{name}"
            source = tar.extractfile(member) if member in tar.getnames() else None
            if source is None:
                raise InstallFailed(f"the envtest archive holds no {name}")
            with source, (target / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            (target / name).chmod(0o755)
