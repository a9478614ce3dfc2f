"""Looking into a journal and mending it, from outside the watchers that use it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from watcher.journal.database import FORCED_REPLAY, KEPT, LETTER_COLUMNS, REPLAY, unescape
from watcher.journal.records import Letter, Progress
from watcher.journal.schema import read_format, watcher_tables
from watcher.journal.shared import Shared


@dataclass(frozen=True)
class Summary:
    name: str
    running: bool
    progress: Progress | None
    objects: int
    pending: int
    oldest_pending: float | None
    """Unix time."""
    dead_letters: int


@dataclass(frozen=True)
class Filed:
    """A dead letter in its journal. Its bodies are empty unless they were asked for."""

    watcher: str
    letter: Letter
    outdated: bool
    replaying: bool


class Admin:
    """A context manager. All but `reset` may be used while the watchers run.

    It works on every format that this release reads, and never migrates one.
    """

    def __init__(self, location: str, create: bool = False) -> None:
        self._shared = Shared.at(location, create)
        self._database = self._shared.database
        self._held: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._held:
            self._database.release(self._held.pop())
        self._shared.leave()

    def hold(self, name: str) -> None:
        """Keep other processes from using a name, or raise ConfigError if one does."""
        self._database.claim(name)
        self._held.append(name)

    def names(self) -> list[str]:
        return [name for (name,) in self._database.query("SELECT name FROM watcher_names ORDER BY name")]

    def summaries(self) -> list[Summary]:
        def total(what: str, table: str) -> str:
            return f"(SELECT {what} FROM watcher_{table} WHERE watcher = n.id)"

        totals = [total("count(*)", "objects"), total("count(*)", "events"), total("min(arrived)", "events")]
        totals.append(total("count(*)", "letters"))
        rows = self._database.query(
            f"SELECT name, progress, {', '.join(totals)} FROM watcher_names n ORDER BY name"
        )
        return [
            Summary(name, self._database.in_use(name), _progress(text), *rest) for name, text, *rest in rows
        ]

    def reset(self, name: str) -> tuple[int, int]:
        """Remove a name's rows, and count its events and dead letters. It must not be in use."""
        events = letters = 0
        self._database.claim(name)
        try:
            with self._database.transaction():
                for (watcher,) in self._database.query(
                    "DELETE FROM watcher_names WHERE name = ? RETURNING id", name
                ):
                    count = "SELECT count(*) FROM watcher_{} WHERE watcher = ?"
                    ((events,),) = self._database.query(count.format("events"), watcher)
                    ((letters,),) = self._database.query(count.format("letters"), watcher)
                    self._database.erase(watcher, watcher_tables(read_format(self._database)))
        finally:
            self._database.release(name)
        return events, letters

    def letters(self, name: str | None = None, id: str | None = None) -> list[Filed]:
        """Return dead letters, oldest first. Only one that is asked for by `id` comes with its bodies."""
        columns = ", ".join(f"l.{column}" for column in LETTER_COLUMNS.split(", "))
        bodies = "l.body, l.old" if id else "NULL, NULL"
        wanted = {column: value for column, value in (("n.name", name), ("l.id", id)) if value is not None}
        rows = self._database.query(
            f"SELECT n.name, l.replay, o.uid, o.version, {bodies}, {columns} "
            "FROM watcher_letters l JOIN watcher_names n ON n.id = l.watcher "
            "LEFT JOIN watcher_objects o ON o.watcher = l.watcher AND o.slot = l.slot "
            f"WHERE {' AND '.join(f'{column} = ?' for column in wanted) or 'TRUE'} ORDER BY l.time, l.id",
            *wanted.values(),
        )
        return [_filed(*row) for row in rows]

    def replay(self, letters: Collection[Filed], force: bool) -> None:
        """Have these delivered again: within seconds if their watcher runs, else at its start."""
        with self._database.transaction():
            rows = [(FORCED_REPLAY if force else REPLAY, filed.letter.id, filed.watcher) for filed in letters]
            self._database.many(f"UPDATE watcher_letters SET replay = ? {_ONE_LETTER}", rows)

    def drop(self, letters: Collection[Filed]) -> None:
        with self._database.transaction():
            rows = [(filed.letter.id, filed.watcher) for filed in letters]
            self._database.many(f"DELETE FROM watcher_letters {_ONE_LETTER}", rows)


_ONE_LETTER = "WHERE id = ? AND watcher = (SELECT id FROM watcher_names WHERE name = ?)"


def _progress(text: str | None) -> Progress | None:
    try:
        return msgspec.json.decode(text, type=Progress) if text else None
    except ValueError:
        # A name whose rows are corrupt must still be listed, so that it can be reset.
        return None


def _filed(name: str, replay: int, uid: str | None, version: str, body: Any, old: Any, *fields: Any) -> Filed:
    id, key, *rest = fields
    values: tuple[Any, ...] = (id, unescape(key), *rest, body or b"", old)
    letter = Letter(*values)
    return Filed(name, letter, letter.outdated(None if uid is None else (uid, version)), replay != KEPT)
