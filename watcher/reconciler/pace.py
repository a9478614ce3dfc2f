"""When an object's passes feed on themselves, and must be slowed down. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from watcher.reconciler.reads import Target

FREE_PASSES = 10
# Longer than the longest pause that a restless object is given, so that two which fight stay slow.
_CALM = 60.0


@dataclass(slots=True)
class Pace:
    """Counts the passes in a row that wrote, and either repeated a write or were woken only by their own.

    A pass that writes something new for an outside reason ends the count, so a busy object is never slowed.
    """

    restless: int = 0
    _last_writes: Mapping[Target, int] = field(default_factory=dict)
    _wrote_at: float = 0.0
    _has_just_written: bool = False

    def passed(self, causes: Collection[Target], writes: Mapping[Target, int], now: float) -> int:
        """Take what woke a pass and a hash of each of its writes. Return the count past FREE_PASSES."""
        last, follows_a_write, self._has_just_written = (
            self._last_writes,
            self._has_just_written,
            bool(writes),
        )
        if not writes:
            return 0
        repeats = not last.items().isdisjoint(writes.items())
        woke_itself = follows_a_write and causes and all(cause in last for cause in causes)
        self.restless = self.restless + 1 if (repeats or woke_itself) and now < self._wrote_at + _CALM else 0
        self._last_writes, self._wrote_at = writes, now
        return max(0, self.restless - FREE_PASSES + 1)
