"""Keeping room on the journal's disk for finishing events: the reader pauses, and so do dead letters."""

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
        if self.has_room(size):
            if self._has_warned:
                self._has_warned = False
                self._log.info("the journal's disk has room again; reading goes on")
            return
        while not self.has_room(size):
            self.error = lack = (
                f"the disk of the journal {self._database.label} is nearly full; the rest is kept for "
                "finishing events. Reading goes on once the backlog has drained, dead letters have been "
                "dropped, or the disk has more room"
            )
            if not self._has_warned:
                self._has_warned = True
                self._log.warning("reading is paused until the journal's disk has room", error=lack)
            if self._stop.wait(_LOOK_AGAIN):
                raise Interrupted("the watcher is stopping")
        self.error = None

    def has_room(self, size: int, is_letter: bool = False) -> bool:
        try:
            return self._database.has_room(size, is_letter)
        except JournalUnavailable:
            # The commit will meet the same fault, and report it.
            return True
