"""One worker's messages and timers."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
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
    """Messages go in rounds, with one event between, so that a hook that sends to itself starves nothing.

    Senders only append to a deque and call `wake`. They take no lock, so a signal handler can send too.
    The rest belongs to the worker's thread.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._messages: deque[Any] = deque()
        self._order = itertools.count()
        self.end_timers()

    def __len__(self) -> int:
        return len(self._messages)

    def check_room(self) -> None:
        if len(self._messages) >= LIMIT:
            raise WatcherError(f"the watcher has {LIMIT} messages waiting. Send them more slowly.")

    def put(self, message: Any) -> None:
        self.check_room()
        self._messages.append(message)
        self._wake()

    def timer_setter(self) -> Callable[[float, Timer], None]:
        """Return a function that sets a timer, and that does nothing after the next `end_timers`."""
        new_timers = self._new_timers

        def set_timer(due: float, timer: Timer) -> None:
            if new_timers is self._new_timers:
                new_timers.append((due, next(self._order), timer))
                self._wake()

        return set_timer

    def end_timers(self) -> None:
        self._new_timers: list[tuple[float, int, Timer]] = []
        self._timers: list[tuple[float, int, Timer]] = []
        self._sweep_at = 64
        self._left_in_round = 0
        self._round_began: float | None = None

    def next_due(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def _begin_round(self) -> None:
        while self._new_timers:
            heapq.heappush(self._timers, self._new_timers.pop())
        if len(self._timers) >= self._sweep_at:
            self._timers = sorted(item for item in self._timers if not item[2]._cancelled)
            self._sweep_at = 64 + 2 * len(self._timers)
        self._left_in_round = len(self._messages)

    def take(self, now: float) -> tuple[Any] | None:
        """Return the next message, in a tuple since None is one too. After None, a new round begins."""
        if self._round_began is None:
            if not (self._messages or self._timers or self._new_timers):
                return None
            self._begin_round()
            self._round_began = now
        if self._left_in_round:
            self._left_in_round -= 1
            return (self._messages.popleft(),)
        while self._timers and self._timers[0][0] <= self._round_began:
            timer = heapq.heappop(self._timers)[2]
            # Read before the flag, which another thread sets before it clears the message.
            message = timer._message
            if not timer._cancelled:
                return (message,)
        self._round_began = None
        return None
