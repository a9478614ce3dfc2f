"""Sparing a destination that fails everything, or has asked for a rest. It takes the time as an argument."""

import threading
import zlib
from typing import Literal

from watcher.journal.records import Attempt
from watcher.runtime.clock import growing_delay

OPENS_AFTER = 3
PROBE_INTERVAL = 0.5
# After a shorter outage the waits are short anyway, and a function that is only overloaded needs them.
LONG_OUTAGE = 2.0
_REMEMBERED = 200_000
_ROUNDING = 1e-6

Blame = Literal["event", "destination", "network"]
"""What a failure points to. A function that ran and crashed may well take the next event."""


def _pause(event: str, attempt: int) -> float:
    """How long an event that is held back waits. It grows, and differs from one event and try to the next.

    Events that came back together would get one probe between them, and always for the first in line.
    """
    return growing_delay(attempt) * (0.5 + zlib.crc32(f"{attempt} {event}".encode()) / 2**33)


class CircuitBreaker:
    """One for each destination, shared by an invoker's workers.

    While it is open, a few probes a second go through, and any answer closes it. It opens separately for
    events that have failed and for those that have had no call, so that bad events hold up only each other.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        """The status code or error class of the last call that failed."""
        self._lock = threading.Lock()
        self._failures = 0
        self._first_call_failures = 0
        self._reachable = True
        self._failed: set[str] = set()
        self._probe_at = {"new": 0.0, "held": 0.0, "failed": 0.0}
        self._rest_until = 0.0
        self._waiting: dict[str, Attempt] = {}
        self._holding_since: float | None = None

    def delay(self, event: str, attempt: int, now: float, waiter: Attempt | None = None) -> float | None:
        """Return how long the event must wait, or None if it may have a call now.

        Here and in `failed`, `waiter` is what `recovered` returns for the event.
        """
        with self._lock:
            self._waiting.pop(event, None)
            if attempt == 1:
                # A dead letter that is replayed has its old id.
                self._failed.discard(event)
            if self._rest_until - now > _ROUNDING:
                return self._rest_until - now
            group = "failed" if event in self._failed else "new" if attempt == 1 else "held"
            if (self._failures if group == "failed" else self._first_call_failures) < OPENS_AFTER:
                return None
            if now < self._probe_at[group]:
                self._note_waiting(event, waiter)
                if self._holding_since is None:
                    self._holding_since = now
                return _pause(event, attempt)
            self._probe_at[group] = now + PROBE_INTERVAL
            return None

    def refuses(self, event: str) -> bool:
        """Whether an event that is held back has been tried, on a destination that can be reached."""
        return self._reachable and event in self._failed

    def failed(
        self, event: str, fault: str, blame: Blame, rest_until: float = 0.0, waiter: Attempt | None = None
    ) -> bool:
        """Return whether this opens the circuit. No call goes out before `rest_until`."""
        with self._lock:
            if len(self._failed) >= _REMEMBERED:
                # Nothing tells us of those that have become dead letters.
                self._failed.clear()
            if blame == "event":
                self._first_call_failures = 0
            elif event not in self._failed:
                self._first_call_failures += 1
            self._failed.add(event)
            self._note_waiting(event, waiter)
            self._failures += 1
            self._rest_until = max(self._rest_until, rest_until)
            self.fault, self._reachable = fault, blame != "network"
            return self._failures == OPENS_AFTER

    def answered(self, event: str) -> bool:
        """Return whether this closes the circuit. A rest goes on, since this call began before it."""
        with self._lock:
            self._failed.discard(event)
            was_open = self._failures >= OPENS_AFTER
            self._failures = self._first_call_failures = 0
            return was_open

    def recovered(self, now: float) -> list[Attempt]:
        """Note that an event which had waited was answered. Return the others that need wait no longer."""
        with self._lock:
            since, self._holding_since = self._holding_since, None
            if since is None or now - since < LONG_OUTAGE:
                return []
            waiting, self._waiting = self._waiting, {}
            return list(waiting.values())

    def _note_waiting(self, event: str, waiter: Attempt | None) -> None:
        if len(self._waiting) >= _REMEMBERED:
            self._waiting.clear()
        if waiter:
            self._waiting[event] = waiter
