"""Installing programs from conda-forge."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from watcher.testing.cache import PROGRESS_INTERVAL, InstallFailed, report

_STDERR = 2


def install(directory: Path, packages: Sequence[str]) -> None:
    """Make an environment with the packages, whose programs are then in `directory / "bin"`."""
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        raise InstallFailed("none of micromamba, mamba and conda is on PATH")
    report(f"Installing {', '.join(packages)} from conda-forge into {directory}")
    command = [tool, "create", "--yes", "--prefix", str(directory), "--override-channels"]
    # Standard output belongs to the caller's program, and `sys.stderr` may not be a real file.
    with subprocess.Popen(
        [*command, "--channel", "conda-forge", *packages], stdin=subprocess.DEVNULL, stdout=_STDERR
    ) as installer:
        try:
            status = _wait(installer)
        finally:
            installer.kill()
    if status != 0:
        raise InstallFailed(f"{Path(tool).name} exited with status {status}")


def _wait(installer: subprocess.Popen[bytes]) -> int:
    """The installers draw progress bars on a terminal. Anywhere else they download in silence."""
    started = time.monotonic()
    while True:
        try:
            return installer.wait(None if os.isatty(_STDERR) else PROGRESS_INTERVAL)
        except subprocess.TimeoutExpired:
            report(f"  still installing, after {time.monotonic() - started:.0f} s")
