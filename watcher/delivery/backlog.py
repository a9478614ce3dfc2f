"""What holds a watcher's backlog up, for the log and for `ref.waiting()`. Pure, but for the log."""

import math
from collections import Counter
from collections.abc import Callable

from watcher.delivery.queue import Queue
from watcher.journal.waiting import WaitingObject, by_object, waiting_object
from watcher.model.settings import Settings
from watcher.model.text import printable
from watcher.runtime.logs import logger

# Reading stops and starts all the time while a watcher catches up. Only a pause this long is worth a word.
WARN_AFTER = 2.0
_WARN_EVERY = 60.0
# A reader that gets a little room, and then waits again, is still paused.
_RESPITE = 1.0


def waiting(queue: Queue, watcher: str, kinds: str, now: float) -> list[WaitingObject]:
    return [
        waiting_object(watcher, kinds, first, count, queue.is_lent(first.key), now)
        for first, count in by_object(queue.entries())
    ]


class Pause:
    """Whether a full backlog keeps the readers waiting. Its owner holds the lock."""

    def __init__(self, settings: Settings) -> None:
        self.readers: set[Callable[[], None]] = set()
        """What wakes each that waits."""
        self._settings = settings
        self._since = 0.0
        self._over_at = self._warn_at = -math.inf
        self._warned = False

    def is_on(self, now: float) -> bool:
        return bool(self.readers) or now < self._over_at

    def reader_waits(self, wake: Callable[[], None], now: float) -> bool:
        """Return whether a pause begins."""
        if begins := not self.is_on(now):
            self._since = now
        self.readers.add(wake)
        return begins

    def wake_readers(self, now: float) -> None:
        while self.readers:
            self.readers.pop()()
        self._over_at = now + _RESPITE

    def next_look(self, now: float) -> float:
        if not self.is_on(now):
            return math.inf
        return min(max(self._since + WARN_AFTER, self._warn_at), now + _RESPITE)

    def news(self, queue: Queue, kinds: str, now: float) -> dict[str, object] | None:
        """Return what to give `log` once the lock is free, if anything: no fields for the end of a pause."""
        if not self.is_on(now):
            ended, self._warned = self._warned, False
            return {} if ended else None
        if now < max(self._since + WARN_AFTER, self._warn_at):
            return None
        self._warn_at = now + _WARN_EVERY
        if not queue.pending:
            return None
        self._warned = True
        return self._causes(queue, kinds, now)

    def _causes(self, queue: Queue, kinds: str, now: float) -> dict[str, object]:
        sizes: Counter[str] = Counter()
        for entry in queue.entries():
            sizes[entry.key] += entry.size
        by_size = sizes.total() >= self._settings.max_pending_bytes
        objects = by_object(queue.entries())
        first, count = max(objects, key=lambda pair: sizes[pair[0].key] if by_size else pair[1])
        most = waiting_object(self._settings.name, kinds, first, count, queue.is_lent(first.key), now)
        return {
            "limit": "max_pending_bytes" if by_size else "max_pending",
            "pending": queue.pending,
            "objects": len(objects),
            "object": printable(most.key),
            "its_events": most.events,
            "its_age": round(most.age),
            "its_hook_is_running": most.running,
            "error": most.error,
        }

    def log(self, news: dict[str, object]) -> None:
        log = logger(watcher=self._settings.name)
        if news:
            log.warning(
                "reading is paused, because the backlog is full. This object holds most of it; "
                "`watcher pending list` shows all",
                **news,
            )
        else:
            log.info("the backlog has room again; reading goes on")
