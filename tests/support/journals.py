"""Opening a journal as a watcher does, and feeding it by hand."""

import base64
import glob
import json
import os
import re
import subprocess
import threading
from contextlib import ExitStack, closing

from msgspec.structs import replace

from tests.support.postgres import find_postgres
from tests.support.recorder import Recorder
from watcher.journal.journal import Journal
from watcher.journal.records import Commit, Finished, Subject
from watcher.journal.sql.schema import WATCHER_TABLES
from watcher.journal.sql.shared_database import is_url, opener
from watcher.journal.sql.store import SqlStore
from watcher.journal.store import MemoryStore
from watcher.model.events import shown_key, split_key
from watcher.model.observations import Observation
from watcher.model.shards import UNSPLIT
from watcher.runtime.clock import Clock

SUBJECT = Subject("https://127.0.0.1:6443", "configmaps", ("a",), "", "", False)
STREAM = "configmaps//a"


def seen(key, version, *, uid=None, gone=False, **fields):
    """An object as the stream shows it. A key without a namespace is in `a`."""
    namespace, name = split_key(key)
    namespace, uid = namespace or "a", uid or f"uid-{name}"
    metadata = {"name": name, "namespace": namespace, "uid": uid, "resourceVersion": str(version)}
    obj = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **fields}
    return Observation(f"configmaps//{namespace}/{name}", uid, str(version), json.dumps(obj).encode(), gone)


def brief(entries):
    return [
        f"{entry.type} {shown_key(entry.key, SUBJECT.kind)} {entry.version} {entry.origin}"
        for entry in entries
    ]


def position(journal, namespace="a"):
    return journal.positions.get(namespace if "//" in namespace else f"configmaps//{namespace}")


def short(keys):
    return [shown_key(key, SUBJECT.kind) for key in keys]


def watch(journal, *observations):
    return journal.watched(STREAM, observations, observations[-1].version)


def relist(journal, version, *observations, namespace="a"):
    return journal.listed(f"configmaps//{namespace}", observations, True, str(version))


def finish(journal, entries):
    for entry in entries:
        journal.finish([Finished(entry)])


def bury(journal, observation, reason="no good"):
    """Make the next change a dead letter, and return that."""
    (entry,) = watch(journal, observation)
    entry.attempts = 1
    letter = journal.letter(entry, reason)
    journal.finish([Finished(entry, "dead_letter", letter)])
    flush(journal)
    return letter


def flush(journal):
    journal.store.commit(Commit())


class Place:
    """Where journals are kept: a path, a URL, or None for memory. `close` ends all that are still open."""

    def __init__(self, location):
        self.location = location and str(location)
        self.stop = threading.Event()
        self.clock = Clock()
        self.woken = threading.Event()
        self._stores = []

    def open(self, name="w", *, evict=False, subject=None, store=None, shards=UNSPLIT, leads=True, **options):
        """With `evict`, an owner that is still open is left as a kill would leave it."""
        settings = Recorder.child_spec(name=name, **options).settings
        if self.location:
            store = SqlStore(
                self.location, name, evict, self.stop, self.woken.set, self.clock, shards, lambda: leads
            )
        store = store or MemoryStore()
        with ExitStack() as undo:
            undo.callback(store.close)
            journal = Journal(store, settings, replace(SUBJECT, **(subject or {})), self.clock, shards)
            undo.pop_all()
        self._stores.append(store)
        return journal

    def start(self, *objects, name="w", **options):
        """Return a journal after a first start, at version 10, that found these objects."""
        journal = self.open(name, **options)
        relist(journal, 10, *objects)
        journal.mark_started()
        return journal

    def shut(self, journal):
        self._stores.remove(journal.store)
        journal.store.close()

    def reopen(self, journal, pending=(), **options):
        """Stop cleanly and start again. A journal in memory is told its backlog, as by a supervisor."""
        if not self.location:
            journal.store.saved = journal.snapshot(pending)
        self.shut(journal)
        return self.open(store=journal.store, **options)

    def close(self):
        self.stop.set()
        while self._stores:
            self._stores.pop().close()


class StillClock(Clock):
    """It moves only when a test adds to `elapsed`."""

    def __init__(self, booted=1000.0):
        self.elapsed = 0.0
        self._booted = booted

    def now(self):
        return self._booted + self.elapsed

    def wall(self):
        return 2_000_000_000.0 + self.elapsed


def query(place, *statements):
    with closing(opener(place.location)(place.location, False)) as database:
        return [database.query(statement) for statement in statements]


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def stored_bytes(location):
    """Return all of a SQLite journal's files, or pg_dump's output."""
    if is_url(location := str(location)):
        command = [find_postgres() / "pg_dump", "--data-only", location]
    else:
        # Through another process: closing a descriptor here would drop this one's locks on the file.
        command = ["cat", *sorted(glob.glob(f"{glob.escape(location)}*"))]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return re.sub(rb"(?m)^\\(un)?restrict .*", b"", output)


def rows(place):
    ((found,),) = query(place, "SELECT version FROM watcher_format")[0]
    older = {1: ("holders", "memos", "positions"), 2: ("holders",)}.get(found, ())
    tables = ["names", *(table for table in WATCHER_TABLES if table not in older)]
    return dict(zip(tables, query(place, *(f"SELECT * FROM watcher_{t}" for t in tables)), strict=True))
