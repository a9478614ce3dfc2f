"""Crashes, `Stop`, restarts, and giving up."""

import pytest

from tests.support.script import Script, Scripted
from watcher import Continue, Reject, Stop, WatcherFailed
from watcher.testing import Harness

RESTART = ["terminate OSError", "init", "SYNCED"]
CLEAN = ["normal", "shutdown", ("shutdown", "why")]
UNCLEAN = ["unwell", ("error", "shutdown"), None, 0]


def test_crash_gives_a_fresh_instance_and_the_event_again_while_others_go_on(start):
    harness, script = start({"init": "fresh", "info": "used", "created a": [OSError(), OSError()]})
    harness.send("x")
    harness.create("a")
    harness.modify("a", data={"k": "v"})
    harness.create("b")
    assert script.states[-4:] == ["used", None, "fresh", "fresh"]
    assert script.take() == ["info x", "created a", *RESTART, "created b"]
    for seconds, calls in [
        (0.375, []),
        (0.125, ["created a", *RESTART]),
        (0.875, []),
        (0.125, ["created a", "modified a"]),
    ]:
        harness.advance(seconds)
        assert script.take() == calls
    assert len(set(script.watchers)) == 3
    assert (harness.status.restarts, harness.status.error, harness.dead_letters) == (2, None, [])


def test_terminate_gets_the_exception_itself():
    error, reasons = OSError(), []

    class Noting(Scripted):
        def terminate(self, reason, state):
            reasons.append(reason)

    Harness(Noting, Script({"info": error})).send("x")
    assert reasons == [error]


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_event_that_keeps_crashing_is_a_dead_letter_logged_and_counted(start, logs, max_attempts):
    harness, script = start({"created": KeyError("spec")}, max_attempts=max_attempts)
    obj = harness.create("a")
    harness.advance(600)
    [letter] = harness.dead_letters
    assert script.calls.count("created a") == letter.attempts == max_attempts
    assert (letter.id, letter.type, letter.obj) == (script.events[0].id, "created", obj)
    assert letter.reason == harness.status.error == "KeyError: 'spec'"
    assert (harness.status.dead_letters, harness.status.pending) == (1, 0)
    assert [(e["id"], e["name"]) for e in logs if e["event"] == "dead letter"] == [(letter.id, "a")]


@pytest.mark.parametrize("max_restarts", [0, 1, 5])
def test_one_object_that_always_crashes_never_stops_the_watcher(start, max_restarts):
    harness, _ = start({"created": OSError(), "modified": OSError()}, max_restarts=max_restarts)
    harness.create("a")
    for number in range(10):
        harness.modify("a", data={"n": str(number)})
    harness.advance(600)
    assert (harness.status.phase, len(harness.dead_letters)) == ("running", 11)


@pytest.mark.parametrize("error", [OSError(), Reject("no"), SystemExit(1)])
def test_message_that_crashes_is_not_repeated_and_later_ones_survive(start, error):
    def burst(watcher):
        watcher.send("bad")
        watcher.send("good")

    harness, script = start({"info go": burst, "info bad": error})
    harness.send("go")
    harness.advance(600)
    ended = f"terminate {type(error).__name__}"
    assert script.calls == ["info go", "info bad", ended, "init", "SYNCED", "info good"]
    assert harness.dead_letters == []


def test_first_init_that_raises_fails_the_start_with_no_terminate():
    script = Script({"init": OSError("no disk")})
    with pytest.raises(OSError, match="no disk"):
        Harness(Scripted, script)
    assert script.calls == ["init"]


def test_init_that_returned_is_terminated_even_if_its_continue_crashes():
    script = Script({"init": Continue(1, 0), "continue": OSError()})
    with pytest.raises(OSError):
        Harness(Scripted, script)
    assert script.calls == ["init", "continue 1", "terminate OSError"]


def test_later_init_that_raises_is_tried_again_and_no_event_is_lost(start):
    harness, script = start({"init": [None, OSError(), OSError()], "created a": [OSError()]})
    harness.create("a")
    harness.create("b")
    assert script.take() == ["created a", "terminate OSError", "init"]
    assert harness.status.phase == "restarting"
    harness.advance(60)
    assert script.calls[:3] == ["init", "init", "SYNCED"]
    assert sorted(script.calls[3:]) == ["created a", "created b"]


def test_crash_in_terminate_is_only_logged(start, logs):
    harness, script = start({"terminate": ValueError(), "info": OSError()})
    harness.send("x")
    harness.stop()
    assert script.calls == ["info x", *RESTART, "terminate shutdown"]
    assert [entry["event"] for entry in logs] == ["handle_info crashed", *["terminate crashed"] * 2]
    assert harness.status.phase == "stopped"


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("actions", "poke"),
    [
        ({"info": OSError()}, Harness.send),
        ({"created": OSError()}, Harness.create),
        ({"created": Stop("unwell", 0)}, Harness.create),
    ],
    ids=["crashed messages", "dead letters", "unclean stops"],
)
def test_watcher_fails_after_max_restarts_failures_in_a_row(start, actions, poke, workers):
    harness, script = start(actions, quiet=False, max_restarts=3, workers=workers)
    for name in "ab":
        poke(harness, name)
        harness.advance(60)
    assert harness.status.phase == "running"
    with pytest.raises(WatcherFailed, match="makes no progress: it has failed 3 times"):
        poke(harness, "c")
        harness.advance(60)
    assert harness.status.phase == "failed"
    assert script.calls.count("init") == sum(call.startswith("terminate") for call in script.calls)


def test_inits_that_keep_failing_are_no_progress(start):
    harness, script = start({"created": OSError()})
    script.actions["init"] = OSError("no disk")
    harness.create("a")
    with pytest.raises(WatcherFailed, match="no disk"):
        harness.advance(600)
    assert script.calls == ["created a", "terminate OSError", *["init"] * 5]


def test_synced_that_keeps_crashing_is_no_progress(start):
    harness, script = start({"SYNCED": OSError()}, quiet=False)
    with pytest.raises(WatcherFailed):
        harness.advance(600)
    assert script.calls == ["init", "SYNCED", "terminate OSError"] * 5


@pytest.mark.parametrize("poke", [Harness.send, Harness.create])
def test_anything_handled_between_failures_is_progress(start, poke):
    harness, _ = start({"info bad": OSError()}, max_restarts=2)
    for name in "abcde":
        harness.send("bad")
        poke(harness, name)
    assert (harness.status.phase, harness.status.restarts) == ("running", 5)


def test_rejections_are_not_failures(start):
    harness, _ = start({"created": Reject("no")}, max_restarts=2)
    for name in "abcde":
        harness.create(name)
    assert (harness.status.phase, harness.status.restarts, harness.status.dead_letters) == ("running", 0, 5)


@pytest.mark.parametrize("restart", ["transient", "temporary"])
@pytest.mark.parametrize("reason", CLEAN)
def test_clean_stop_ends_the_watcher_with_its_event_done(start, restart, reason):
    harness, script = start({"created": Stop(reason, "last")}, restart=restart, objects="ab", existing=True)
    harness.advance(600)
    assert [event.obj["metadata"]["name"] for event in script.events] == ["a"]
    assert (harness.reason, harness.status.phase, harness.status.pending) == (reason, "stopped", 1)
    assert script.states[-1] == "last"


@pytest.mark.parametrize(
    ("restart", "reason"),
    [("permanent", reason) for reason in CLEAN + UNCLEAN] + [("transient", reason) for reason in UNCLEAN],
)
def test_restart_after_stop_keeps_the_backlog_and_repeats_nothing(start, restart, reason):
    actions = {"created a": Stop(reason, 0)}
    harness, script = start(actions, quiet=False, restart=restart, objects="ab", existing=True)
    harness.advance(600)
    assert script.calls == ["init", "created a", f"terminate {reason}", "init", "created b", "SYNCED"]
    assert not script.watchers[1].stopping.is_set()


@pytest.mark.parametrize("reason", UNCLEAN)
def test_unclean_stop_of_a_temporary_watcher_is_a_failure(start, reason):
    harness, script = start({"info": Stop(reason, 0)}, restart="temporary")
    with pytest.raises(WatcherFailed, match="stopped with the reason"):
        harness.send("x")
    assert script.calls == ["info x", f"terminate {reason}"]


def test_restart_type_does_not_concern_crashes(start):
    harness, script = start({"info": OSError()}, restart="temporary")
    harness.send("x")
    assert script.calls == ["info x", *RESTART]


def test_init_may_stop(start):
    harness, script = start({"init": Stop("normal", 0)}, quiet=False, objects="a", existing=True)
    assert (script.calls, harness.reason) == (["init", "terminate normal"], "normal")


def test_permanent_watcher_that_always_stops_is_slowed_and_never_fails(start):
    harness, script = start({"SYNCED": Stop("normal", 0)}, quiet=False, restart="permanent")
    harness.advance(0.5 + 1 + 2 + 4 + 8 + 16 + 30)
    assert script.calls == ["init", "SYNCED", "terminate normal"] * 9
