"""Programs from Debian's packages, unpacked into the cache and not installed."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.environment import as_installer
from watcher.testing.cache import cached


def unpacked(package: str) -> Path | None:
    """Return the root of the package's files and those that it needs, or None if apt-get cannot get them."""
    # The user that stands in for root cannot enter root's home.
    cache = {"XDG_CACHE_HOME": "/var/cache"} if os.geteuid() == 0 else {}
    with as_installer(**cache), suppress(OSError, subprocess.CalledProcessError):
        return cached(package, lambda directory: _unpack(package, directory))
    return None


def _unpack(package: str, directory: Path) -> None:
    for folder in ("archives/partial", "lists/partial"):
        (directory / folder).mkdir(parents=True)
    settings = [f"Dir::Cache={directory}", f"Dir::State::lists={directory}/lists", "Debug::NoLocking=1"]
    apt = ["apt-get", "--yes", "--quiet", *(f"--option={setting}" for setting in settings)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", package], check=True)
    for archive in directory.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, directory], check=True)
    shutil.rmtree(directory / "lists")
