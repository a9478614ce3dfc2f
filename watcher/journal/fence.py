"""The check that begins each write: the rows are still ours, and hold all that we have committed.

Each try at a write leaves the next number in the watcher's `stamp`. The stored stamp must lie between that of
the last commit that was answered and that of the last try, which may have been committed unanswered. A copy
of the database that lacks a commit has a lower one. Stamps begin at random, since two owners on either side
of a failover can have the same epoch.
"""

import secrets
from typing import Any

from watcher.journal.database import Database
from watcher.model.errors import JournalRolledBack, JournalTaken

_OURS = "id = ? AND epoch = ? AND stamp BETWEEN ? AND ?"


class Fence:
    """Use it with the database's lock held. Making one takes the name over, in the caller's transaction."""

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name
        self._answered = self._tried = secrets.randbits(62)
        ((self.id, self._epoch),) = database.query(
            "INSERT INTO watcher_names (name, epoch, stamp) VALUES (?, 1, ?) ON CONFLICT (name) "
            "DO UPDATE SET epoch = watcher_names.epoch + 1, stamp = excluded.stamp RETURNING id, epoch",
            name,
            self._tried,
        )

    def write(self, assignments: str, *values: Any) -> None:
        """Change the watcher's own row, first in a transaction. Call `committed` once that has succeeded."""
        ours = self._ours()
        self._tried += 1
        sql = f"UPDATE watcher_names SET stamp = ?, {assignments} WHERE {_OURS} RETURNING id"
        if not self._database.query(sql, self._tried, *values, *ours):
            raise self._loss()

    def committed(self) -> None:
        self._answered = self._tried

    def select(self, sql: str, *values: Any) -> list[Any]:
        """Run a query that ends in a WHERE clause, on rows that are ours."""
        exists = f"EXISTS (SELECT 1 FROM watcher_names WHERE {_OURS})"
        rows = self._database.query(f"{sql} AND {exists}", *values, *self._ours())
        if not rows and not self._database.query(f"SELECT 1 WHERE {exists}", *self._ours()):
            raise self._loss()
        return rows

    def _ours(self) -> tuple[int, ...]:
        return (self.id, self._epoch, self._answered, self._tried)

    def _loss(self) -> JournalTaken:
        name, label = self._name, self._database.label
        found = self._database.query("SELECT id, epoch FROM watcher_names WHERE name = ?", name)
        if not found:
            return JournalTaken(
                f"{name} is no longer in the journal {label}: it was reset, "
                "or the database was restored from before its first start"
            )
        ((id, epoch),) = found
        if id != self.id or epoch > self._epoch:
            return JournalTaken(f"another process has taken {name} over in the journal {label}")
        return JournalRolledBack(
            f"the journal {label} lacks the last commits of {name}, as after a failover or a restore"
        )
