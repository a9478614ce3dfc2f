"""Child processes, and a directory for them, that end when their parent does."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

# The read ends when the parent's end of the pipe closes, however the parent died. PR_SET_PDEATHSIG
# would not do: only Linux has it, and it fires when the starting thread ends.
_GUARD = "trap '' HUP INT TERM; read line; rm -rf \"$1\"; kill -s KILL 0"


class ProcessGroup:
    """Kills its processes and removes its directory on `close`, or when this process dies.

    Ctrl-C on the terminal does not reach the group, so a server outlasts the clean stop of its clients.
    """

    def __init__(self, prefix: str) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix=prefix))
        self._members: list[subprocess.Popen[bytes]] = []
        try:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "guard", self.directory],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
                process_group=0,
            )
        except BaseException:
            self.directory.rmdir()
            raise

    def start(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
        """Start a member. The options are those of `subprocess.Popen`."""
        options.setdefault("stdin", subprocess.DEVNULL)
        member = subprocess.Popen(command, process_group=self._guard.pid, **options)
        self._members.append(member)
        return member

    def close(self) -> None:
        # Until the guard is reaped, its id cannot have passed to another group.
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        for member in self._members:
            member.kill()
            member.wait()
        self._guard.wait()
        if self._guard.stdin:
            self._guard.stdin.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
