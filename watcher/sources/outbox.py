"""What feeds a watcher that has an outbox in place of a stream."""

import contextlib
import threading
from collections.abc import Callable

from watcher.journal.sql.store import SqlStore
from watcher.model.errors import Interrupted
from watcher.runtime.bell import Bell
from watcher.supervision.group import WorkerGroup

_AT_ONCE = 500
# A sender in this process rings the bell. One in another process cannot.
_POLL_INTERVAL = 1.0


class OutboxReader:
    """An `Extension`. It never waits for room, so no sender does: see `Dispatcher.overflows`."""

    error = None

    def __init__(self, group: WorkerGroup, *others: object) -> None:
        outbox = group.dependencies.spec.settings.outbox
        assert outbox
        self._outbox = outbox
        self._dispatcher = group.dispatcher
        self._stop = threading.Event()
        self._bell = Bell()
        outbox.ring = self._bell.ring

    def start(
        self, start_thread: Callable[[str, Callable[[], None]], object], wait: Callable[[float | None], None]
    ) -> None:
        # What the last run left comes before SYNCED, and a start that fails must not erase it.
        self._dispatcher.fix_start()
        self._take_all()
        start_thread("outbox", self._read)

    def stop(self) -> None:
        self._stop.set()
        self._bell.ring()

    def _read(self) -> None:
        with contextlib.suppress(Interrupted):
            while not self._stop.is_set():
                self._bell.wait(_POLL_INTERVAL)
                self._take_all()

    def _take_all(self) -> None:
        store = self._dispatcher.journal.store
        while isinstance(store, SqlStore) and (rows := store.outbox(_AT_ONCE)):
            self._dispatcher.receive(list(rows.values()), list(rows))
        while items := self._outbox.take(_AT_ONCE):
            self._dispatcher.receive(items, [])
