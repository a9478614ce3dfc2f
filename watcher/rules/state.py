"""The states of one rule on one object. Pure: it takes the time as an argument.

inactive ──holds──▶ pending ──has held for `for`──▶ firing
    ▲                  │                               │
    └──stops holding───┴───────────resolves────────────┘
"""

from typing import NamedTuple


class Alert(NamedTuple):
    """A rule that is pending or firing. An inactive one has no state."""

    since: float
    """The Unix time at which the condition was first seen to hold."""
    token: str = ""
    """Once it fires, what tells this firing from any other."""


class Seen(NamedTuple):
    """What one event shows of one rule."""

    holds: bool | None
    """None if the condition has failed to evaluate."""
    origin: str
    now: float


def step(alert: Alert | None, seen: Seen, wait: float, token: str) -> Alert | None:
    """Return the next state. `wait` is the rule's `for`, and `token` is for a firing that begins now."""
    if alert and alert.token:
        return None if seen.holds is False else alert
    if not seen.holds:
        return None
    alert = alert or Alert(seen.now)
    if seen.origin == "revisit":
        is_due = seen.now >= alert.since + wait
    else:
        # After a restart, the event that ends the condition may be right behind this one, however long ago
        # it began. Only a revisit is known to show the present. The same goes for the look at each start.
        is_due = not wait and seen.origin != "resync"
    return Alert(alert.since, token) if is_due else alert
