"""One connection to a SQL journal, and its tables."""

import contextlib
import hashlib
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from watcher.journal.records import FORMAT
from watcher.model.errors import ConfigError, JournalUnavailable

TABLES = """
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
LETTER_COLUMNS = "id, key, uid, version, type, origin, salt, attempts, reason, time"
KEPT, REPLAY, FORCED_REPLAY = range(3)
_LONGEST_SLOT = 400


class Damaged(JournalUnavailable):
    """A fault that lies in the journal's content, so that waiting will not end it."""


class Database(ABC):
    """Safe from any thread. Statements use `?`, and a fault raises JournalUnavailable."""

    def __init__(self, label: str) -> None:
        self.label = label
        """Where it is, without any password."""
        self.stopping: Callable[[], bool] = lambda: False
        """Whether a watcher that uses it is waiting to stop."""
        self._lock = threading.RLock()
        self._claims: Counter[str] = Counter()

    @abstractmethod
    def exclusively(self) -> contextlib.AbstractContextManager[Any]:
        """Hold the lock, yield the connection, and translate the driver's errors."""

    @abstractmethod
    def transaction(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None: ...

    @abstractmethod
    def _lock_name(self, name: str, evict: bool) -> bool:
        """Take a lock that other processes see, and that ends when this one dies."""

    @abstractmethod
    def _unlock_name(self, name: str) -> None: ...

    @abstractmethod
    def _locked_elsewhere(self, name: str) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def _dialect(self, sql: str) -> str:
        return sql

    def query(self, sql: str, *values: Any) -> list[Any]:
        # A half-read cursor would live on in an error's traceback, and keep the file open.
        with self.exclusively() as connection, contextlib.closing(connection.cursor()) as cursor:
            cursor.execute(self._dialect(sql), values)
            return list(cursor.fetchall()) if cursor.description else []

    def claim(self, name: str, evict: bool = False) -> None:
        """Become the one user of a name. `evict` is for the holder of a Lease, who has the better right."""
        with self._lock:
            if not (self._lock_name(name, evict) if name not in self._claims else evict):
                raise ConfigError(
                    f"{name} is in use by another watcher in the journal {self.label}.\n"
                    "Stop that one, or give this one another name. Replicas need --lease and PostgreSQL."
                )
            self._claims[name] += 1

    def release(self, name: str) -> None:
        with self._lock:
            self._claims -= Counter([name])
            if name not in self._claims:
                self._unlock_name(name)

    def in_use(self, name: str) -> bool:
        with self._lock:
            return name in self._claims or self._locked_elsewhere(name)

    def erase(self, watcher: int, tables: Iterable[str]) -> None:
        for table in tables:
            self.query(f"DELETE FROM watcher_{table} WHERE watcher = ?", watcher)

    def _create(self, **types: str) -> None:
        for statement in TABLES.format(**types).split(";"):
            self.query(statement)
        self.query("INSERT INTO watcher_format VALUES (?)", FORMAT)

    def _check_format(self) -> None:
        (version,) = self.query("SELECT max(version) FROM watcher_format")[0]
        if version != FORMAT:
            raise ConfigError(
                f"the journal {self.label} has format {version}, and this release reads format {FORMAT}.\n"
                "Upgrade k8s-watcher, or use another journal."
            )

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def escape(key: str) -> str:
    """Some kinds allow a NUL in a name, and PostgreSQL's text does not."""
    return key.replace("%", "%25").replace("\0", "%00")


def unescape(text: str) -> str:
    return unquote(text)


def slot(key: str) -> str:
    """The key as an index holds it. Some kinds allow longer names than PostgreSQL can index."""
    return escape(key) if len(key) <= _LONGEST_SLOT else f"%%{hashlib.blake2b(key.encode()).hexdigest()}"


def lock_number(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=5).digest())
