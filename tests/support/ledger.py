"""Judging what a watcher delivered against what was written, by the delivery contract and no more loosely."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple


class Change(NamedTuple):
    """`n` is the number of the write that gave the object this state, and `old` that of the state before."""

    type: str
    name: str
    uid: str
    n: int
    old: int | None
    origin: str = "watch"


@dataclass
class Life:
    """What one process delivered, as ids and changes, and whether it then stopped cleanly."""

    deliveries: list[tuple[str, Change]]
    clean: bool


@dataclass
class Ledger:
    """`expiries` holds the number of writes made before each loss of the server's history.

    A watch must deliver a write between any two of those, so that no gap is repaired twice.
    """

    writes: list[Change] = field(default_factory=list)
    expiries: list[int] = field(default_factory=list)

    def check(self, lives):
        """Raise AssertionError unless the lives kept the contract. Return what was counted."""
        changes = {}
        for life in lives:
            for id, change in life.deliveries:
                assert changes.setdefault(id, change) == change, f"two changes share an id: {change}"
        delivered = set(changes.values())
        assert len(delivered) == len(changes), "a repeat has a new id"
        due, gaps = self._due(delivered)
        assert not delivered - set(due), f"should not have come: {sorted(delivered - set(due), key=str)[:10]}"
        assert not set(due) - delivered, f"lost: {[each for each in due if each not in delivered][:10]}"
        _check_order(due, lives)
        return {
            "writes": len(self.writes),
            "events": len(due),
            "repeats": sum(len(life.deliveries) for life in lives) - len(due),
            "repairs": gaps,
        }

    def _due(self, delivered):
        """Every write, but for runs that an expiry hid from the watch: each of those gives its difference."""
        due, state, gaps = [], {}, 0
        for watched, run in groupby(enumerate(self.writes), lambda numbered: numbered[1] in delivered):
            numbers, writes = zip(*run, strict=True)
            before = dict(state)
            for write in writes:
                state[write.name] = None if write.type == "deleted" else write
            if watched:
                due += writes
                continue
            expired = any(numbers[0] <= expiry <= numbers[-1] + 1 for expiry in self.expiries)
            assert expired, f"lost, though the server had the history: {writes[:10]}"
            due += _difference(before, state)
            gaps += 1
        return due, gaps


def _difference(before, after):
    for name, now in after.items():
        was = before.get(name)
        same_object = was and now and was.uid == now.uid
        if was and not same_object:
            yield Change("deleted", name, was.uid, was.n, was.n, "relist")
        if now and not same_object:
            yield Change("created", name, now.uid, now.n, None, "relist")
        if same_object and was != now:
            yield Change("modified", name, now.uid, now.n, was.n, "relist")


def _check_order(due, lives):
    """A process goes through each name's events one by one, from a point that no clean stop has passed."""
    places, lengths = {}, defaultdict(int)
    for change in due:
        places[change] = lengths[change.name]
        lengths[change.name] += 1
    reached, settled = defaultdict(int), defaultdict(int)
    for life in lives:
        following = {}
        for _, change in life.deliveries:
            name, place = change.name, places[change]
            assert place == following.get(name, place) <= reached[name], f"out of order: {change}"
            assert place >= settled[name], f"repeated after a clean stop: {change}"
            following[name] = place + 1
            reached[name] = max(reached[name], place + 1)
        if life.clean:
            settled.update(following)
