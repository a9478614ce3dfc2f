"""One worker's messages and timers."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from watcher.model.errors import WatcherError

LIMIT = 100_000


@dataclass(eq=False, slots=True)
class Envelope:
    """A message, and how its hook has fared with it so far."""

    message: Any
    was_sent: bool = False
    """Such a message outlasts the instance and keeps its place in line. A timer or a signal does neither."""
    cancelled: bool = False
    retries: int = 0
    waited: float = 0.0
    """The seconds of `retry_for` that it has used."""


class Timer:
    """A message that `send_after` will deliver."""

    def __init__(self, message: Any) -> None:
        self._envelope = Envelope(message)

    def cancel(self) -> None:
        """Take the message back, unless its hook has begun. Safe from any thread."""
        self._envelope.cancelled, self._envelope.message = True, None


class Mailbox:
    """Messages go in rounds, with one event between, so that a hook that sends to itself starves nothing.

    Senders only append to a deque and call `wake`. They take no lock, so a signal handler can send too.
    The rest belongs to the worker's thread.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._messages: deque[Envelope] = deque()
        self._held_until: float | None = None
        """When the first of the sent messages comes again."""
        self._order = itertools.count()
        self.end_timers()

    def __len__(self) -> int:
        return len(self._messages)

    def check_room(self) -> None:
        if len(self._messages) >= LIMIT:
            raise WatcherError(f"the watcher has {LIMIT} messages waiting. Send them more slowly.")

    def put(self, message: Any) -> None:
        self.check_room()
        self._messages.append(Envelope(message, was_sent=True))
        self._wake()

    def timer_setter(self) -> Callable[[float, Timer], None]:
        """Return a function that sets a timer, and that does nothing after the next `end_timers`."""
        new_timers = self._new_timers

        def set_timer(due: float, timer: Timer) -> None:
            if new_timers is self._new_timers:
                new_timers.append((due, next(self._order), timer._envelope))
                self._wake()

        return set_timer

    def end_timers(self) -> None:
        self._new_timers: list[tuple[float, int, Envelope]] = []
        self._timers: list[tuple[float, int, Envelope]] = []
        self._sweep_at = 64
        self._left_in_round = 0
        self._round_began: float | None = None

    def next_due(self) -> float | None:
        times = (self._timers[0][0] if self._timers else None, self._held_until)
        return min((time for time in times if time is not None), default=None)

    def put_back(self, envelope: Envelope, until: float) -> None:
        if envelope.was_sent:
            self._messages.appendleft(envelope)
            self._held_until, self._left_in_round = until, 0
        else:
            heapq.heappush(self._timers, (until, next(self._order), envelope))

    def _begin_round(self, now: float) -> None:
        while self._new_timers:
            heapq.heappush(self._timers, self._new_timers.pop())
        if len(self._timers) >= self._sweep_at:
            self._timers = sorted(item for item in self._timers if not item[2].cancelled)
            self._sweep_at = 64 + 2 * len(self._timers)
        if self._held_until is not None and self._held_until <= now:
            self._held_until = None
        self._left_in_round = len(self._messages) if self._held_until is None else 0

    def take(self, now: float) -> tuple[Envelope, Any] | None:
        """Return the next message, beside its envelope. After None, a new round begins."""
        if self._round_began is None:
            if not (self._messages or self._timers or self._new_timers):
                return None
            self._begin_round(now)
            self._round_began = now
        if self._left_in_round:
            self._left_in_round -= 1
            envelope = self._messages.popleft()
            return envelope, envelope.message
        while self._timers and self._timers[0][0] <= self._round_began:
            envelope = heapq.heappop(self._timers)[2]
            # Read before the flag, which another thread sets before it clears the message.
            message = envelope.message
            if not envelope.cancelled:
                return envelope, message
        self._round_began = None
        return None
