"""Giving a stopped watcher more shards. A row's shard follows from its key, so no object's row changes."""

import msgspec
from msgspec.structs import replace

from watcher.journal.sql.database import Database, encode
from watcher.journal.sql.fence import decode_progress, depose
from watcher.journal.sql.rows import read_positions, write_positions
from watcher.model.errors import ConfigError


def reshard(database: Database, name: str, count: int) -> int:
    """Return how many shards there were, or 0. Call it with the name claimed. It is one transaction."""
    with database.transaction():
        watcher = depose(database, name)
        ((old,),) = database.query("SELECT shards FROM watcher_names WHERE id = ?", watcher)
        if old and count % old:
            raise ConfigError(
                f"{name} has {old} shards, and {count} is no multiple of that, so nothing was changed.\n"
                f"Take a multiple, such as {2 * old}, or start afresh with `watcher journal reset {name}`."
            )
        _multiply(database, watcher, old or 1, count)
        database.query("UPDATE watcher_names SET shards = ? WHERE id = ?", count, watcher)
    return int(old)


def _multiply(database: Database, watcher: int, old: int, new: int) -> None:
    def heirs(*shards: int) -> tuple[int, ...]:
        return tuple(shard for shard in range(new) if shard % old in shards)

    sql = "SELECT epoch, held, progress FROM watcher_holders WHERE watcher = ?"
    for epoch, held, stored in database.query(sql, watcher):
        progress = decode_progress(stored)
        database.query(
            "UPDATE watcher_holders SET held = ?, progress = ? WHERE watcher = ? AND epoch = ?",
            encode(heirs(*msgspec.json.decode(held, type=list[int]))),
            progress and encode(replace(progress, fresh=heirs(*progress.fresh))),
            watcher,
            epoch,
        )
        positions = {
            stream: replace(
                its, other_parts=tuple((n, where, at) for s, where, at in its.other_parts for n in heirs(s))
            )
            for stream, its in read_positions(database, watcher, epoch).items()
        }
        write_positions(database, watcher, epoch, positions)
