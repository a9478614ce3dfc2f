"""Giving a stopped watcher more shards. A row's shard follows from its key, so no object's row changes."""

import msgspec

from watcher.journal.shard_positions import multiplied
from watcher.journal.sql.database import Database
from watcher.journal.sql.fence import VOID, encode
from watcher.journal.sql.shard_fence import beginning, decode_progress
from watcher.model.errors import ConfigError


def reshard(database: Database, name: str, count: int) -> int:
    """Return how many shards there were, or 0. Call it with the name claimed. It is one transaction."""
    with database.transaction():
        ((watcher, epoch, old, stored, running),) = database.query(
            "UPDATE watcher_names SET epoch = epoch + 1 WHERE name = ? "
            "RETURNING id, epoch, shards, progress, running",
            name,
        )
        if old and count % old:
            raise ConfigError(
                f"{name} has {old} shards, and {count} is no multiple of that, so nothing was changed.\n"
                f"Take a multiple, such as {2 * old}, or start afresh with `watcher journal reset {name}`."
            )
        if old:
            _multiply(database, watcher, old, count)
        else:
            held, progress = encode(list(range(count))), decode_progress(stored)
            database.insert("watcher_shards", [(watcher, epoch, held, VOID, stored, running)])
            database.query("UPDATE watcher_positions SET epoch = ? WHERE watcher = ?", epoch, watcher)
            stored = encode(beginning(progress)) if progress and progress.started else None
        database.query(
            "UPDATE watcher_names SET shards = ?, progress = ?, running = '[]' WHERE id = ?",
            count,
            stored,
            watcher,
        )
    return int(old)


def _multiply(database: Database, watcher: int, old: int, new: int) -> None:
    for epoch, text, stored in database.query(
        f"UPDATE watcher_shards SET stamp = {VOID} WHERE watcher = ? RETURNING epoch, held, progress", watcher
    ):
        held, progress = msgspec.json.decode(text, type=set[int]), decode_progress(stored)
        database.query(
            "UPDATE watcher_shards SET held = ?, progress = ? WHERE watcher = ? AND epoch = ?",
            encode([shard for shard in range(new) if shard % old in held]),
            encode(multiplied(progress, old, new)) if progress else None,
            watcher,
            epoch,
        )
