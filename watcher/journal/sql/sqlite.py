"""The journal in a SQLite file."""

import contextlib
import errno
import fcntl
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from watcher.journal.sql import schema
from watcher.journal.sql.database import LOCK_NUMBERS, Damaged, Database, lock_number
from watcher.journal.sql.sqlite_files import Files, size_of
from watcher.model.errors import ConfigError, JournalBusy, JournalUnavailable
from watcher.runtime.logs import logger

# A missing column is a plain error, and text that cannot be decoded has no code.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, 0)
_SETTINGS = ("synchronous=FULL", "fullfsync=ON", "secure_delete=FAST")
# How long a write waits for another process's.
PATIENCE = 5.0
# Of the -lock file, the first byte guards the schema, the next ones the names, and this one every write.
_WRITER = 1 + LOCK_NUMBERS

# Finishing an event takes room too, in the WAL. A small disk keeps a quarter of itself.
_RESERVE = 16 << 20
# The parts of the reserve that must stay free. Dead letters may take a little, so that a backlog of failing
# events can be dropped bit by bit. Pages that are used again need only room in the WAL.
_AFTER_LETTERS, _AFTER_ANY_COMMIT, _AFTER_REUSE = 3 / 4, 1 / 4, 1 / 8
_PAGE = 4096
_MOST_PAGES = (1 << 30) - 1
_PAGES_TO_DELETE_A_ROW = 4


class Sqlite(Database):
    types: ClassVar = {
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "bytes": "BLOB",
        "narrow": "WITHOUT ROWID",
    }
    is_file: ClassVar = True

    def __init__(self, path: str, create: bool) -> None:
        super().__init__(path)
        self._locks: int | None = None
        self._committed = False
        self._is_writer = False
        self._free_at_last_limit = 0
        self._uri = Path(path).absolute().as_uri()
        self._connection: sqlite3.Connection | None = None
        self._configured = False
        self._closed = False
        self._files = Files(path)
        self._files.refuse_if_harmed()
        if not create and not (os.path.isfile(path) and os.path.getsize(path)):
            raise ConfigError(f"there is no journal at {path}. Pass the --journal that the watcher uses.")
        try:
            # Only a new file is opened here: closing a descriptor drops all of a process's locks on a file.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
                self._files.created()
            if not os.access(path, os.R_OK | os.W_OK):
                raise PermissionError(errno.EACCES, "Permission denied")
            self._reserve = min(_RESERVE, shutil.disk_usage(path).total // 4)
        except OSError as error:
            raise self._cannot_open(error) from None
        _fork_guard.add(self)
        with self._closed_on_error():
            try:
                with self._lock:
                    self._connect()
            except sqlite3.Error as error:
                raise self._cannot_open(error) from None
            self._prepare()

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise JournalUnavailable(f"cannot use the journal {self.label}: it has been closed")
        self._connection = sqlite3.connect(
            f"{self._uri}?mode=rw", uri=True, timeout=PATIENCE, isolation_level=None, check_same_thread=False
        )
        self._configured, self._free_at_last_limit = False, 0
        return self._connection

    def _cannot_open(self, error: Exception) -> ConfigError:
        return ConfigError(
            f"cannot open the journal {self.label}: {getattr(error, 'strerror', None) or error}.\n"
            "Give the path of a file, in a directory that exists and that this user can write to."
        )

    def _check(self) -> None:
        try:
            ((verdict,),) = self.query("PRAGMA quick_check(1)")
            if verdict == "ok" and self._has_tables():
                schema.read_format(self)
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
        with self.changing_schema():
            self.query("PRAGMA journal_mode=WAL")
            noted = os.pread(self._locks, 16, 0)
            self._files.compare(noted, self.query("PRAGMA user_version")[0][0])
            if not self._has_tables():
                for suffix in ("", "-wal", "-shm"):
                    with contextlib.suppress(OSError):
                        os.chmod(self.label + suffix, 0o600)
                with self.transaction():
                    schema.create(self)
            self._files.opened()

    @contextlib.contextmanager
    def changing_schema(self) -> Iterator[None]:
        assert self._locks is not None
        with self._lock:
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 0)
            try:
                yield
            finally:
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 0)

    def lock_tables(self) -> None:
        """A transaction holds the whole file already."""

    def _has_tables(self) -> bool:
        tables = [name for (name,) in self.query("SELECT name FROM sqlite_master")]
        if tables and "watcher_format" not in tables:
            raise ConfigError(
                f"{self.label} is a database, but not a journal. Give the journal a file of its own."
            )
        return bool(tables)

    def exclusively(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        # A commit enters this ten times, and a generator would cost several times as much.
        return self

    def __enter__(self) -> sqlite3.Connection:
        self._check_owner()
        self._lock.acquire()
        if self._configured and self._connection:
            return self._connection
        try:
            connection = self._connection or self._connect()
            # The WAL must fit into the reserve, and so must moving it into the file.
            pages = min(1000, self._reserve // 4 // _PAGE) or 1000
            size = (self._reserve or _RESERVE) // 2
            for setting in (*_SETTINGS, f"wal_autocheckpoint={pages}", f"journal_size_limit={size}"):
                connection.execute(f"PRAGMA {setting}").close()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._configured = True
        return connection

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error and isinstance(error, sqlite3.Error | UnicodeDecodeError):
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                fault = JournalBusy if code == sqlite3.SQLITE_BUSY else JournalUnavailable
                fault = Damaged if code in _DAMAGED else fault
                raise fault(f"cannot use the journal {self.label}: {error}") from None
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Keep other processes from writing or checkpointing.

        SQLite lets one connection commit while another checkpoints, as each does at the end of some commits.
        Before 3.51.3 that can corrupt the file: https://sqlite.org/wal.html#walresetbug
        """
        with self.exclusively() as connection:
            if self._is_writer:
                yield connection
                return
            assert self._locks is not None
            deadline = time.monotonic() + PATIENCE
            while not self._try_lock(_WRITER):
                if time.monotonic() > deadline:
                    raise JournalBusy(f"cannot use the journal {self.label}: database is locked")
                time.sleep(0.002)
            self._is_writer = True
            try:
                yield connection
            finally:
                self._is_writer = False
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _WRITER)

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._lock:
            if self._is_writer or sql.startswith(("SELECT", "PRAGMA")):
                return super().query(sql, *values)
            with self._writing():
                return super().query(sql, *values)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._writing() as connection:
            self.check_in_place()
            is_cramped = self._limit_growth(connection)
            connection.execute("BEGIN IMMEDIATE")
            try:
                changes = connection.total_changes
                yield
                number = self._files.number_commit(connection) if connection.total_changes > changes else None
                connection.execute("COMMIT")
                self._committed = True
            finally:
                connection.rollback()
                if is_cramped:
                    # The next commit then overwrites the WAL from its start, and needs no more of the disk.
                    with contextlib.suppress(sqlite3.Error):
                        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").close()
            self._files.opened()
            if number and self._locks is not None:
                with contextlib.suppress(OSError):
                    os.pwrite(self._locks, number, 0)

    def _limit_growth(self, connection: sqlite3.Connection) -> bool:
        """Have a commit fail that would leave no room to delete rows. Return whether the disk is nearly full.

        A new page takes room twice, in the WAL and then in the file. A WAL that cannot be moved into the file
        can only grow, so after such a commit nothing could be deleted any more.
        """
        if (free := self._free()) is None:
            return False
        is_cramped = free < 2 * self._reserve
        if is_cramped or abs(free - self._free_at_last_limit) > free // 16:
            self._free_at_last_limit = free
            spare = max(0, free + size_of(f"{self.label}-wal") - int(self._reserve * _AFTER_ANY_COMMIT))
            pages = min((size_of(self.label) + spare // 2) // _PAGE, _MOST_PAGES)
            connection.execute(f"PRAGMA max_page_count={pages}").close()
        return is_cramped

    def _free(self) -> int | None:
        try:
            return shutil.disk_usage(self.label).free if self._reserve else None
        except OSError:
            return None

    def check_in_place(self) -> None:
        with self._lock:
            try:
                harm = self._files.harm(self._connection)
            except OSError as error:
                harm = str(error)
            fault = harm and f"cannot use the journal {self.label}: {harm}"
            if fault and fault != self.fault:
                logger().error("the journal's files were changed while in use", error=fault)
            self.fault = fault
        if fault:
            raise Damaged(fault)

    def _rewrite_files(self) -> None:
        with self._lock, self._writing():
            self.query("VACUUM")
            if self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                raise JournalUnavailable("another process is reading it")

    def has_room(self, size: int, is_letter: bool = False) -> bool:
        # With the pages that rows only partly fill, and the rows of the index and the backlog.
        needed, wal = 2 * size, size_of(f"{self.label}-wal")
        if (free := self._free()) is None or free >= self._reserve + 2 * needed + wal:
            return True
        ((pages, unused, page),) = self.query(
            "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        # The file never shrinks, but the pages of finished events are used again.
        growth = max(0, pages * page - size_of(self.label)) + max(0, needed - unused * page)
        part = _AFTER_REUSE if needed <= unused * page else _AFTER_LETTERS if is_letter else 1
        return bool(free >= growth and free + wal - growth >= max(part * self._reserve, needed))

    def many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            with self._lock, self.exclusively() if self._is_writer else self._writing() as connection:
                connection.executemany(sql, rows)

    def purge(self, table: str, condition: str, *values: Any) -> int:
        # Each page that loses a row goes through the WAL, so one commit could need as much room as it frees.
        table, count = f"watcher_{table}", 0
        key = ", ".join(
            name for (name,) in self.query("SELECT name FROM pragma_table_info(?) WHERE pk", table)
        )
        some = f"SELECT {key} FROM {table} WHERE {condition} LIMIT ?"
        while True:
            room = (self._free() or 0) + size_of(f"{self.label}-wal")
            most = max(1, room // 2 // (_PAGES_TO_DELETE_A_ROW * _PAGE))
            with self.transaction():
                self.query(f"DELETE FROM {table} WHERE ({key}) IN ({some})", *values, most)
                ((deleted,),) = self.query("SELECT changes()")
            count += int(deleted)
            if deleted < most:
                return count

    def _lock_name(self, name: str, evict: bool) -> bool:
        return self._try_lock(1 + lock_number(name))

    def _try_lock(self, byte: int) -> bool:
        assert self._locks is not None
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock_name(self, name: str) -> None:
        assert self._locks is not None
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 1 + lock_number(name))

    def locked_elsewhere(self, name: str | None) -> bool:
        assert self._locks is not None
        start, length = (0, LOCK_NUMBERS) if name is None else (lock_number(name), 1)
        os.lseek(self._locks, 1 + start, os.SEEK_SET)
        try:
            os.lockf(self._locks, os.F_TEST, length)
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
                    reader = sqlite3.connect(f"{self._uri}?mode=ro", uri=True)
                    stack.enter_context(contextlib.closing(reader)).execute("PRAGMA schema_version")
            yield

    def _disconnect(self) -> None:
        if self._connection is not None:
            with self._sparing_the_wal():
                self._connection.close()
            self._connection = None
            self._files.disconnected()

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """Keep the file closed until the next use after this. The names stay held."""
        with self._lock:
            self._disconnect()
            yield

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()
            if self._locks is not None:
                os.close(self._locks)
                self._locks = None
        _fork_guard.discard(self)


class _ForkGuard:
    """Lets no connection cross a fork(), as SQLite demands.

    A child inherits SQLite's record of the file's locks, but not the locks. Even a new connection there
    would then take none, and the parent's close would delete the WAL while the child writes to it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._databases: set[Sqlite] = set()
        self._paused = contextlib.ExitStack()
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._forget)

    def add(self, database: Sqlite) -> None:
        with self._lock:
            self._databases.add(database)

    def discard(self, database: Sqlite) -> None:
        with self._lock:
            self._databases.discard(database)

    def _pause(self) -> None:
        self._lock.acquire()
        for database in self._databases:
            self._paused.enter_context(database.disconnected())

    def _resume(self) -> None:
        self._paused.close()
        self._lock.release()

    def _forget(self) -> None:
        self._databases.clear()
        self._resume()


_fork_guard = _ForkGuard()
