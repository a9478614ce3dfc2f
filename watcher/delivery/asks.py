"""`watcher pending retry` and `skip`, as a running watcher obeys them. Pure.

Both make the event due at once. The worker that takes a skipped event makes it a dead letter without calling
the hook, so a call that is under way is never cut short, and each object's order holds.
"""

from collections.abc import Mapping

from watcher.delivery.queue import Queue
from watcher.journal.waiting import PendingAction, by_object


class Asks:
    """Its owner holds the lock, except to read `skipped` and `lent`."""

    def __init__(self) -> None:
        self.skipped: set[int] = set()
        self.lent: dict[int, dict[int, PendingAction]] = {}
        """By worker, what was asked of events that it may hold in the parts of a failed batch."""

    def apply(self, asks: Mapping[int, PendingAction], queue: Queue, workers: range, now: float) -> None:
        firsts = {first.seq: first for first, _ in by_object(queue.entries()) if first.seq in asks}
        self.skipped = {seq for seq in firsts if asks[seq] is PendingAction.SKIP}
        for first in firsts.values():
            first.due = min(first.due, now)
            queue.hurry(first.key, now)
        for worker in workers if firsts else ():
            self.lent[worker] = {**self.lent.get(worker, {}), **{seq: asks[seq] for seq in firsts}}
