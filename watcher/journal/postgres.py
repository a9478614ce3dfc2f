"""The journal in PostgreSQL, which replicas and whole deployments can share."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from watcher.journal import schema
from watcher.journal.database import Damaged, Database, lock_number
from watcher.model.errors import ConfigError, JournalUnavailable

# How long one use of the connection may take before those who wait for it cut it.
PATIENCE = 30.0
PATIENCE_AT_A_STOP = 4.0

_DEFAULTS = {
    "application_name": "k8s-watcher",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}
# The keepalives make the server free the names of a machine that is lost.
_SESSION = """
SET lock_timeout = '3s'; SET idle_in_transaction_session_timeout = '10s'; SET tcp_keepalives_idle = 10;
SET tcp_keepalives_interval = 3; SET tcp_keepalives_count = 3
"""
_HOLDERS = """
SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid <> pg_backend_pid()
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
AND (classid::bigint << 32) | objid::bigint = ?
"""
_WRITERS = """
SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()
AND backend_xid = (SELECT xmax FROM watcher_names WHERE name = ?)
"""
_REFUSALS = (
    "authentication failed",
    "no password",
    "does not exist",
    "pg_hba.conf",
    "invalid",
    "permission denied",
)
_DAMAGED = (
    psycopg.errors.UndefinedTable,
    psycopg.errors.UndefinedColumn,
    psycopg.errors.DuplicateColumn,
    psycopg.errors.DataCorrupted,
)


def parse_url(url: str) -> dict[str, Any]:
    before_host = url.partition("://")[2].partition("?")[0].rpartition("@")[0]
    try:
        # libpq would take part of such a password for the host, and quote it in its errors.
        if "@" in before_host or "/" in before_host:
            raise psycopg.ProgrammingError
        parameters = conninfo_to_dict(url)
        host, port = str(parameters.get("host", "")), str(parameters.get("port") or "0")
        if "@" in host[1:] or not port.replace(",", "").isdigit():
            raise psycopg.ProgrammingError
    except (psycopg.Error, ValueError):
        raise ConfigError(
            "the journal's URL is malformed.\n"
            "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode the password."
        ) from None
    return {**_DEFAULTS, **parameters, "client_encoding": "UTF8"}


class Postgres(Database):
    types: ClassVar = {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "bytes": "BYTEA",
        "narrow": "",
    }

    def __init__(self, url: str, create: bool) -> None:
        self._parameters = given = parse_url(url)
        port = f":{given['port']}" if "port" in given else ""
        super().__init__(f"{given.get('host', 'localhost')}{port}/{given.get('dbname', '')}")
        self._connection: psycopg.Connection[Any] | None = None
        self._schema = ""
        self._unlocked: set[str] = set()
        """Names that we use, but whose lock this connection does not hold."""
        self._depth = 0
        self._busy_since: float | None = None
        with self._closed_on_error():
            try:
                self._prepare(create)
            except JournalUnavailable as error:
                if any(refusal in str(error) for refusal in _REFUSALS):
                    raise ConfigError(
                        f"{error}.\nCorrect the journal's URL, or that user's rights."
                    ) from None
                raise

    def _prepare(self, create: bool) -> None:
        exists = (
            "SELECT 1 FROM pg_tables WHERE tablename = 'watcher_format' AND schemaname = current_schema()"
        )
        ((self._schema, encoding),) = self.query("SELECT current_schema(), getdatabaseencoding()")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise ConfigError(
                f"the database {self.label} has the encoding {encoding}, which cannot hold all text.\n"
                "Give the journal a database with the encoding UTF8."
            )
        if not self.query(exists):
            if not create:
                raise ConfigError(
                    f"there is no journal in {self.label}. Pass the --journal that the watcher uses."
                )
            with self.changing_schema(), self.transaction():
                if not self.query(exists):
                    schema.create(self)
        schema.read_format(self)

    @contextlib.contextmanager
    def changing_schema(self) -> Iterator[None]:
        with self.exclusively():
            self.query("SELECT pg_advisory_lock(?)", self._number(""))
            try:
                yield
            except JournalUnavailable as error:
                if "must be owner" in str(error) or "permission denied" in str(error):
                    raise ConfigError(
                        f"{error}.\nTo create or migrate the tables, start once as the user that owns them, "
                        "who must also be allowed to create tables."
                    ) from None
                raise
            finally:
                self._unlock_name("")

    def lock_tables(self) -> None:
        # Every write of a watcher begins with this table.
        self.query("LOCK TABLE watcher_names")

    def _number(self, name: str) -> int:
        return lock_number(f"{self._schema}/{name}")

    def _dialect(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def _connect(self) -> psycopg.Connection[Any]:
        self._connection = connection = psycopg.connect(**self._parameters, autocommit=True)
        connection.execute(_SESSION)
        self._unlocked = set(self._claims)
        return connection

    def _lock_again(self, connection: psycopg.Connection[Any]) -> None:
        """The holder may be our own last connection. If it is a new owner, our writes fail on the epoch."""
        for name in sorted(self._unlocked):
            if connection.execute("SELECT pg_try_advisory_lock(%s)", [self._number(name)]).fetchall()[0][0]:
                self._unlocked.remove(name)

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[psycopg.Connection[Any]]:
        self._check_owner()
        while not self._lock.acquire(timeout=1):
            patience = PATIENCE_AT_A_STOP if self.stopping() else PATIENCE
            if (since := self._busy_since) is not None and time.monotonic() - since > patience:
                self._cut()
        self._depth += 1
        self._busy_since = time.monotonic()
        try:
            connection = self._connection
            # A new connection in mid-transaction would commit the rest of it alone.
            if connection is None or (connection.closed and self._depth == 1):
                connection = self._connect()
            if self._unlocked and self._depth == 1:
                self._lock_again(connection)
            yield connection
        except psycopg.Error as error:
            # Later lines can quote a row.
            text = (str(error).strip() or type(error).__name__).splitlines()[0]
            fault = Damaged if isinstance(error, _DAMAGED) else JournalUnavailable
            raise fault(f"cannot use the journal {self.label}: {text}") from None
        finally:
            self._depth -= 1
            self._busy_since = time.monotonic() if self._depth else None
            self._lock.release()

    def _cut(self) -> None:
        """Wake the thread that waits on a server that has gone silent."""
        if self._connection is not None:
            with (
                contextlib.suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(self._connection.fileno())) as sock,
            ):
                sock.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self.exclusively() as connection, connection.transaction():
            yield

    def many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            with self.exclusively() as connection, connection.cursor() as cursor:
                cursor.executemany(self._dialect(sql), rows)

    def _lock_name(self, name: str, evict: bool) -> bool:
        number = self._number(name)
        if evict:
            # A paused former leader may be in mid-transaction, holding the row whose epoch we must raise.
            for (pid,) in self.query(f"{_HOLDERS} UNION {_WRITERS}", number, name):
                # Without the right to end it, the server's own timeout does so a little later.
                with contextlib.suppress(JournalUnavailable):
                    self.query("SELECT pg_terminate_backend(?, 2000)", pid)
        ((locked,),) = self.query("SELECT pg_try_advisory_lock(?)", number)
        if evict and not locked:
            self._unlocked.add(name)
        return bool(locked) or evict

    def _unlock_name(self, name: str) -> None:
        if name in self._unlocked:
            self._unlocked.remove(name)
        elif self._connection is not None and not self._connection.closed:
            with contextlib.suppress(JournalUnavailable):
                self.query("SELECT pg_advisory_unlock(?)", self._number(name))

    def locked_elsewhere(self, name: str) -> bool:
        return bool(self.query(_HOLDERS, self._number(name)))

    def disown(self) -> None:
        super().disown()
        if self._connection is not None:
            # Closing would end the parent's session. Keeping the socket would keep its names held after
            # the parent's death.
            with contextlib.suppress(OSError, psycopg.Error), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self._connection.fileno(), inheritable=False)

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
