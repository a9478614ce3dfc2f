"""Starting a few triggers at a time. Pure.

Thousands of handshakes and lists at once would flood the API server, and leave the heap full of holes.
"""

import math
from collections.abc import Callable

MOST_AT_ONCE = 24
# A start that takes longer than this no longer counts, so slow ones cannot keep the rest waiting.
PATIENCE = 1.0
_LOOK_AGAIN = 0.05


class Starts:
    def __init__(self) -> None:
        self._under_way: list[tuple[float, Callable[[], bool]]] = []
        self._looked_at = -math.inf

    def admit(self, is_starting: Callable[[], bool], now: float) -> bool:
        """Return whether one more may start. It then counts for as long as `is_starting()`."""
        if len(self._under_way) >= MOST_AT_ONCE and now >= self._looked_at + _LOOK_AGAIN:
            self._looked_at = now
            self._under_way = [
                (at, still) for at, still in self._under_way if now < at + PATIENCE and still()
            ]
        if has_room := len(self._under_way) < MOST_AT_ONCE:
            self._under_way.append((now, is_starting))
        return has_room
