"""Gives the Lease up while this replica cannot reach its journal, so that one that can takes over."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

from watcher.cluster.lease.elector import Elector
from watcher.journal.sql.shared_database import POLL_INTERVAL, SharedDatabase, is_url
from watcher.model.errors import ConfigError, JournalUnavailable
from watcher.runtime.threads import start_thread

# An outage that is shorter, as when the database restarts, is not worth a handover.
PATIENCE = 8.0
# A journal in use is polled, so one that has said nothing for this long is worth a connection to find out.
_SILENCE = 2.5 * POLL_INTERVAL


class JournalCheck:
    """Has a thread of its own, since a connection that hangs must not hold up a renewal.

    `locations` returns the journals of the supervisor's watchers.
    """

    def __init__(self, elector: Elector, locations: Callable[[], Iterable[str | None]]) -> None:
        self._elector = elector
        self._locations = locations
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread("watcher journal check", self._run)

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        elector, reached_at = self._elector, time.monotonic()
        while not self._stop.wait(POLL_INTERVAL):
            # A standby opens no journal.
            fault = self._fault() if elector.leading or elector.obstacle else None
            if fault is None:
                elector.obstacle, reached_at = None, time.monotonic()
            elif time.monotonic() - reached_at >= PATIENCE:
                elector.obstacle = fault

    def _fault(self) -> str | None:
        for url in {location for location in self._locations() if location and is_url(location)}:
            if SharedDatabase.silence(url) > _SILENCE:
                try:
                    # A missing driver is for the watcher to report.
                    with contextlib.suppress(ImportError, ConfigError):
                        from watcher.journal.sql.postgres import probe

                        probe(url)
                except JournalUnavailable as error:
                    return str(error)
        return None
