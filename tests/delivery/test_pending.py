"""`watcher pending` beside a running watcher, a paused reader, and the limit on dead letters."""

import threading

import pytest

from tests.delivery.test_batches import Feed, Sink
from tests.support.journal_commands import as_json, command
from tests.support.journals import seen
from tests.support.offline import Offline
from tests.support.script import Gate, Script, Scripted
from tests.support.waiting import wait_for
from watcher import Reject, Retry
from watcher.delivery import backlog, failure_log, worker
from watcher.journal.sql import shared_database as shared


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(shared, "POLL_INTERVAL", 0.02)
    monkeypatch.setattr(backlog, "WARN_AFTER", 0.05)
    monkeypatch.setattr(backlog, "_RESPITE", 0.02)
    monkeypatch.setattr(worker, "NO_ROOM_DELAY", 0.05)


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else tmp_path / "journal.db"


def listed(journal, **expected):
    """Wait until the objects that are listed have made so many attempts and wait, and return them."""

    def look():
        found = as_json(journal, "pending", "list")
        assert {each["name"]: each["attempts"] for each in found} == expected
        assert all(each["error"] and not each["running"] for each in found)
        return [found]

    return wait_for(look)[0]


def letters(journal):
    return [(each["name"], each["reason"]) for each in as_json(journal, "dead-letters", "list")]


def logged(logs, words):
    return wait_for(lambda: [line for line in logs if words in line["event"]])[0]


def test_retry_tries_now_and_skip_lets_the_later_events_go_on(journal):
    script = Script({"created": Retry(3600, why="it is down")})
    with Offline(Scripted, script, journal=journal) as watcher:
        watcher.feed([seen("x", 11), seen("y", 12), seen("x", 13)])
        x, _ = listed(journal, x=1, y=1)
        assert (x["id"], x["events"], x["error"]) == (script.events[0].id, 2, "it is down")
        assert command(journal, "pending", "list").table[1][7] in ("in 60m", "in 59m")

        assert as_json(journal, "pending", "retry", "a/x")[0]["result"] == "queued"
        listed(journal, x=2, y=1)
        assert as_json(journal, "pending", "skip", x["id"][:12])[0]["result"] == "queued"
        listed(journal, y=1)
        assert script.calls[2:] == ["created x", "created y", "created x", "modified x"]
        assert letters(journal) == [("x", "skipped by request, after: it is down")]


def test_skip_of_a_running_event_waits_for_its_call_and_outlasts_a_restart(journal):
    def hang(watcher):
        watcher.stopping.wait()
        raise Retry(3600)

    script = Script({"created": hang})
    with Offline(Scripted, script, journal=journal) as watcher:
        watcher.feed([seen("x", 11)])
        script.wait_for("created x")
        assert as_json(journal, "pending", "skip", "--all")[0]["running"]
        assert (as_json(journal, "pending", "list")[0]["skipping"], letters(journal)) == (True, [])
    with Offline(Scripted, script, journal=journal):
        assert wait_for(lambda: letters(journal)) == [("x", "skipped by request")]
    assert script.calls.count("created x") == 1


def test_events_of_a_failed_batch_obey_retry_and_skip(journal):
    sink = Sink(lambda names: "bad" in names and Retry(3600, why="no good"))
    with Offline(Feed, sink, journal=journal) as watcher:
        watcher.feed([seen("x", 11), seen("bad", 12), seen("y", 13)])
        listed(journal, x=1, bad=1, y=1)
        assert [(each.running, each.next_try > 3000) for each in watcher.lender.waiting()] == [
            (False, True)
        ] * 3
        command(journal, "pending", "retry", "a/y")
        listed(journal, x=1, bad=1)
        command(journal, "pending", "skip", "a/bad")
        listed(journal, x=1)
        command(journal, "pending", "retry", "a/x")
        listed(journal)
    assert sink.batches == [["x", "bad", "y"], ["y"], ["x"]]
    assert letters(journal) == [("bad", "skipped by request, after: no good")]


def test_secret_values_are_in_nothing_that_pending_prints(tmp_path):
    journal, script = tmp_path / "journal.db", Script({"created": Retry(3600, why="refused: hunter22")})
    with Offline(Scripted, script, journal=journal, kind="Secret") as watcher:
        watcher.feed([seen("x", 11, kind="Secret", data={"password": "aHVudGVyMjI="})])
        assert listed(journal, x=1)[0]["error"] == watcher.lender.waiting()[0].error == "refused: [hidden]"
        assert as_json(journal, "pending", "show", "a/x")["object"]["data"] == {"password": "[hidden]"}


def test_failing_events_stay_pending_at_the_limit_on_dead_letters(tmp_path, monkeypatch, logs):
    monkeypatch.setattr(failure_log, "MOST_DEAD_LETTERS", 5)
    journal = tmp_path / "journal.db"
    with Offline(Scripted, Script({"created": Reject("no")}), journal=journal) as watcher:
        watcher.feed([seen(f"x{n}", 11 + n) for n in range(7)])
        assert logged(logs, "near their limit")["dead_letters"] == 4
        logged(logs, "at their limit")
        wait_for(
            lambda: (
                [each.error for each in watcher.lender.waiting()]
                == ["no room for another dead letter: no"] * 2
            )
        )
        assert (watcher.status.dead_letters, watcher.status.max_dead_letters) == (5, 5)
        wait_for(lambda: len(letters(journal)) == 5)
        command(journal, "pending", "skip", "a/x5")
        wait_for(lambda: len(letters(journal)) == 6)
        command(journal, "dead-letters", "drop", "--all")
        assert wait_for(lambda: letters(journal)) == [("x6", "no")]


def test_short_lived_objects_that_fail_pause_reading_with_a_warning(logs):
    mended = threading.Event()

    def call(watcher):
        if not mended.is_set():
            raise Retry(0.05, why="it is down")

    with Offline(Scripted, Script({"created": call}), max_pending=10) as watcher:
        watcher.feed(
            [seen(f"x{n}", 11 + 2 * n + gone, gone=bool(gone)) for n in range(20) for gone in (0, 1)]
        )
        assert logged(logs, "reading is paused")["pending"] >= 10
        wait_for(lambda: watcher.status.paused and watcher.status.oldest_failing)
        mended.set()
        logged(logs, "reading goes on")
        wait_for(lambda: not watcher.status.paused and watcher.status.oldest_failing is None)


def test_warning_names_the_changing_object_whose_call_hangs(logs):
    with (
        Gate() as gate,
        Offline(Scripted, script := Script({"created busy": gate}), max_pending=10) as watcher,
    ):
        watcher.feed([seen("busy", 11)])
        script.wait_for("created busy")
        watcher.feed([seen("other", 12), *(seen("busy", 13 + n) for n in range(20))])
        warning = logged(logs, "reading is paused")
        gate.open()
    assert (warning["object"], warning["its_events"], warning["its_hook_is_running"]) == ("a/busy", 9, True)
