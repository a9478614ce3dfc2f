"""Keeping room on the journal's disk for finishing events, by pausing the reader before the disk is full."""

import threading

from watcher.journal.sql.database import Database
from watcher.model.errors import Interrupted, JournalUnavailable
from watcher.runtime.logs import logger

_LOOK_AGAIN = 0.25


class DiskWait:
    """Safe from any thread. It holds no lock while it waits, so the backlog goes on draining."""

    def __init__(self, database: Database, name: str, stop: threading.Event) -> None:
        self.error: str | None = None
        self._database = database
        self._log = logger(watcher=name)
        self._stop = stop
        self._has_warned = False

    def wait(self, size: int) -> None:
        if self._lack(size) is None:
            if self._has_warned:
                self._has_warned = False
                self._log.info("the journal's disk has room again; reading goes on")
            return
        while lack := self._lack(size):
            self.error = lack
            if not self._has_warned:
                self._has_warned = True
                self._log.warning("reading is paused until the journal's disk has room", error=lack)
            if self._stop.wait(_LOOK_AGAIN):
                raise Interrupted("the watcher is stopping")
        self.error = None

    def _lack(self, size: int) -> str | None:
        try:
            return self._database.lack_of_room(size)
        except JournalUnavailable:
            # The commit will meet the same fault, and report it.
            return None
