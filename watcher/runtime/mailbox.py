"""One worker's messages and timers. Pure: it takes the time as an argument, and its owner holds the lock."""

import heapq
import itertools
from collections import deque
from typing import Any

from watcher.model.errors import WatcherError

LIMIT = 100_000


class Timer:
    """A message that `send_after` will deliver."""

    def __init__(self, message: Any) -> None:
        self._message = message
        self._cancelled = False

    def cancel(self) -> None:
        """Take the message back, unless its hook has begun. Safe from any thread."""
        self._cancelled, self._message = True, None


class Mailbox:
    """Messages go in rounds, with one event between, so that a hook that sends to itself starves nothing."""

    def __init__(self) -> None:
        self._letters: deque[tuple[Any, Timer | None]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = 64
        self._left_in_round = 0

    def __len__(self) -> int:
        return len(self._letters)

    def check_room(self) -> None:
        if len(self._letters) >= LIMIT:
            raise WatcherError(f"the watcher has {LIMIT} messages waiting. Send them more slowly.")

    def put(self, message: Any) -> None:
        self.check_room()
        self._letters.append((message, None))

    def put_at(self, due: float, timer: Timer) -> None:
        if len(self._timers) >= self._sweep_at:
            self._timers = sorted(item for item in self._timers if not item[2]._cancelled)
            self._sweep_at = 64 + 2 * len(self._timers)
        heapq.heappush(self._timers, (due, next(self._order), timer))

    def end_timers(self) -> None:
        self._timers.clear()
        self._letters = deque(letter for letter in self._letters if letter[1] is None)
        self._left_in_round = 0

    def next_due(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def begin_round(self, now: float) -> bool:
        """Return whether there is anything in it."""
        while self._timers and self._timers[0][0] <= now:
            self._letters.append((None, heapq.heappop(self._timers)[2]))
        self._left_in_round = len(self._letters)
        return self._left_in_round > 0

    def take(self) -> tuple[Any] | None:
        """Return the round's next message. It comes in a tuple, since None is a message too."""
        while self._left_in_round:
            self._left_in_round -= 1
            message, timer = self._letters.popleft()
            if timer is None:
                return (message,)
            # Read before the flag, which another thread sets before it clears the message.
            message = timer._message
            if not timer._cancelled:
                return (message,)
        return None
