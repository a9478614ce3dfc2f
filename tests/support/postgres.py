"""A real PostgreSQL server on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psycopg

from tests.support.environment import as_installer
from tests.support.waiting import wait_for
from watcher.testing import conda
from watcher.testing.cache import cached
from watcher.testing.process_group import ProcessGroup
from watcher.testing.server import LOOPBACK, free_port


def find_postgres() -> Path:
    """Return a directory with `initdb` and `postgres`, from the machine or else from conda-forge."""
    on_path = [Path(found).resolve()] if (found := shutil.which("postgres")) else []
    for program in [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)]:
        if program.with_name("initdb").exists():
            return program.parent
    return install_postgres()


def install_postgres() -> Path:
    # The user that stands in for root cannot enter root's home.
    cache = {"XDG_CACHE_HOME": "/var/cache"} if os.geteuid() == 0 else {}
    with as_installer(**cache):
        return cached("postgresql", lambda directory: conda.install(directory, ["postgresql"])) / "bin"


class PostgresServer:
    """It demands a password, so that each URL holds a secret that must stay out of logs."""

    def __init__(self, programs: Path, fsync: bool = False) -> None:
        self._fsync = fsync
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self._programs = programs
        self._group = ProcessGroup("postgres-")
        self._data = self._group.directory / "data"
        self._copy = self._group.directory / "copy"
        self._log = self._group.directory / "log"
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.close()
            raise

    def url(self, database: str, port: int | None = None) -> str:
        return f"postgresql://tester:{self.password}@{LOOPBACK}:{port or self.port}/{database}"

    def start(self) -> None:
        """Start on the same port, unless it is running, and wait until it takes connections."""
        if self._process:
            return
        settings = [
            f"listen_addresses={LOOPBACK}",
            f"port={self.port}",
            "unix_socket_directories=",
            f"fsync={self._fsync}",
        ]
        self._process = process = self._run("postgres", "-D", self._data, *(f"--{s}" for s in settings))
        wait_for(lambda: process.poll() is not None or self._ready(), self._log.read_text, timeout=60)
        assert process.poll() is None, self._log.read_text()

    def stop(self) -> None:
        """Stop as in a crash: connections break, and the next start recovers what was committed."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def copy(self) -> None:
        """Take a copy of the running server, as a replica that then stops following it."""
        shutil.rmtree(self._copy, ignore_errors=True)
        flags = ["--checkpoint=fast", "--no-sync", "--no-manifest", "--wal-method=fetch"]
        backup = self._run("pg_basebackup", "-d", self.url("postgres"), "-D", self._copy, *flags)
        assert backup.wait() == 0, self._log.read_text()

    def fail_over(self) -> None:
        """Crash, and start the copy on the same port."""
        self.stop()
        shutil.rmtree(self._data)
        self._copy.rename(self._data)
        self.start()

    def create_database(self) -> "Database":
        database = Database(self, f"test_{secrets.token_hex(4)}")
        Database(self, "postgres").execute(f"CREATE DATABASE {database.name}")
        return database

    def drop_database(self, database: "Database") -> None:
        Database(self, "postgres").execute(f"DROP DATABASE IF EXISTS {database.name} WITH (FORCE)")

    def close(self) -> None:
        self.stop()
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _initialise(self) -> None:
        password_file = self._group.directory / "password"
        password_file.write_text(self.password)
        if owner := stand_in():
            for path in (self._group.directory, password_file):
                os.chown(path, owner["user"], owner["group"])
        flags = ["--username=tester", f"--pwfile={password_file}", "--auth=scram-sha-256"]
        initdb = self._run("initdb", "-D", self._data, *flags, "--encoding=UTF8", "--locale=C", "--no-sync")
        assert initdb.wait() == 0, self._log.read_text()

    def _run(self, program: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
        with self._log.open("wb") as log:
            command = [self._programs / program, *arguments]
            return self._group.start(command, cwd=self._group.directory, stdout=log, stderr=log, **stand_in())

    def _ready(self) -> bool:
        try:
            Database(self, "postgres").execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


@dataclass(frozen=True)
class Database:
    """One database. `stop`, `start` and `restart` act on its whole server."""

    server: PostgresServer
    name: str

    @property
    def url(self) -> str:
        return self.server.url(self.name)

    def url_through(self, port: int) -> str:
        """Return the URL by way of a `Proxy(database.server.port)`."""
        return self.server.url(self.name, port)

    def execute(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Run one statement on a connection of its own, and return its rows."""
        with psycopg.connect(self.url, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def stop(self) -> None:
        self.server.stop()

    def start(self) -> None:
        self.server.start()

    def restart(self) -> None:
        self.stop()
        self.start()


def stand_in() -> dict[str, Any]:
    """Return the `Popen` options that leave root behind, as which PostgreSQL refuses to run."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
