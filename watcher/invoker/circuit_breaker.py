"""Sparing a destination that fails everything. It takes the time as an argument."""

import threading
import zlib

from watcher.model.clock import growing_delay

CLOSES_AFTER = 3
PROBE_INTERVAL = 0.45
_REMEMBERED = 200_000


def pause(event: str, attempt: int) -> float:
    """How long an event that is held back waits. It grows, and differs from one event and try to the next.

    Events that came back together would get one probe between them, and always for the first in line.
    """
    return growing_delay(attempt) * (0.5 + zlib.crc32(f"{attempt} {event}".encode()) / 2**33)


class CircuitBreaker:
    """Shared by an invoker's workers. Closed, it lets a few probes a second through; any answer opens it."""

    def __init__(self) -> None:
        self.fault: str | None = None
        """The status code or error class of the last call, if that failed."""
        self._lock = threading.Lock()
        self._failures = 0
        self._reachable = True
        self._failed: set[str] = set()
        # Events that have failed get probes apart from the rest, or a few bad ones could use them all up.
        self._probe_at = {True: 0.0, False: 0.0}

    def admits(self, event: str, now: float) -> bool:
        with self._lock:
            if self._failures < CLOSES_AFTER:
                return True
            has_failed = event in self._failed
            if now < self._probe_at[has_failed]:
                return False
            self._probe_at[has_failed] = now + PROBE_INTERVAL
            return True

    def refuses(self, event: str) -> bool:
        """Whether an event that is held back has been tried, on a destination that can be reached."""
        return self._reachable and event in self._failed

    def failed(self, event: str, fault: str, reachable: bool) -> bool:
        """Return whether this opens the circuit, so that calls are held back."""
        with self._lock:
            if len(self._failed) >= _REMEMBERED:
                # Nothing tells us of those that have become dead letters.
                self._failed.clear()
            self._failed.add(event)
            self._failures += 1
            self.fault, self._reachable = fault, reachable
            return self._failures == CLOSES_AFTER

    def answered(self, event: str) -> bool:
        """Return whether this closes the circuit, so that calls go out again."""
        with self._lock:
            self._failed.discard(event)
            closed, self._failures, self.fault = self._failures >= CLOSES_AFTER, 0, None
            return closed
