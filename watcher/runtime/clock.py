"""Time, behind a class that tests replace, and the delays that grow with failures."""

import random
import time
from collections.abc import Callable

LONGEST_DELAY = 30.0


def growing_delay(failures: int) -> float:
    """Half a second after the first failure in a row, doubling up to a limit."""
    delay: float = 0.5 * 2 ** min(failures - 1, 16)
    return min(delay, LONGEST_DELAY)


class Clock:
    # Not a method, since an event reads it ten times, and each frame shows in the cost of a quiet stream.
    now: Callable[[], float] = time.monotonic
    """Seconds that never go back, for deadlines."""

    def wall(self) -> float:
        """Unix time, for what outlives the process."""
        return time.time()

    def delay(self, failures: int) -> float:
        """How long to wait after this many failures in a row."""
        delay = growing_delay(failures)
        return delay if delay < LONGEST_DELAY else self.spread(LONGEST_DELAY)

    def spread(self, delay: float) -> float:
        # Objects that failed together would otherwise come back together for ever.
        return delay * random.uniform(0.5, 1)
