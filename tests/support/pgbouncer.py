"""A real PgBouncer in front of a test database."""

import shutil
import socket
from contextlib import contextmanager

from tests.support.debian import unpacked
from tests.support.postgres import stand_in
from tests.support.waiting import wait_for
from watcher.testing.process_group import ProcessGroup
from watcher.testing.server import LOOPBACK, free_port


def find_pgbouncer():
    """Return the program and its environment: the machine's, or Debian's unpacked into the cache, or None."""
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return found, {}
    if root := unpacked("pgbouncer"):
        return root / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": ":".join(map(str, root.glob("*/lib/*-gnu*")))}
    return None


@contextmanager
def pgbouncer(found, database, **settings):
    """Yield the database's URL by way of the pooler."""
    (program, environment), server, port = found, database.server, free_port()
    with ProcessGroup("pgbouncer-") as group:
        users, config, log = (group.directory / name for name in ("users", "pgbouncer.ini", "log"))
        settings |= {"listen_addr": LOOPBACK, "listen_port": port, "unix_socket_dir": ""}
        settings |= {"auth_type": "scram-sha-256", "auth_file": users}
        users.write_text(f'"tester" "{server.password}"\n')
        lines = ["[databases]", f"* = host={LOOPBACK} port={server.port}", "[pgbouncer]"]
        config.write_text("\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items()), ""]))
        group.directory.chmod(0o755)
        with log.open("wb") as output:
            group.start([program, config], stderr=output, env=environment, **stand_in())
        wait_for(lambda: _listens(port), log.read_text)
        yield database.url_through(port)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
