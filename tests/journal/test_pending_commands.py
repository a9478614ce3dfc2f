"""`watcher pending` on the journal of a stopped watcher."""

from unittest.mock import ANY

import pytest
from msgspec.structs import replace

from tests.journal.test_format import HOLDER, format_of, old  # noqa: F401
from tests.support.journal_commands import as_json, command
from tests.support.journals import brief, finish, rows, seen, watch
from watcher.journal.admin.admin import Admin


@pytest.fixture
def stopped(durable):
    journal = durable.start(seen("x", 1))
    first, *_ = watch(journal, seen("x", 11), seen("y", 12), seen("x", 13, gone=True))
    first.attempts, first.error, first.due = 3, "it is down", durable.clock.now() + 3600
    journal.store.postpone(first)
    durable.shut(journal)
    return durable.location


def test_list_and_show_describe_each_object_by_its_first_event(stopped):
    assert command(stopped, "pending", "list").table == [
        ["ID", "WATCHER", "CHANGE", "OBJECT", "EVENTS", "AGE", "ATTEMPTS", "NEXT TRY", "LAST ERROR"],
        [ANY, "w", "modified", "a/x", "2", ANY, "3", "at the start", "it is down"],
        [ANY, "w", "created", "a/y", "1", ANY, "0", "at the start", "-"],
    ]
    shown = as_json(stopped, "pending", "show", "a/x")
    assert [shown[state]["metadata"]["resourceVersion"] for state in ("old", "object")] == ["1", "11"]
    assert [each["result"] for each in as_json(stopped, "pending", "retry", "--all")] == ["waiting"] * 2


def test_skipped_events_are_whole_dead_letters_and_leave_nothing_else_behind(durable, stopped):
    skipped = as_json(stopped, "pending", "skip", "--all") + as_json(stopped, "pending", "skip", "a/x")
    assert [each["result"] for each in skipped] == ["skipped"] * 3
    assert command(stopped, "pending", "list") == (0, "", "nothing is pending\n")
    assert {each["id"] for each in as_json(stopped, "dead-letters", "replay", "--all")} == {
        each["id"] for each in skipped
    }
    journal = durable.open()
    entries = journal.replay()
    assert brief(entries) == ["modified a/x 11 replay", "created a/y 12 replay", "deleted a/x 13 replay"]
    assert journal.bodies(entries[0]) == (seen("x", 11).raw, seen("x", 1).raw)
    finish(journal, entries)
    durable.shut(journal)
    assert len(rows(durable)["bodies"]) == len(rows(durable)["objects"]) == 1


def test_skip_of_an_event_that_has_gone_meanwhile_exits_1(stopped, monkeypatch):
    skip = Admin.skip
    monkeypatch.setattr(Admin, "skip", lambda *given: skip(*given) and skip(*given))
    result = command(stopped, "pending", "skip", "a/y")
    assert (result.status, "did not skip 1 of 1" in result.err) == (1, True)


def test_object_is_found_by_its_name_unless_two_have_it(durable):
    journal = durable.start()
    keys = ("pods//a/web", "secrets//a/web", "secrets//a/db")
    watch(journal, *(replace(seen(key, 11 + n), key=key) for n, key in enumerate(keys)))
    durable.shut(journal)
    where = durable.location
    id = as_json(where, "pending", "list")[-1]["id"]
    for word in ("db", "a/db", "secrets//a/db", id[:6]):
        assert as_json(where, "pending", "show", word)["id"] == id
    assert "2 waiting objects match 'a/web'" in command(where, "pending", "skip", "a/web").err
    assert "no waiting object" in command(where, "pending", "skip", id[:3]).err
    assert as_json(where, "pending", "skip", "pods//a/web")[0]["resource"] == "pods"
    assert [each["resource"] for each in as_json(where, "dead-letters", "list")] == ["pods"]


def test_mistaken_command_says_why_and_changes_nothing(durable, stopped):
    before = rows(durable)
    for words, message in [
        (("skip",), "give either IDs"),
        (("skip", "a/x", "a/z"), "no waiting object has the ID or name 'a/z'"),
        (("skip", ""), "no waiting object has the ID or name ''"),
        (("list", "--name", "ww"), "Did you mean w?"),
    ]:
        result = command(stopped, "pending", *words)
        assert (result.status, result.out, message in result.err) == (2, "", True), result
    assert rows(durable) == before
