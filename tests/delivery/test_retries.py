"""`Retry`, `Reject`, `retry_for`, and merging behind a Retry."""

import pytest

from watcher import Reject, Retry


def edit(harness, name, *values):
    for value in values:
        harness.modify(name, data={"n": str(value)})


def numbers(events):
    return [(event.old["data"]["n"], event.obj["data"]["n"]) for event in events if event.type == "modified"]


def test_retry_holds_only_its_own_object_and_is_not_a_crash(start):
    harness, script = start({"created a": [Retry(10)]})
    harness.create("a")
    edit(harness, "a", 1)
    harness.delete("a")
    harness.create("a")
    harness.create("other/a")
    harness.advance(9)
    assert [event.obj["metadata"]["namespace"] for event in script.events] == ["default", "other"]
    assert (harness.status.pending, harness.status.oldest_pending) == (4, 9)
    script.take()
    harness.advance(1)
    assert script.calls == ["created a", "modified a", "deleted a", "created a"]
    assert (harness.status.pending, harness.status.restarts) == (0, 0)


def test_delay_grows_to_a_limit_and_retries_use_no_attempts(start):
    harness, script = start({"created": Retry()}, max_attempts=1)
    harness.create("a")
    for delay in (0.5, 1, 2, 4, 8, 16, 30, 30):
        script.take()
        harness.advance(delay - 0.125)
        assert script.calls == []
        harness.advance(0.125)
        assert script.calls == ["created a"]


def test_reject_makes_a_dead_letter_at_once_and_the_object_goes_on(start, logs):
    harness, script = start({"created": Reject("no owner")})
    harness.create("a")
    edit(harness, "a", 1)
    harness.advance(600)
    assert script.calls == ["created a", "modified a"]
    assert [(letter.reason, letter.attempts) for letter in harness.dead_letters] == [("no owner", 1)]
    assert [(e["event"], e["reason"], e["kept"]) for e in logs] == [("dead letter", "no owner", False)]
    assert harness.status.events == {("created", "dead_letter"): 1, ("modified", "handled"): 1}


@pytest.mark.parametrize(("options", "limit"), [({}, 3600), ({"retry_for": 10}, 10)])
@pytest.mark.parametrize("after", [None, 7, 100_000])
def test_retry_for_ends_the_wait_on_time(start, options, limit, after):
    harness, _ = start({"created": Retry(after, why="it is down")}, **options)
    harness.create("a")
    harness.advance(limit - 0.01)
    assert harness.dead_letters == []
    harness.advance(0.02)
    assert [letter.reason for letter in harness.dead_letters] == ["retry_for has run out: it is down"]


def test_after_retry_for_each_event_gets_one_try_until_a_success(start):
    harness, script = start({"created": Retry(5), "modified": Retry(5)}, retry_for=10)
    harness.create("a")
    edit(harness, "a", 1, 2)
    harness.advance(10)
    edit(harness, "a", 3)
    assert [letter.attempts for letter in harness.dead_letters] == [3, 1, 1, 1]
    script.actions["modified"] = [None, *[Retry(5)] * 3]
    edit(harness, "a", 4, 5)
    harness.advance(10)
    assert [letter.attempts for letter in harness.dead_letters[4:]] == [3]


def test_object_made_again_has_all_of_retry_for(start):
    harness, _ = start({"created": Retry(5), "deleted": Retry(5)}, retry_for=10)
    harness.create("a")
    harness.delete("a")
    harness.create("a")
    harness.advance(20)
    assert [letter.attempts for letter in harness.dead_letters] == [3, 1, 3]


@pytest.mark.parametrize(("retry", "retry_for"), [(Retry(600), None), (Retry(600, counted=False), 10)])
def test_retry_can_go_on_for_ever(start, retry, retry_for):
    harness, script = start({"created": retry}, retry_for=retry_for)
    harness.create("a")
    harness.advance(60_000)
    assert (len(script.calls), harness.dead_letters) == (101, [])


def test_retry_at_once_starves_no_other_object(start):
    _, script = start({"created a": [Retry(0)] * 3}, objects="abc", existing=True)
    assert [event.obj["metadata"]["name"] for event in script.events] == list("aabaca")


def test_nothing_is_merged_while_there_is_room(start):
    harness, script = start({"created": [Retry(5)]}, max_pending=6)
    harness.create("a", data={"n": "0"})
    edit(harness, "a", 1, 2, 3, 4)
    harness.advance(5)
    assert numbers(script.events) == [("0", "1"), ("1", "2"), ("2", "3"), ("3", "4")]


@pytest.mark.parametrize("limit", [{"max_pending": 3}, {"max_pending_bytes": 100}])
def test_full_backlog_merges_what_waits_behind_a_retry_and_says_so(start, logs, limit):
    harness, script = start({"created a": [Retry(60)]}, **limit)
    harness.create("a", data={"n": "0"})
    edit(harness, "a", *range(1, 21))
    harness.delete("a")
    assert harness.status.pending == 3
    harness.advance(60)
    assert script.calls == ["created a", "created a", "modified a", "deleted a"]
    assert numbers(script.events) == [("0", "20")]
    assert harness.status.events["modified", "merged"] == 19
    assert sum(entry.get("merged", 0) for entry in logs) == 19


@pytest.mark.parametrize("ending", [Reject("no"), OSError()])
def test_retry_for_runs_from_the_first_retry_whatever_fails_afterwards(start, ending):
    harness, _ = start({"created": [Retry(8), ending], "modified": Retry(1)}, retry_for=10, max_attempts=1)
    harness.create("a")
    edit(harness, "a", 1)
    harness.advance(10)
    assert [letter.type for letter in harness.dead_letters] == ["created", "modified"]


def test_retry_or_reject_that_is_returned_counts_as_raised(start):
    harness, script = start({"init": "state", "created": [lambda _: Retry(5), lambda _: Reject("no")]})
    harness.create("a")
    harness.advance(5)
    assert (script.calls, harness.state) == (["created a"] * 2, "state")
    assert [letter.reason for letter in harness.dead_letters] == ["no"]
