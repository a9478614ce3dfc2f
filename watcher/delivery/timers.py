"""What falls due with no change in the cluster: resyncs, revisits, replays and the ends of waits."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from watcher.delivery.intake import Intake
from watcher.delivery.lending import Lender
from watcher.model.origins import Origin
from watcher.model.settings import Settings
from watcher.runtime.clock import Clock

_LOOK_FOR_ROOM = 0.1
_REVISITS_AT_ONCE = 500


class Timers:
    """`tick` belongs to one thread at a time, and may wait for the journal. `wake()` asks for a tick."""

    def __init__(
        self, settings: Settings, clock: Clock, intake: Intake, lender: Lender, wake: Callable[[], None]
    ) -> None:
        self._interval = settings.resync or math.inf
        self._clock = clock
        self._intake = intake
        self._lender = lender
        self._wake = wake
        self._resync_at: float | None = None
        self._wanted: list[tuple[str, Origin]] = []

    def show_again_soon(self, keys: Iterable[str], origin: Origin) -> None:
        """Like the intake's `show_again`, for a caller that must not wait for the journal."""
        self._wanted += [(key, origin) for key in keys]
        self._wake()

    def tick(self) -> float:
        """Do what is due, and return when to be called next at the latest."""
        now, lender, journal = self._clock.now(), self._lender, self._intake.journal
        lender.obey(journal.store.asks())
        self._intake.commit(journal.replay)
        if count := len(self._wanted):
            wanted, self._wanted[:count] = dict.fromkeys(self._wanted[:count]), []
            for origin in {origin for _, origin in wanted}:
                self._intake.show_again((key for key, its in wanted if its == origin), origin)
        return min(self._resync(now), self._revisit(now), lender.tick())

    def _resync(self, now: float) -> float:
        if self._resync_at is None or self._resync_at <= now:
            # Round after round would keep the backlog full, and real changes unread.
            if self._resync_at is not None and not self._lender.has_waiting_readers:
                self._intake.commit(
                    lambda: self._intake.journal.resync({e.key for e in self._lender.pending()})
                )
            self._resync_at = now + self._interval
        return self._resync_at

    def _revisit(self, now: float) -> float:
        revisits, room = self._lender.revisits, self._lender.room
        if revisits.next_due() <= now:
            due = revisits.take_due(now, min(room(), _REVISITS_AT_ONCE))
            self._intake.commit(partial(self._intake.journal.revisit, due))
        at = revisits.next_due()
        return now + _LOOK_FOR_ROOM if at <= now and not room() else at
