"""Each object's memo and next revisit, and what a finished event does to them."""

import math
import os

from msgspec.structs import replace

from watcher.journal.records import REVISIT_SALT, Entry, Remembered
from watcher.model.events import EventType
from watcher.model.notes import Notes
from watcher.runtime.clock import Clock


class Memos:
    """Safe from any thread, as long as one object is handled by one thread at a time."""

    def __init__(self, by_uid: dict[str, Remembered], clock: Clock) -> None:
        self.by_uid = by_uid
        self._clock = clock

    def read(self, uid: str) -> str:
        remembered = self.by_uid.get(uid)
        return remembered.memo if remembered else ""

    def finish(self, entry: Entry, delivered: bool, notes: Notes | None) -> Remembered | None:
        """Return the object's record if it has changed. An empty one is to be removed."""
        before = after = self.by_uid.get(entry.uid) or Remembered(entry.key)
        if delivered and entry.salt == after.revisit_id:
            after = replace(after, revisit_id=None, revisit_at=None)
        if notes and entry.uid in notes.texts:
            after = replace(after, memo=notes.texts[entry.uid])
        if notes and entry.uid in notes.revisits:
            after = self._with_revisit(after, notes.revisits[entry.uid])
        if notes and entry.uid in notes.unconfirmed:
            after = replace(after, set_at=-math.inf)
        if entry.type is EventType.DELETED:
            after = Remembered(entry.key)
        if after == before or (after.is_empty and before.is_empty):
            return None
        if after.is_empty:
            del self.by_uid[entry.uid]
        else:
            self.by_uid[entry.uid] = after
        return after

    def _with_revisit(self, remembered: Remembered, after: float | None) -> Remembered:
        if after is None:
            return replace(remembered, revisit_id=None, revisit_at=None)
        id, at = REVISIT_SALT + os.urandom(8).hex(), self._clock.wall() + after
        return replace(remembered, revisit_id=id, revisit_at=at, set_at=self._clock.now())
