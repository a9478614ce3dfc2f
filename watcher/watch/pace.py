"""How busy a stream is, and when to let it pile up for a moment: waking costs more than one event does."""

import math

GATHER = 0.024

# A stream is busy after this many reads in a row that came this close together.
_BUSY = 4
_CLOSE = 0.015
# Each pause that gathers several events makes up for one that does not, as when the server stalls.
_MOST_CREDIT = 3
_IN_VAIN = 3
_COOL_OFF = 400
# About so many changes within so many seconds are often.
_OFTEN, _LATELY = 5, 25.0


class Pace:
    def __init__(self) -> None:
        self._events = 0
        self._last = 0.0
        self._streak = 0
        self._in_vain = 0
        self._has_gathered = False
        self._lately = self._lately_at = 0.0

    def arrived(self, events: int, now: float) -> None:
        self._events += events
        if events:
            self._lately = self._lately * math.exp((self._lately_at - now) / _LATELY) + events
            self._lately_at = now

    def was_busy(self, at: float) -> bool:
        """Whether changes came so often until then that silence since is suspect."""
        return self._lately >= _OFTEN and at - self._lately_at < _LATELY

    def pause(self, now: float) -> float:
        """Return how long to wait before the next read. Call it when there is nothing left to read."""
        events, self._events = self._events, 0
        if self._streak < _BUSY:
            if events:
                is_close = now - self._last < _CLOSE
                self._streak = self._streak + 1 if is_close else min(self._streak + 1, 0)
        elif events > 1:
            self._streak, self._has_gathered = min(self._streak + 1, _BUSY + _MOST_CREDIT), True
        elif self._streak > _BUSY:
            self._streak -= 1
        else:
            # If the very first pause keeps bringing a single event, the writer is waiting for our hook.
            self._in_vain = self._in_vain + 1 if events and not self._has_gathered else 0
            self._streak, self._has_gathered = -_COOL_OFF if self._in_vain >= _IN_VAIN else 0, False
        if events:
            self._last = now
        return GATHER if self._streak >= _BUSY else 0.0
