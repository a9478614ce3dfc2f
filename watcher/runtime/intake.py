"""The way from observations to the backlog: through the journal, one batch at a time."""

import threading
from collections.abc import Callable, Iterable

from watcher.journal.journal import Journal
from watcher.model.logs import logger
from watcher.model.observations import Listed, Observation, Relisting, Rewound, StreamItem, Watched
from watcher.runtime.dispatcher import Dispatcher

_MERGE_LOG_INTERVAL = 10.0


class Intake:
    """The readers' sink, and the source of resyncs and replays. Safe from any thread."""

    def __init__(self, dispatcher: Dispatcher, journal: Journal, kind: str) -> None:
        self._dispatcher = dispatcher
        self._journal = journal
        self._lock = threading.Lock()
        self._resync_at: float | None = None
        self._merges_logged = 0
        self._merge_log_at = 0.0
        self.wait_for_room = dispatcher.wait_for_room
        self.on_open: Callable[[], None] = lambda: None
        dispatcher.attach(journal, kind)

    def consume(self, items: Iterable[StreamItem]) -> None:
        """Commit each of a reader's items before asking for the next."""
        for item in items:
            if isinstance(item, Watched):
                self._commit_in_parts(item)
            elif isinstance(item, Listed):
                self.listed(item.namespace, item.observations, item.first, item.version)
            elif isinstance(item, Relisting):
                self.wait_for_room()
            elif isinstance(item, Rewound):
                self.rewound()
            else:
                self.on_open()

    def _commit_in_parts(self, batch: Watched) -> None:
        rest = batch.observations
        while True:
            room = self.wait_for_room() if rest else 0
            part, rest = rest[:room], rest[room:]
            self.watched(batch.namespace, part, part[-1].version if rest else batch.position)
            if not rest:
                return

    def listed(self, namespace: str, page: list[Observation], first: bool, version: str | None) -> None:
        with self._lock:
            self._dispatcher.add(self._journal.listed(namespace, page, first, version))

    def watched(self, namespace: str, batch: list[Observation], position: str) -> None:
        with self._lock:
            self._dispatcher.add(self._journal.watched(namespace, batch, position))

    def rewound(self) -> None:
        with self._lock:
            self._journal.rewound()

    def fix_start(self) -> None:
        with self._lock:
            self._journal.mark_started()
        if interval := self._dispatcher.spec.settings.resync:
            self._resync_at = self._dispatcher.clock.now() + interval

    def tick(self) -> float | None:
        """Do what is due, and return when to be called next at the latest."""
        dispatcher = self._dispatcher
        now = dispatcher.clock.now()
        with self._lock:
            dispatcher.add(self._journal.replay())
            if self._resync_at is not None and self._resync_at <= now:
                with dispatcher.lock:
                    # Round after round would keep the backlog full, and real changes unread.
                    busy = None if dispatcher.readers_waiting else dispatcher.backlog.busy_keys()
                if busy is not None:
                    dispatcher.add(self._journal.resync(busy))
                self._resync_at = now + (dispatcher.spec.settings.resync or 0)
        return min(filter(None, (self._resync_at, self._log_merges(now))), default=None)

    def _log_merges(self, now: float) -> float | None:
        unlogged = self._dispatcher.figures.events["modified", "merged"] - self._merges_logged
        if unlogged and now >= self._merge_log_at:
            logger(watcher=self._dispatcher.name).warning(
                "events behind a Retry fill the backlog; merged each object's into its newest",
                merged=unlogged,
            )
            self._merges_logged += unlogged
            self._merge_log_at = now + _MERGE_LOG_INTERVAL
            return None
        return self._merge_log_at if unlogged else None
