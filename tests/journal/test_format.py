"""Journals that were written in format 1. Never write the fixtures again: add a pair for each new format."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.journal_commands import as_json, command
from tests.support.journals import brief, finish, position, query, relist, rows, seen
from tests.support.waiting import wait_for
from watcher.journal.sql.shared_database import opener
from watcher.model.errors import ConfigError, JournalUnavailable
from watcher.model.events import event_id

FIXTURES = Path(__file__).with_name("fixtures")

# A name is held by the same lock in every release.
HOLDER = """
import sys, threading
from watcher.journal.admin.admin import Admin
admin = Admin(sys.argv[1], older=True)
for name in sys.argv[2:]:
    admin.hold(name)
print("holding", flush=True)
threading.Event().wait()
"""
KILLED_AFTER_A_STATEMENT = """
import os, signal, sys
from tests.support.journals import Place
from watcher.journal.sql.shared_database import opener
Database = opener(sys.argv[1])
query = Database.query

def query_and_die(database, sql, *values):
    found = query(database, sql, *values)
    if sys.argv[2] in sql:
        os.kill(os.getpid(), signal.SIGKILL)
    return found

Database.query = query_and_die
Place(sys.argv[1]).open("orders")
"""


@pytest.fixture
def old(request, durable):
    """A journal of format 1."""
    if "postgres" in request.node.callspec.id:
        request.getfixturevalue("postgres").execute((FIXTURES / "format-1.sql").read_text())
    else:
        shutil.copyfile(FIXTURES / "format-1.sqlite", durable.location)
    return durable


def format_of(place):
    return query(place, "SELECT version FROM watcher_format")[0][0][0]


def is_free(place):
    with closing(opener(place.location)(place.location, False)) as database:
        return not any(map(database.locked_elsewhere, ("orders", "mails")))


def test_journal_of_format_1_goes_on_where_it_was(old):
    goes_on_where_it_was(old)
    assert format_of(old) == 3


def goes_on_where_it_was(durable):
    assert command(durable.location, "journal", "migrate").status == 0
    (letter,) = as_json(durable.location, "dead-letters", "list")
    assert (letter["name"], letter["reason"], letter["outdated"]) == ("bad", "it is bad", False)
    assert command(durable.location, "dead-letters", "replay", "--all").status == 0

    journal = durable.open("orders")
    known = seen("known", 11, data={"key": "crème"})
    assert (position(journal), journal.newest("configmaps//a/known")) == ("15", known.raw)
    assert journal.marks("uid-known") == {"greeted": None, "hourly": 4102444800.0}
    entries = journal.recovered + journal.replay()
    assert dict(zip(brief(entries), (event_id(e.id_parts("orders")) for e in entries), strict=True)) == {
        "modified a/busy 13 watch": "14b58f5124c8790c5eb0bab4dbab6837",
        "created a/new 14 watch": "6e752735c96fac257052865afa4591c5",
        "deleted a/gone 15 watch": "42238e70843f5c4cfcd7037ac1e00d94",
        "modified a/bad 12 replay": "b32c0e0699201ec7b474c28fa4b000b8",
    }
    assert (entries[0].attempts, entries[0].crashes, entries[0].held) == (2, 1, 30.0)
    assert journal.bodies(entries[0]) == (seen("busy", 13).raw, seen("busy", 2).raw)

    finish(journal, entries)
    repair = relist(journal, 20, seen("bad", 12), seen("busy", 16), known)
    assert brief(repair) == ["deleted a/new 14 relist", "modified a/busy 16 relist"]
    assert position(durable.start(name="another")) == "10"


@pytest.mark.parametrize(
    "statement", ["DROP TABLE watcher_marks", "ADD COLUMN sealed", "UPDATE watcher_format"]
)
def test_kill_during_the_migration_loses_nothing(old, python, statement):
    before = rows(old)
    assert python("-c", KILLED_AFTER_A_STATEMENT, old.location, statement).wait() == -signal.SIGKILL
    assert (format_of(old), rows(old)) == (1, before)
    wait_for(lambda: is_free(old))
    goes_on_where_it_was(old)


def test_start_of_another_watcher_migrates_all_and_events_within_the_horizon_stay_suspects(old):
    query(old, "UPDATE watcher_names SET horizon = 8")
    old.start(name="another")
    assert format_of(old) == 3
    journal = old.open("orders")
    assert ([entry.seq for entry in journal.recovered], journal.suspects) == ([7, 8, 9], {7, 8})


def test_commands_refuse_an_older_format_and_name_the_cure(old):
    before = rows(old)
    for words in ("journal status", "pending list", "dead-letters drop --all", "journal reset orders"):
        result = command(old.location, *words.split())
        assert (result.status, "`watcher journal migrate`" in result.err) == (2, True)
    assert (format_of(old), rows(old)) == (1, before)
    assert as_json(old.location, "journal", "migrate") == {"old_format": 1, "format": 3}
    assert "has format 3 already" in command(old.location, "journal", "migrate").out


@pytest.mark.parametrize("name", ["orders", "another"])
def test_migration_is_refused_while_an_older_process_holds_names(old, python, name):
    query(old, "INSERT INTO watcher_names (name, epoch) VALUES ('idle', 1), ('mails', 1)")
    holder, before = python("-c", HOLDER, old.location, "orders", "mails"), rows(old)
    holder.wait_for_stdout("holding")
    with pytest.raises(ConfigError, match=r"an older release uses it for mails, orders.\nStop every older"):
        old.open(name)
    assert "Stop every older process" in command(old.location, "journal", "migrate").err
    assert (format_of(old), rows(old)) == (1, before)
    holder.kill()
    wait_for(lambda: is_free(old))
    goes_on_where_it_was(old)


def test_older_process_cannot_write_after_the_migration(old):
    old.open("orders")
    with pytest.raises(JournalUnavailable, match="horizon"):
        query(old, "UPDATE watcher_names SET horizon = 0")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE watcher_marks SET marks = '['", "rows of orders .* are corrupt"),
        ("DELETE FROM watcher_bodies WHERE id = 7", "rows of orders .* are corrupt"),
        ("UPDATE watcher_names SET progress = replace(progress, 'configmaps', 'pods')", "written for kind"),
    ],
)
def test_journal_that_is_refused_is_not_migrated(old, damage, message):
    query(old, damage)
    before = rows(old)
    with pytest.raises(ConfigError, match=message):
        old.open("orders")
    assert (format_of(old), rows(old)) == (1, before)


@pytest.mark.parametrize("durable", ["postgres"], indirect=True)
def test_deployments_that_start_together_do_not_take_each_other_for_older(old, place_at):
    names = [f"w{n}" for n in range(6)]
    query(old, *(f"INSERT INTO watcher_names (name, epoch) VALUES ('{name}', 1)" for name in names))
    places = {name: place_at(f"{old.location}?application_name={name}") for name in names}
    with ThreadPoolExecutor(len(names)) as pool:
        assert all(pool.map(lambda name: places[name].start(name=name).started, names))
    goes_on_where_it_was(old)


@pytest.mark.parametrize("durable", ["postgres"], indirect=True)
def test_holder_of_the_lease_migrates_past_a_former_leader_that_hangs(old, python):
    python("-c", HOLDER, old.location, "orders").wait_for_stdout("holding")
    assert len(old.open("orders", evict=True).recovered) == 3
