"""Installing programs from conda-forge."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from watcher.testing.cache import InstallFailed, report

_STDERR = 2


def install(directory: Path, packages: Sequence[str]) -> None:
    """Make an environment with the packages, whose programs are then in `directory / "bin"`."""
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        raise InstallFailed("none of micromamba, mamba and conda is on PATH")
    report(f"Installing {', '.join(packages)} from conda-forge into {directory}")
    command = [tool, "create", "--yes", "--prefix", str(directory), "--override-channels"]
    # Standard output belongs to the caller's program, and `sys.stderr` may not be a real file.
    status = subprocess.call(
        [*command, "--channel", "conda-forge", *packages], stdin=subprocess.DEVNULL, stdout=_STDERR
    )
    if status != 0:
        raise InstallFailed(f"{Path(tool).name} exited with status {status}")
