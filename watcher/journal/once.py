"""The keys that `once` has used, at a cost that grows only with the keys that are written."""

from watcher.journal.records import EXPIRED, UsedKeys

# An object with no more keys than this is pruned at each write, and needs no counter.
_FEW = 8


class OnceKeys:
    """Safe from any thread, as long as one object is handled by one thread at a time."""

    def __init__(self, by_uid: dict[str, UsedKeys]) -> None:
        self.by_uid = by_uid
        self._until_pruning: dict[str, int] = {}
        """How many more keys must be written to an object to pay for a look at all of its keys."""

    def use(self, uid: str, used: UsedKeys, now: float) -> UsedKeys:
        """Record the keys, and return the changes to store."""
        marks = self.by_uid.setdefault(uid, {})
        changes: UsedKeys = {}
        left = self._until_pruning.pop(uid, 0) - len(used)
        if left <= 0:
            changes = {
                key: EXPIRED for key, free_at in marks.items() if free_at is not None and free_at <= now
            }
            for key in changes:
                del marks[key]
            left = len(marks) if len(marks) > _FEW else 0
        if left:
            self._until_pruning[uid] = left
        marks.update(used)
        return changes | used

    def forget(self, uid: str) -> bool:
        """Return whether the object had any keys."""
        self._until_pruning.pop(uid, None)
        return bool(self.by_uid.pop(uid, None))
