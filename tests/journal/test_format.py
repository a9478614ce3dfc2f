"""Journals that were written in format 1. Never write the fixtures again: add a pair for each new format."""

import shutil
from pathlib import Path

from tests.support.journal_commands import as_json, command
from tests.support.journals import brief, finish, relist, seen
from watcher.model.events import event_id

FIXTURES = Path(__file__).with_name("fixtures")


def test_journal_of_format_1_goes_on_where_it_was(request, durable):
    if "postgres" in request.node.callspec.id:
        request.getfixturevalue("postgres").execute((FIXTURES / "format-1.sql").read_text())
    else:
        shutil.copyfile(FIXTURES / "format-1.sqlite", durable.location)
    (letter,) = as_json(durable.location, "dead-letters", "list")
    assert (letter["name"], letter["reason"], letter["outdated"]) == ("bad", "it is bad", False)
    assert command(durable.location, "dead-letters", "replay", "--all").status == 0

    journal = durable.open("orders")
    known = seen("known", 11, data={"key": "crème"})
    assert (journal.position("a"), journal.newest("a/known")) == ("15", known.raw)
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
    assert durable.start(name="another").position("a") == "10"
