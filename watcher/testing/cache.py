"""Where installed programs are kept, and how several processes agree on who installs them."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from watcher.model.errors import WatcherError

PROGRESS_INTERVAL = 3.0
_COMPLETE = ".complete"


class InstallFailed(WatcherError):
    """One way of installing did not work. Another still may."""


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def cached(name: str, install: Callable[[Path], None]) -> Path:
    """Return a directory in the user's cache, which `install` has filled now or at an earlier time."""
    directory = cache_home() / "k8s-watcher" / name
    if (directory / _COMPLETE).exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (directory.parent / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(f"Waiting for another process to install {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / _COMPLETE).exists():
            # A conda environment cannot be moved, so a mark stands in for an atomic rename.
            shutil.rmtree(directory, ignore_errors=True)
            install(directory)
            (directory / _COMPLETE).touch()
    return directory


def report(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
