"""The journal in a SQLite file."""

import contextlib
import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from watcher.journal.database import Damaged, Database, lock_number
from watcher.model.errors import ConfigError, JournalUnavailable

# A missing column is a plain error, and text that cannot be decoded has no code.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, 0)


class Sqlite(Database):
    def __init__(self, path: str, create: bool) -> None:
        super().__init__(path)
        self._locks: int | None = None
        self._committed = False
        if not create and not (os.path.isfile(path) and os.path.getsize(path)):
            raise ConfigError(f"there is no journal at {path}. Pass the --journal that the watcher uses.")
        try:
            # Only a new file is opened here: closing a descriptor drops all of a process's locks on a file.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            if not os.access(path, os.R_OK | os.W_OK):
                raise PermissionError(errno.EACCES, "Permission denied")
            self._connection = sqlite3.connect(path, timeout=5, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise self._cannot_open(error) from None
        with self._closed_on_error():
            self._prepare()

    def _cannot_open(self, error: Exception) -> ConfigError:
        return ConfigError(
            f"cannot open the journal {self.label}: {getattr(error, 'strerror', None) or error}.\n"
            "Give the path of a file, in a directory that exists and that this user can write to."
        )

    def _check(self) -> None:
        try:
            ((verdict,),) = self.query("PRAGMA quick_check(1)")
            if verdict == "ok" and self._has_tables():
                self._check_format()
        except Damaged as error:
            verdict = str(error).partition(f"{self.label}: ")[2]
        if verdict != "ok":
            raise ConfigError(
                f"the journal {self.label} is corrupt, or not a journal: {verdict.splitlines()[-1]}.\n"
                "Restore it from a backup, or move it and its -wal file aside to start afresh."
            )

    def _prepare(self) -> None:
        # All checks come before the first write, so that a file that is refused stays as it was.
        self._check()
        try:
            self._locks = os.open(f"{self.label}-lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise self._cannot_open(error) from None
        # Two processes that switch a new file to WAL at once would see each other as a deadlock.
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 0)
        try:
            for setting in (
                "journal_mode=WAL",
                "synchronous=FULL",
                "fullfsync=ON",
                "journal_size_limit=8388608",
            ):
                self.query(f"PRAGMA {setting}")
            self.query("PRAGMA secure_delete=FAST")
            if not self._has_tables():
                for suffix in ("", "-wal", "-shm"):
                    with contextlib.suppress(OSError):
                        os.chmod(self.label + suffix, 0o600)
                with self.transaction():
                    self._create(
                        serial="INTEGER PRIMARY KEY AUTOINCREMENT", bytes="BLOB", narrow="WITHOUT ROWID"
                    )
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 0)

    def _has_tables(self) -> bool:
        tables = [name for (name,) in self.query("SELECT name FROM sqlite_master")]
        if tables and "watcher_format" not in tables:
            raise ConfigError(
                f"{self.label} is a database, but not a journal. Give the journal a file of its own."
            )
        return bool(tables)

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._connection
            except (sqlite3.Error, UnicodeDecodeError) as error:
                damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED
                fault = Damaged if damaged else JournalUnavailable
                raise fault(f"cannot use the journal {self.label}: {error}") from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.exclusively() as connection:
            connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                connection.execute("COMMIT")
                self._committed = True
            finally:
                connection.rollback()

    def many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            self._connection.executemany(sql, rows)

    def _lock_name(self, name: str, evict: bool) -> bool:
        assert self._locks is not None
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + lock_number(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock_name(self, name: str) -> None:
        assert self._locks is not None
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 1 + lock_number(name))

    def _locked_elsewhere(self, name: str) -> bool:
        assert self._locks is not None
        os.lseek(self._locks, 1 + lock_number(name), os.SEEK_SET)
        try:
            os.lockf(self._locks, os.F_TEST, 1)
        except (BlockingIOError, PermissionError):
            return True
        return False

    @contextlib.contextmanager
    def _sparing_the_wal(self) -> Iterator[None]:
        """The last connection to close moves the WAL into the file, unless it is read-only.

        So if we have committed nothing, as after a refusal, a read-only one outlasts ours.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, ValueError, sqlite3.Error):
                if not self._committed and os.path.getsize(f"{self.label}-wal"):
                    reader = sqlite3.connect(f"{Path(self.label).as_uri()}?mode=ro", uri=True)
                    stack.enter_context(contextlib.closing(reader)).execute("PRAGMA schema_version")
            yield

    def close(self) -> None:
        with self._lock:
            with self._sparing_the_wal():
                self._connection.close()
            if self._locks is not None:
                os.close(self._locks)
                self._locks = None
