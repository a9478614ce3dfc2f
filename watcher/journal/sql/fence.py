"""The check that begins each write: the rows are still ours, and hold all that we have committed.

Each try at a write leaves the next number in the watcher's `stamp`. The stored stamp must lie between that of
the last commit that was answered and that of the last try, which may have been committed unanswered. A copy
of the database that lacks a commit has a lower one. Stamps begin at random, since two owners on either side
of a failover can have the same epoch.
"""

import secrets
from collections.abc import Collection
from typing import Any

import msgspec

from watcher.journal.records import Progress
from watcher.journal.sql.database import Database
from watcher.journal.sql.schema import read_format, watcher_tables
from watcher.model.errors import JournalRolledBack, JournalTaken

VOID = -1
"""A stamp that nobody has."""


class Fence:
    """Use it with the database's lock held. Making one takes the name over, in the caller's transaction."""

    holder = 0
    """The epoch under which its positions are stored. Only shards have several holders at once."""
    first_number = 1
    """The lowest number that a new event or body may have."""
    _table = "watcher_names"
    _row = "id = ? AND epoch = ? AND stamp BETWEEN ? AND ?"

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

    def read(self) -> tuple[str | None, str]:
        """Return the stored progress and running set."""
        sql = f"SELECT progress, running FROM {self._table} WHERE {self._row}"
        for progress, running in self._database.query(sql, *self._ours()):
            return progress, running
        raise self._loss()

    def record(self, running: Collection[int], progress: Progress | None) -> None:
        """The usual `write`."""
        encoded = encode(progress) if progress else None
        self.write("running = ?, progress = coalesce(?, progress)", encode(running), encoded)

    def write(self, assignments: str, *values: Any) -> None:
        """Change the watcher's own row, first in a transaction. Call `committed` once that has succeeded."""
        ours = self._ours()
        self._tried += 1
        sql = f"UPDATE {self._table} SET stamp = ?, {assignments} WHERE {self._row} RETURNING epoch"
        if not self._database.query(sql, self._tried, *values, *ours):
            raise self._loss()

    def committed(self) -> None:
        self._answered = self._tried

    def select(self, sql: str, *values: Any) -> list[Any]:
        """Run a query that ends in a WHERE clause, on rows that are ours."""
        exists = f"EXISTS (SELECT 1 FROM {self._table} WHERE {self._row})"
        rows = self._database.query(f"{sql} AND {exists}", *values, *self._ours())
        if not rows and not self._database.query(f"SELECT 1 WHERE {exists}", *self._ours()):
            raise self._loss()
        return rows

    def discard(self) -> None:
        """Leave nothing behind of a first start that failed. Call it in a transaction."""
        self.write("progress = NULL")
        self._database.erase(self.id, watcher_tables())
        self._database.query("DELETE FROM watcher_names WHERE id = ?", self.id)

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
        return self._rolled_back()

    def _rolled_back(self) -> JournalRolledBack:
        return JournalRolledBack(
            f"the journal {self._database.label} lacks the last commits of {self._name}, "
            "as after a failover or a restore"
        )


def depose(database: Database, name: str) -> int:
    """Keep whoever has a name or any of its shards from writing again, and return its id."""
    ((id,),) = database.query("UPDATE watcher_names SET epoch = epoch + 1 WHERE name = ? RETURNING id", name)
    if read_format(database) > 1:
        database.query(f"UPDATE watcher_shards SET stamp = {VOID} WHERE watcher = ?", id)
    return int(id)


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
