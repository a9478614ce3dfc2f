"""Taking shards over in the journal, and fencing the writes to them.

Each takeover draws the watcher's next epoch, and has a row in `watcher_shards` that lists the shards of that
epoch. The row holds what `watcher_names` holds for a watcher that has no shards: the stamp, the progress and
the running set. So a write costs the same however many shards a replica has. Taking even one shard from a row
voids its stamp, and its former holder can commit nothing more.
"""

import secrets
from collections.abc import Collection

import msgspec

from watcher.journal.records import Progress
from watcher.journal.shard_positions import ShardPositions, merge
from watcher.journal.sql.database import Database
from watcher.journal.sql.fence import VOID, Fence, encode
from watcher.journal.sql.schema import read_format, watcher_tables
from watcher.model.errors import ConfigError, JournalTaken
from watcher.model.shards import Shards

# Each epoch numbers its events and bodies in a range of its own, above those of all earlier epochs.
_RANGE_BITS = 40
# A replica whose takeover has lasted for so many seconds is paused, and holds up all others.
_LONGEST_TAKEOVER = 5.0


def check_shard_count(database: Database, name: str, count: int) -> None:
    """Raise ConfigError if the journal has the name with another number of shards. 0 is none."""
    column = "shards" if read_format(database) > 1 else "0"
    for (stored,) in database.query(f"SELECT {column} FROM watcher_names WHERE name = ?", name):
        if stored == count:
            continue
        keep = f"--shards {stored} and a Lease" if stored else "no --shards"
        if count and not (stored and count % stored):
            change = f"stop it everywhere and run `watcher journal reshard {name} {count}`"
        else:
            change = f"start afresh with `watcher journal reset {name}`, since shards can only be multiplied"
        raise ConfigError(
            f"the journal {database.label} has {name} with {stored or 'no'} shards, "
            f"and it would now start with {count or 'none'}.\nStart it with {keep}, or {change}."
        )


def register(database: Database, name: str, count: int) -> tuple[int, int, str | None]:
    """Return the name's id, its next epoch and its progress. Its row stays locked in the transaction."""
    ((id, epoch, progress),) = database.query(
        "INSERT INTO watcher_names (name, epoch, shards) VALUES (?, 1, ?) ON CONFLICT (name) "
        "DO UPDATE SET epoch = watcher_names.epoch + 1 RETURNING id, epoch, progress",
        name,
        count,
    )
    check_shard_count(database, name, count)
    return id, epoch, progress


class ShardFence(Fence):
    """Making one takes the shards over, in the caller's transaction."""

    _table = "watcher_shards"
    _row = "watcher = ? AND epoch = ? AND stamp BETWEEN ? AND ?"

    def __init__(self, database: Database, name: str, shards: Shards) -> None:
        self._database = database
        self._name = name
        self._answered = self._tried = secrets.randbits(62)
        self._shards = shards
        database.end_writer("watcher_names WHERE name = ?", name, after=_LONGEST_TAKEOVER)
        self.id, self._epoch, begun = register(database, name, shards.count)
        self.holder = self._epoch
        self.first_number = self._epoch << _RANGE_BITS
        self._published = self._publishing = decode_progress(begun)
        self._take()

    def _take(self) -> None:
        database, shards, parts, running = self._database, self._shards, [], set()
        for epoch, text in database.query(
            "SELECT epoch, held FROM watcher_shards WHERE watcher = ? ORDER BY epoch DESC", self.id
        ):
            held = msgspec.json.decode(text, type=frozenset[int])
            if not held & shards.held:
                continue
            row, where = (self.id, epoch), "WHERE watcher = ? AND epoch = ?"
            database.end_writer(f"watcher_shards {where}", *row)
            ((stored, marked),) = database.query(
                f"UPDATE watcher_shards SET stamp = {VOID}, held = ? {where} RETURNING progress, running",
                encode(sorted(held - shards.held)),
                *row,
            )
            running |= msgspec.json.decode(marked, type=set[int])
            if progress := decode_progress(stored):
                rows = dict(database.query(f"SELECT stream, version FROM watcher_positions {where}", *row))
                parts.append(ShardPositions(progress, rows, Shards(shards.count, held & shards.held)))
            for table in ("shards", "positions") if held <= shards.held else ():
                database.many(f"DELETE FROM watcher_{table} {where}", [row])
        if len({part.progress.bare_kind for part in parts if part.started}) > 1:
            raise ConfigError(
                f"the shards of {self._name} were begun for different kinds.\n"
                f"Give every replica the same options, after `watcher journal reset {self._name}`."
            )
        subjects = [part.progress.subject for part in parts if part.started]
        merged = merge(shards, parts, self._published)
        self.adopted_from = next(
            (was for was in subjects if merged and was.differences(merged.progress.subject)), None
        )
        stored = encode(merged.progress) if merged else None
        row = (self.id, self._epoch)
        database.insert(
            "watcher_shards", [(*row, encode(sorted(shards.held)), self._tried, stored, encode(running))]
        )
        database.insert("watcher_positions", [(*row, *at) for at in merged.rows.items()] if merged else [])

    def record(self, running: Collection[int], progress: Progress | None) -> None:
        self._publishing = self._published
        if progress and progress.started:
            self._publishing = beginning(progress)
        if self._publishing != self._published:
            # Before our own row, which is the order in which a takeover locks the two.
            sql = "UPDATE watcher_names SET progress = ? WHERE id = ?"
            self._database.many(sql, [(encode(self._publishing), self.id)])
        super().record(running, progress)

    def committed(self) -> None:
        super().committed()
        self._published = self._publishing

    def discard(self) -> None:
        query = self._database.query
        if query("SELECT 1 FROM watcher_names WHERE id = ? AND progress IS NULL FOR UPDATE", self.id):
            query("DELETE FROM watcher_shards WHERE watcher = ? AND epoch = ?", self.id, self._epoch)
            if not query("SELECT 1 FROM watcher_shards WHERE watcher = ?", self.id):
                self._database.erase(self.id, watcher_tables())
                query("DELETE FROM watcher_names WHERE id = ?", self.id)

    def _loss(self) -> JournalTaken:
        sql = f"SELECT 1 FROM watcher_shards WHERE watcher = ? AND epoch = ? AND stamp <> {VOID}"
        return self._rolled_back() if self._database.query(sql, self.id, self._epoch) else super()._loss()


def beginning(progress: Progress) -> Progress:
    """Return what `watcher_names` keeps for a watcher with shards: what it watches, and no position."""
    return Progress(
        progress.subject, started=progress.started, bare=progress.bare, previous=progress.previous
    )


def decode_progress(text: str | None) -> Progress | None:
    return msgspec.json.decode(text, type=Progress) if text else None
