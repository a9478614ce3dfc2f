"""Where an event can come from, and what each origin allows. A new origin is a row of `ORIGINS`."""

from typing import Literal

from msgspec import Struct

Origin = Literal[
    "initial", "watch", "relist", "resync", "replay", "revisit", "scope", "related", "outbox", "replaced"
]


class Allows(Struct, frozen=True):
    delivery: bool = True
    """A hook is given it. Otherwise it only clears up, in its turn."""
    filtering: bool = True
    """The option `events` applies."""
    debounce: bool = False
    """A `modified` waits for its burst to end."""
    merging: bool = True
    """It can stand for its object's event before it, and be stood for by the next."""
    overtaking: bool = True
    """Where only the newest state counts, a newer change replaces it."""
    overflow: bool = False
    """It is taken in whether or not there is room, so past `max_pending` it becomes a dead letter."""
    quarantine: bool = True
    """After a kill it runs alone, as what may have caused that."""
    holds_synced: bool = False
    in_order: bool = True
    """It is no older than its object's earlier events, and its object is the one that the index knows."""
    has_own_body: bool = False
    """Its body is a copy that goes with it, and not the index's."""


ORIGINS: dict[str, Allows] = {
    "initial": Allows(holds_synced=True),
    "watch": Allows(debounce=True),
    "relist": Allows(debounce=True),
    "scope": Allows(),
    "resync": Allows(),
    "related": Allows(),
    "revisit": Allows(filtering=False, merging=False),
    "replay": Allows(filtering=False, merging=False, overtaking=False, in_order=False, has_own_body=True),
    "outbox": Allows(merging=False, overflow=True, quarantine=False, has_own_body=True),
    "replaced": Allows(delivery=False, merging=False, quarantine=False),
}
