"""When to let a busy stream pile up for a moment. Waking up costs more than reading one event does."""

GATHER = 0.025

_CLOSE = 0.010
_BUSY = 4
_COOL_OFF = 200


class Pace:
    def __init__(self) -> None:
        self._events = 0
        self._last = 0.0
        self._streak = 0

    def arrived(self, events: int) -> None:
        self._events += events

    def pause(self, now: float) -> float:
        """Return how long to wait before the next read. Call it when there is nothing left to read."""
        events, self._events = self._events, 0
        if self._streak >= _BUSY:
            if events < 2:
                # One event in a whole pause means a writer that waits for our hook, or the end of a burst.
                self._streak = -_COOL_OFF if events else 0
        elif events:
            self._streak = self._streak + 1 if now - self._last < _CLOSE else min(self._streak + 1, 0)
        if events:
            self._last = now
        return GATHER if self._streak >= _BUSY else 0.0
