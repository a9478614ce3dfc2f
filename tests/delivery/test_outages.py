"""A hook that lets an error of the API server through is not at fault."""

import pytest

from tests.support.script import Script, Scripted, captured_logs
from watcher import ApiError, Unreachable
from watcher.testing import Harness

OUTAGES = [Unreachable("connection refused"), *(ApiError(status, "busy") for status in (429, 502, 503, 504))]
each_outage = pytest.mark.parametrize("outage", OUTAGES, ids=str)


@each_outage
def test_outage_in_an_events_hook_is_a_retry_that_counts_towards_no_limit(outage):
    script = Script({"created": outage})
    with Harness(Scripted, script, retry_for=10, max_attempts=1, max_restarts=1) as harness:
        for name in "abc":
            harness.create(name)
        harness.advance(600)
        assert (harness.status.pending, harness.status.restarts, harness.dead_letters) == (3, 0, [])
        script.actions.clear()
        harness.advance(30)
        assert harness.status.events["created", "handled"] == 3


def test_outage_leaves_the_whole_of_retry_for_to_a_later_failure():
    script = Script({"created": OUTAGES[0]})
    with Harness(Scripted, script, retry_for=100) as harness:
        harness.create("a")
        harness.advance(600)
        script.actions["created"] = ApiError(500, "a webhook failed")
        harness.advance(99)
        assert harness.dead_letters == []
        harness.advance(32)
        assert len(harness.dead_letters) == 1


def test_outage_is_warned_of_without_a_line_for_each_event():
    with captured_logs() as logs, Harness(Scripted, Script({"created": OUTAGES[0]})) as harness:
        for number in range(30):
            harness.create(f"o{number}")
        harness.advance(20)
        (line,) = [line for line in logs if line["log_level"] != "debug"]
    assert (line["log_level"], "connection refused" in line["error"]) == ("warning", True)


def test_event_waits_for_as_long_as_the_server_asked():
    script = Script({"created": [ApiError(429, "busy", retry_after=45)]})
    with Harness(Scripted, script) as harness:
        harness.create("a")
        harness.advance(44)
        assert harness.status.pending == 1
        harness.advance(1)
        assert harness.status.pending == 0


@pytest.mark.parametrize("status", [500, 501, 507])
def test_another_5xx_is_an_ordinary_retry(status):
    script = Script({"created": ApiError(status, "a webhook failed")})
    with Harness(Scripted, script, retry_for=60, max_attempts=1) as harness:
        harness.create("a")
        harness.advance(59)
        assert (harness.status.pending, harness.status.restarts) == (1, 0)
        harness.advance(1)
        (letter,) = harness.dead_letters
    assert letter.reason.startswith("retry_for has run out") and f"HTTP {status}" in letter.reason


@pytest.mark.parametrize("status", [403, 409, 422])
def test_refusal_of_the_request_is_still_a_crash(status):
    with Harness(Scripted, Script({"created": ApiError(status, "no")})) as harness:
        harness.create("a")
        harness.advance(10)
        assert harness.status.events == {("created", "crashed"): 2, ("created", "dead_letter"): 1}


@each_outage
@pytest.mark.parametrize("hook", ["init", "SYNCED", "info"])
def test_outage_in_another_hook_does_not_use_the_restart_budget(outage, hook):
    script = Script({"info first": OSError()})
    with Harness(Scripted, script, max_restarts=2) as harness:
        script.actions[hook] = outage
        harness.send("first")
        for _ in range(10):
            harness.send("tick")
            harness.advance(60)
        # It has gone on trying, and has not spun.
        assert 10 <= sum(call.startswith(hook) for call in script.calls) < 50
        del script.actions[hook]
        harness.create("a")
        harness.advance(60)
        assert (harness.status.phase, harness.status.pending, harness.status.error) == ("running", 0, None)


def test_message_that_fails_for_all_of_retry_for_is_a_crash_and_lets_the_next_through():
    script = Script({"info one": ApiError(500, "no")})
    with Harness(Scripted, script, retry_for=100) as harness:
        harness.send("one")
        harness.send("two")
        harness.advance(99)
        assert ("info two" in script.calls, harness.status.restarts) == (False, 0)
        harness.advance(40)
        assert ("info two" in script.calls, harness.status.restarts) == (True, 1)
