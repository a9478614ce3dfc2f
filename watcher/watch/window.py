"""How long to ask each watch to last, given what stands between us and the server. Pure."""

import math
import random

# The seconds that a watch lasts. They vary, so that many watchers do not reconnect together.
USUAL = (80, 89)
# No load balancer is taken to have a limit below this many seconds.
SHORTEST_LIMIT = 5.0
# A cut may have been chance, or the limit may have been raised, so the usual window is tried again.
MEMORY = 900.0
# The window of a watch that only has to show that watches work.
TRIAL = 1


class Window:
    """A watch that ends by itself brings a bookmark. One that is cut leaves our resourceVersion to expire."""

    def __init__(self) -> None:
        self.headers_are_held = False
        """A gateway holds a watch's headers until the first event, or until the watch ends."""
        self._limit = math.inf
        self._cut_at = -math.inf

    def next(self, now: float, in_doubt: bool) -> int:
        """`in_doubt` says that somebody waits to learn whether the server accepts the watch."""
        if in_doubt and self.headers_are_held:
            return TRIAL
        usual = random.randint(*USUAL)
        if now - self._cut_at > MEMORY:
            return usual
        return max(1, min(usual, int(self._limit * random.uniform(0.7, 0.85))))

    def cut(self, now: float, age: float, window: int) -> bool:
        """Note a watch that ended at this age. Return whether a limit on connections would explain it.

        A limit on idle time is no more than the age, so a few cuts bring the window below that too.
        """
        if not SHORTEST_LIMIT <= age < window:
            return False
        self._limit, self._cut_at = age, now
        return True
