"""`event.memo` and `event.revisit`, on the fake clock."""

import math

import pytest

from watcher import BatchWatcher, Reject, Retry, WatcherError
from watcher.testing import Harness


def counting(seen, then=None):
    def count(watcher):
        memo = watcher.event.memo
        seen.append(memo.get("n", 0))
        memo["n"] = seen[-1] + 1
        if then:
            raise then

    return count


def revisit(after):
    return lambda watcher: watcher.event.revisit(after)


def origins(script):
    return [event.origin for event in script.events]


def test_a_memo_belongs_to_its_object_until_that_is_deleted(start):
    seen = []
    harness, _ = start(dict.fromkeys(("created", "modified", "deleted"), counting(seen)))
    harness.create("a")
    harness.create("b")
    harness.modify("a", data={"v": "1"})
    harness.delete("a")
    harness.create("a")
    assert seen == [0, 0, 1, 2, 0]


@pytest.mark.parametrize("failure", [OSError(), Retry(), Reject()])
def test_a_failure_discards_the_memo_and_the_revisit(start, failure):
    def fail(watcher):
        watcher.event.revisit(5)
        counting(seen, failure)(watcher)

    seen = []
    harness, script = start({"created": [fail], "modified": counting(seen)})
    harness.create("a")
    harness.advance(60)
    harness.modify("a", data={"v": "1"})
    assert seen == [0, 0]
    assert "revisit" not in origins(script)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ({1}, TypeError),
        (b"x", TypeError),
        ({1: 2}, TypeError),
        (math.nan, ValueError),
        ("x" * 20_000, ValueError),
    ],
    ids=["set", "bytes", "key", "nan", "large"],
)
def test_what_cannot_be_kept_raises_in_the_hook(start, value, error):
    def write(watcher):
        with pytest.raises(error, match=r"event\.memo"):
            watcher.event.memo["x"] = value
        return dict(watcher.event.memo)

    harness, _ = start({"created": write})
    harness.create("a")
    assert (harness.state, harness.status.error) == ({}, None)


def test_what_is_slipped_into_a_nested_value_crashes_the_event(start):
    harness, _ = start({"created": lambda w: w.event.memo.setdefault("x", []).append(b"x")}, max_attempts=1)
    harness.create("a")
    assert "event.memo holds only JSON" in harness.dead_letters[0].reason


def test_an_event_that_is_done_takes_no_more_notes(start):
    harness, script = start()
    harness.create("a")
    with pytest.raises(WatcherError, match="only while the hook"):
        script.events[0].revisit(1)


def test_a_revisit_has_the_newest_state_and_passes_every_filter(start):
    harness, script = start({"created": revisit(60)}, events=["created"], fields=["spec"], debounce=30)
    harness.create("a")
    harness.modify("a", data={"v": "1"})
    harness.advance(59)
    assert origins(script) == ["watch"]
    harness.advance(1)
    created, event = script.events
    assert (event.type, event.origin, event.obj["data"], event.old) == (
        "modified",
        "revisit",
        {"v": "1"},
        event.obj,
    )
    assert event.id != created.id
    harness.advance(600)
    assert len(script.events) == 2


@pytest.mark.parametrize(
    ("then", "times"), [(revisit(100), [110]), (revisit(1), [11]), (revisit(None), []), (None, [60])]
)
def test_the_newest_call_wins_and_other_events_change_nothing(start, then, times):
    seen = []
    harness, script = start({"created": revisit(60), "modified": [then]})
    harness.create("a")
    harness.advance(10)
    harness.modify("a", data={"v": "1"})
    script.actions["modified"] = lambda watcher: seen.append(watcher.now())
    harness.advance(600)
    assert seen == times


def test_a_revisit_waits_behind_pending_events_which_can_still_cancel_it(start):
    harness, script = start({"created": revisit(5), "modified": [Retry(20), revisit(None)]})
    harness.create("a")
    harness.modify("a", data={"v": "1"})
    harness.advance(600)
    assert (origins(script), harness.status.pending) == (["watch"] * 3, 0)


def test_a_repeat_has_the_same_id_and_the_next_revisit_another(start):
    harness, script = start({"created": revisit(5), "modified": [OSError(), revisit(5)]})
    harness.create("a")
    harness.advance(600)
    _, crashed, repeated, following = (event.id for event in script.events)
    assert crashed == repeated != following


def test_a_deletion_ends_the_revisit_even_if_no_hook_sees_it(start):
    harness, script = start({"created": [revisit(5)]}, events=["created"])
    harness.create("a")
    harness.delete("a")
    harness.create("a")
    harness.advance(600)
    assert origins(script) == ["watch", "watch"]


def test_an_objects_events_in_one_batch_and_their_redacted_copies_share_the_memo():
    class Counting(BatchWatcher):
        kind = "Secret"
        batch_wait = 1

        def handle_batch(self, events, state):
            for event in events:
                event.redacted().memo["n"] = event.memo.get("n", 0) + 1
            return [event.memo["n"] for event in events]

    harness = Harness(Counting)
    harness.create("a")
    harness.create("b")
    harness.modify("a", data={"v": "MQ=="})
    harness.advance(1)
    assert harness.state == [2, 1, 2]
    harness.delete("a")
    harness.advance(1)
    assert harness.state == [3]
