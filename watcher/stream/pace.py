"""When to let a busy stream pile up for a moment. Waking up costs more than reading one event does."""

GATHER = 0.024

# A stream is busy after this many reads in a row that came this close together.
_BUSY = 4
_CLOSE = 0.015
_IN_VAIN = 3
_COOL_OFF = 400


class Pace:
    def __init__(self) -> None:
        self._events = 0
        self._last = 0.0
        self._streak = 0
        self._in_vain = 0

    def arrived(self, events: int) -> None:
        self._events += events

    def pause(self, now: float) -> float:
        """Return how long to wait before the next read. Call it when there is nothing left to read."""
        events, self._events = self._events, 0
        if self._streak >= _BUSY and events < 2:
            # If the very first pause keeps bringing a single event, the writer is waiting for our hook.
            self._in_vain = self._in_vain + 1 if events and self._streak == _BUSY else 0
            self._streak = -_COOL_OFF if self._in_vain >= _IN_VAIN else 0
        elif self._streak >= _BUSY or (events and now - self._last < _CLOSE):
            self._streak += 1
        elif events:
            self._streak = min(self._streak + 1, 0)
        if events:
            self._last = now
        return GATHER if self._streak >= _BUSY else 0.0
