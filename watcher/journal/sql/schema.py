"""The journal's tables, as the steps that lead from each format to the next.

A new journal takes every step, so it is the same as a migrated one. To add a table or a column, add it to
the newest step if that is not released yet, or else add a step. List a new table in `_WATCHER_TABLES` too.
"""

import contextlib
from collections.abc import Callable

import msgspec

from watcher.journal.records import Progress, UsedKeys
from watcher.journal.sql.database import Database, escape, mark_slot, slot, unescape
from watcher.journal.sql.sealing import seal_rows
from watcher.model.errors import ConfigError
from watcher.model.events import decode
from watcher.model.secrets import hide_values

_FORMAT_1 = """
CREATE TABLE watcher_format (version INTEGER NOT NULL);
CREATE TABLE watcher_names (
    id {serial}, name TEXT NOT NULL UNIQUE, epoch BIGINT NOT NULL, progress TEXT, horizon BIGINT
);
CREATE TABLE watcher_bodies (
    watcher BIGINT NOT NULL, id BIGINT NOT NULL, json {bytes} NOT NULL, PRIMARY KEY (watcher, id)
);
CREATE TABLE watcher_objects (
    watcher BIGINT NOT NULL, slot TEXT NOT NULL, key TEXT NOT NULL, uid TEXT NOT NULL, version TEXT NOT NULL,
    body BIGINT NOT NULL, size BIGINT NOT NULL, PRIMARY KEY (watcher, slot)
) {narrow};
CREATE TABLE watcher_events (
    watcher BIGINT NOT NULL, seq BIGINT NOT NULL, key TEXT NOT NULL, uid TEXT NOT NULL,
    version TEXT NOT NULL, type TEXT NOT NULL, origin TEXT NOT NULL, body BIGINT NOT NULL, old BIGINT,
    size BIGINT NOT NULL, arrived DOUBLE PRECISION NOT NULL, salt TEXT NOT NULL, attempts BIGINT NOT NULL,
    crashes BIGINT NOT NULL, held DOUBLE PRECISION NOT NULL, forced INTEGER NOT NULL,
    PRIMARY KEY (watcher, seq)
) {narrow};
CREATE TABLE watcher_marks (
    watcher BIGINT NOT NULL, uid TEXT NOT NULL, marks TEXT NOT NULL, PRIMARY KEY (watcher, uid)
);
CREATE TABLE watcher_letters (
    watcher BIGINT NOT NULL, replay INTEGER NOT NULL, id TEXT NOT NULL, key TEXT NOT NULL, uid TEXT NOT NULL,
    version TEXT NOT NULL, type TEXT NOT NULL, origin TEXT NOT NULL, salt TEXT NOT NULL,
    attempts BIGINT NOT NULL, reason TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, body {bytes} NOT NULL,
    old {bytes}, slot TEXT NOT NULL, PRIMARY KEY (watcher, id)
);
CREATE INDEX watcher_letters_replay ON watcher_letters (watcher, replay)
"""

_FORMAT_2 = """
ALTER TABLE watcher_names ADD COLUMN running TEXT NOT NULL DEFAULT '[]';
ALTER TABLE watcher_names DROP COLUMN horizon;
ALTER TABLE watcher_names ADD COLUMN stamp BIGINT NOT NULL DEFAULT 0;
ALTER TABLE watcher_names ADD COLUMN shards INTEGER NOT NULL DEFAULT 0;
ALTER TABLE watcher_events ADD COLUMN due DOUBLE PRECISION NOT NULL DEFAULT 0;
ALTER TABLE watcher_events ADD COLUMN error TEXT NOT NULL DEFAULT '';
ALTER TABLE watcher_events ADD COLUMN ask INTEGER NOT NULL DEFAULT 0;
CREATE INDEX watcher_events_ask ON watcher_events (watcher, ask) WHERE ask > 0;
ALTER TABLE watcher_letters ADD COLUMN superseded INTEGER;
DROP TABLE watcher_marks;
CREATE TABLE watcher_marks (
    watcher BIGINT NOT NULL, uid TEXT NOT NULL, slot TEXT NOT NULL, key TEXT NOT NULL,
    free_at DOUBLE PRECISION, PRIMARY KEY (watcher, uid, slot)
) {narrow};
CREATE TABLE watcher_positions (
    watcher BIGINT NOT NULL, epoch BIGINT NOT NULL, stream TEXT NOT NULL, version TEXT,
    PRIMARY KEY (watcher, epoch, stream)
) {narrow};
CREATE TABLE watcher_shards (
    watcher BIGINT NOT NULL, epoch BIGINT NOT NULL, held TEXT NOT NULL, stamp BIGINT NOT NULL, progress TEXT,
    running TEXT NOT NULL, PRIMARY KEY (watcher, epoch)
) {narrow};
CREATE TABLE watcher_outbox (
    id {serial}, receiver TEXT NOT NULL, key TEXT NOT NULL, uid TEXT NOT NULL, version TEXT NOT NULL,
    type TEXT NOT NULL, slot TEXT NOT NULL, body {bytes} NOT NULL, arrived DOUBLE PRECISION NOT NULL
);
CREATE INDEX watcher_outbox_receiver ON watcher_outbox (receiver, id);
CREATE TABLE watcher_memos (
    watcher BIGINT NOT NULL, uid TEXT NOT NULL, key TEXT NOT NULL, memo TEXT NOT NULL, revisit_id TEXT,
    revisit_at DOUBLE PRECISION, PRIMARY KEY (watcher, uid)
)
"""

_FORMAT_3 = """
ALTER TABLE watcher_format ADD COLUMN has_old_pages INTEGER NOT NULL DEFAULT 0;
ALTER TABLE watcher_names ADD COLUMN sealed INTEGER NOT NULL DEFAULT 0;
UPDATE watcher_names SET epoch = epoch + 1;
UPDATE watcher_shards SET stamp = -1
"""

# The tables whose rows belong to one watcher, and the format that brought each.
_WATCHER_TABLES = {
    # First, so that erasing waits for a holder's write, and then leaves none of its rows.
    "shards": 2,
    "bodies": 1,
    "objects": 1,
    "events": 1,
    "marks": 1,
    "letters": 1,
    "memos": 2,
    "positions": 2,
}


def _to_format_1(database: Database) -> None:
    _execute(database, _FORMAT_1)
    database.query("INSERT INTO watcher_format VALUES (1)")


def _to_format_2(database: Database) -> None:
    """Every write of format 1 names `horizon`, so an older process can write nothing after this."""
    suspects: dict[int, list[int]] = {}
    for watcher, seq in database.query(
        "SELECT id, seq FROM watcher_names JOIN watcher_events ON watcher = id WHERE seq <= horizon"
    ):
        suspects.setdefault(watcher, []).append(seq)
    marks = []
    for name, watcher, uid, text in database.query(
        "SELECT name, id, uid, marks FROM watcher_names JOIN watcher_marks ON watcher = id"
    ):
        try:
            used = msgspec.json.decode(text, type=UsedKeys)
        except (TypeError, ValueError):
            raise database.corrupt(name) from None
        marks += [(watcher, uid, slot(key), escape(key), free_at) for key, free_at in used.items()]
    _execute(database, _FORMAT_2)
    database.many(
        "UPDATE watcher_names SET running = ? WHERE id = ?",
        [(msgspec.json.encode(seqs).decode(), watcher) for watcher, seqs in suspects.items()],
    )
    database.many(
        "INSERT INTO watcher_marks (watcher, uid, slot, key, free_at) VALUES (?, ?, ?, ?, ?)", marks
    )


def _to_format_3(database: Database) -> None:
    """The new epochs and stamps keep out an older process that had only lost its connection."""
    _execute(database, _FORMAT_3)
    marks = database.query("SELECT watcher, uid, slot, key FROM watcher_marks")
    database.many(
        "UPDATE watcher_marks SET slot = ? WHERE watcher = ? AND uid = ? AND slot = ?",
        [(mark_slot(uid, unescape(key)), watcher, uid, old) for watcher, uid, old, key in marks],
    )
    for watcher, progress in database.query("SELECT id, progress FROM watcher_names"):
        if _has_secrets(database, watcher, progress):
            _hide_values_in_errors(database, watcher)
            seal_rows(database, watcher, has_secrets=True)


def _hide_values_in_errors(database: Database, watcher: int) -> None:
    """Errors are not sealed, and earlier releases missed a value that was quoted or cut short."""
    body = "(SELECT json FROM watcher_bodies b WHERE b.watcher = t.watcher AND b.id = t.{})"
    for table, id, column, states in (
        ("letters", "id", "reason", "body, old"),
        ("events", "seq", "error", f"{body.format('body')}, {body.format('old')}"),
    ):
        source, row = f"FROM watcher_{table} t WHERE watcher = ?", f"AND {id} = ?"
        for which, text in database.query(f"SELECT {id}, {column} {source} AND {column} <> ''", watcher):
            for raw in filter(None, database.query(f"SELECT {states} {source} {row}", watcher, which)[0]):
                with contextlib.suppress(RecursionError, ValueError):
                    text = hide_values(text, decode(raw))
            database.many(
                f"UPDATE watcher_{table} SET {column} = ? WHERE watcher = ? {row}", [(text, watcher, which)]
            )


def _has_secrets(database: Database, watcher: int, text: str | None) -> bool:
    """Rows can outlast the scope that they were written for, and dead letters even its form of key."""
    with contextlib.suppress(TypeError, ValueError):
        progress = msgspec.json.decode(text or "", type=Progress)
        if progress.subject.has_secrets or progress.bare_kind == "secrets":
            return True
    for table in ("objects", "events"):
        sql = f"SELECT 1 FROM watcher_{table} WHERE watcher = ? AND key LIKE 'secrets//%' LIMIT 1"
        if database.query(sql, watcher):
            return True
    beginnings = database.query("SELECT substr(body, 1, 64) FROM watcher_letters WHERE watcher = ?", watcher)
    return any(b'"kind":"Secret"' in beginning for (beginning,) in beginnings)


_STEPS: tuple[Callable[[Database], None], ...] = (_to_format_1, _to_format_2, _to_format_3)
FORMAT = len(_STEPS)


def create(database: Database) -> None:
    """Make the tables. Call it in a transaction."""
    _take_steps(database, 0)


def migrate(database: Database) -> None:
    """Bring an older format up to date. Call it in a transaction, within `Database.changing_schema`."""
    if (found := read_format(database)) < FORMAT:
        refuse_if_in_older_use(database, found)
        database.lock_tables()
        # An older process may have started before the lock.
        refuse_if_in_older_use(database, found)
        _take_steps(database, found)
        # Even a Secret that was deleted long ago may still be in an unused page.
        database.query("UPDATE watcher_format SET has_old_pages = 1")


def read_format(database: Database) -> int:
    """Return the journal's format, or raise ConfigError if this release cannot read it."""
    ((found,),) = database.query("SELECT max(version) FROM watcher_format")
    if not isinstance(found, int) or found < 1:
        raise ConfigError(
            f"the journal {database.label} is corrupt: it does not say which format it has.\n"
            "Restore it from a backup, or use another journal."
        )
    if found > FORMAT:
        raise ConfigError(
            f"the journal {database.label} has format {found}, and this release reads 1 to {FORMAT}.\n"
            "Upgrade k8s-watcher, or use another journal."
        )
    return found


def refuse_if_older(database: Database) -> None:
    if (found := read_format(database)) < FORMAT:
        raise ConfigError(
            f"the journal {database.label} has format {found}, and this release's commands need {FORMAT}.\n"
            "Use the commands of the release that wrote it. Or stop its watchers and run "
            "`watcher journal migrate`, after which that release cannot open it."
        )


def watcher_tables(format: int = FORMAT) -> list[str]:
    return [table for table, since in _WATCHER_TABLES.items() if since <= format]


def refuse_if_in_older_use(database: Database, found: int) -> None:
    if found == FORMAT:
        return
    names = [name for (name,) in database.query("SELECT name FROM watcher_names ORDER BY name")]
    if held := [name for name in names if database.locked_elsewhere(name)]:
        raise in_older_use(database, found, held)


def in_older_use(database: Database, found: int, names: list[str]) -> ConfigError:
    return ConfigError(
        f"the journal {database.label} has format {found}, and cannot be migrated to format {FORMAT} "
        f"while an older release uses it for {', '.join(names)}.\n"
        "Stop every older process that shares this journal, then try again."
    )


def _take_steps(database: Database, found: int) -> None:
    for step in _STEPS[found:]:
        step(database)
    database.query("UPDATE watcher_format SET version = ?", FORMAT)


def _execute(database: Database, script: str) -> None:
    for statement in script.format(**database.types).split(";"):
        database.query(statement)
