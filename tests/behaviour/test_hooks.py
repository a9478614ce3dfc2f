"""What hooks are given, and what their return values mean."""

import json
from datetime import timedelta

import pytest

from tests.support.script import Script, Scripted
from watcher import Continue, EventType, NoReply, Reject, Retry, Stop, Watcher, WatcherError
from watcher.behaviour import mailbox
from watcher.testing import Harness


def test_hooks_run_from_init_to_terminate_and_pass_the_state_along(start):
    actions = {"init": 1, "SYNCED": 2, "created": 3, "modified": NoReply(4), "info": 5}
    harness, script = start(actions, quiet=False)
    harness.create("a")
    harness.modify("a", data={"k": "v"})
    harness.delete("a")
    harness.send("x")
    harness.stop()
    harness.stop()
    assert list(zip(script.calls, script.states, strict=True)) == [
        ("init", None),
        ("SYNCED", 1),
        ("created a", 2),
        ("modified a", 3),
        ("deleted a", 4),
        ("info x", 4),
        ("terminate shutdown", 5),
    ]


@pytest.mark.parametrize(
    ("result", "state"), [(None, "old"), (0, 0), (False, False), ("", ""), ({}, {}), (NoReply(None), None)]
)
def test_only_none_leaves_the_state_unchanged(start, result, state):
    harness, _ = start({"init": "old", "created": result})
    harness.create("a")
    assert harness.state == state


def test_watcher_with_no_hooks_keeps_its_argument_and_warns_of_messages(logs):
    class Bare(Watcher):
        kind = "Pod"

    with Harness(Bare, "arg") as harness:
        harness.create("a")
        harness.send("private text")
        assert (harness.state, harness.status.restarts) == ("arg", 0)
    assert [(entry["log_level"], entry["type"]) for entry in logs] == [("warning", "str")]
    assert "private text" not in str(logs)


def test_event_describes_the_change(start):
    harness, script = start()
    first = harness.create("a", data={"k": "1"})
    second = harness.modify("a", data={"k": "2"})
    last = harness.delete("a")
    assert [(e.type, e.obj, e.old, e.attempt, e.origin) for e in script.events] == [
        ("created", first, None, 1, "watch"),
        ("modified", second, first, 1, "watch"),
        ("deleted", last, second, 1, "watch"),
    ]
    assert all(type(e.type) is EventType and json.loads(e.raw) == e.obj for e in script.events)
    assert len({event.id for event in script.events}) == 3


def test_event_is_in_hand_through_a_continue_and_in_no_other_hook(start):
    seen = []

    def look(watcher):
        seen.append(watcher.event and watcher.event.type)

    looks = dict.fromkeys(("init", "SYNCED", "continue", "info", "terminate"), look)
    harness, _ = start({**looks, "created": Continue("x", 0)})
    harness.create("a")
    harness.send("x")
    harness.stop()
    assert seen == [None, None, "created", None, None]


def test_each_attempt_gets_a_fresh_object_and_the_same_id(start):
    def spoil(watcher):
        watcher.event.obj["data"].clear()
        watcher.event.old["data"].clear()
        raise Retry(1)

    harness, script = start({"modified": [spoil, OSError()]})
    harness.create("a", data={"k": "1"})
    harness.modify("a", data={"k": "2"})
    harness.advance(10)
    attempts = script.events[1:]
    assert [event.attempt for event in attempts] == [1, 2, 3]
    assert len({event.id for event in attempts}) == 1
    assert (attempts[-1].old["data"], attempts[-1].obj["data"]) == ({"k": "1"}, {"k": "2"})
    assert attempts[0].changes == [("data.k", "1", "2")]


def test_log_is_bound_to_the_watcher_and_to_the_object_in_hand(start, logs):
    def speak(watcher):
        watcher.log.info("hello")

    harness, _ = start({"created": speak, "info": speak}, name="w")
    uids = [harness.create(name)["metadata"]["uid"] for name in ("team/a", "team/b")]
    harness.send("x")
    common = {"event": "hello", "log_level": "info", "watcher": "w"}
    about = {**common, "kind": "ConfigMap", "namespace": "team"}
    assert logs == [{**about, "name": "a", "uid": uids[0]}, {**about, "name": "b", "uid": uids[1]}, common]


def test_continue_runs_before_messages_and_events(start):
    def first(watcher):
        watcher.send("x")
        return Continue(1, "s1")

    actions = {"init": Continue(0, "s0"), "created a": first, "continue 1": Continue(2, "s2")}
    _, script = start(actions, quiet=False, objects=["a", "b"], existing=True)
    assert script.calls == [
        *("init", "continue 0", "created a", "continue 1", "continue 2", "info x", "created b", "SYNCED")
    ]
    assert script.states[:5] == [None, "s0", "s0", "s1", "s2"]


@pytest.mark.parametrize(
    ("failure", "repeats", "letters"), [(Retry(1), 2, 0), (OSError(), 2, 0), (Reject("no"), 1, 1)]
)
def test_event_is_done_only_when_its_chain_ends(start, failure, repeats, letters):
    harness, script = start({"created": Continue(1, 0), "continue": [failure]})
    harness.create("a")
    harness.advance(60)
    assert (script.calls.count("created a"), len(harness.dead_letters)) == (repeats, letters)


def test_continue_without_its_hook_is_a_crash_that_says_so():
    class Forgetful(Watcher):
        kind = "Pod"

        def init(self, arg):
            return Continue(1, None)

    with pytest.raises(NotImplementedError, match="Forgetful has no handle_continue"):
        Harness(Forgetful)


@pytest.mark.parametrize("hook", ["init", "SYNCED", "created", "info"])
def test_timeout_follows_once_after_a_quiet_time(start, hook):
    harness, script = start({hook: NoReply(1, timeout=timedelta(seconds=5))})
    if hook == "created":
        harness.create("a")
    if hook == "info":
        harness.send("x")
    script.take()
    harness.advance(4.9)
    assert script.take() == []
    harness.advance(0.2)
    assert script.take() == ["TIMEOUT"]
    harness.advance(100)
    assert script.take() == []


@pytest.mark.parametrize(("poke", "call"), [(Harness.create, "created x"), (Harness.send, "info x")])
def test_event_or_message_cancels_a_timeout(start, poke, call):
    harness, script = start({"init": NoReply(1, timeout=5)})
    harness.advance(4)
    poke(harness, "x")
    harness.advance(100)
    assert script.calls == [call]


def test_neither_synced_nor_a_filtered_event_cancels_a_timeout(start):
    harness, script = start({"init": NoReply(1, timeout=5), "SYNCED": 2}, events=["deleted"])
    harness.create("a")
    harness.advance(5)
    assert script.calls == ["TIMEOUT"]


def test_timeout_of_zero_comes_after_what_already_waits(start):
    def busy(watcher):
        watcher.send("second")
        return NoReply(1, timeout=0)

    harness, script = start({"info first": busy, "info second": NoReply(2, timeout=0)})
    harness.send("first")
    assert script.calls == ["info first", "info second", "TIMEOUT"]


@pytest.mark.parametrize("wrong", [-1, "soon", float("nan"), float("inf"), True])
@pytest.mark.parametrize(("make", "name"), [(lambda v: NoReply(0, v), "timeout"), (Retry, "after")])
def test_wrong_duration_in_a_result_is_refused_where_it_is_made(make, name, wrong):
    with pytest.raises(ValueError, match=f"{name} must be a duration"):
        make(wrong)


def test_messages_come_in_order_and_none_is_one(start):
    def burst(watcher):
        for message in ("a", None, "b"):
            watcher.send(message)

    harness, script = start({"info go": burst})
    harness.send("go")
    assert script.calls == ["info go", "info a", "None", "info b"]


def test_messages_do_not_wait_behind_a_backlog_and_do_not_starve_it(start):
    def echo(watcher):
        watcher.send("x")

    _, script = start({"created a": echo, "info": [echo, echo]}, quiet=False, objects="abc", existing=True)
    calls = [call for call in script.calls if call != "SYNCED"]
    assert calls == ["init", "created a", "info x", "created b", "info x", "created c", "info x"]


def test_timers_fire_at_their_times_unless_cancelled(start):
    def set_timers(watcher):
        watcher.send_after(3, "late")
        watcher.send_after(timedelta(seconds=1), "early")
        watcher.send_after(2, "never").cancel()

    harness, script = start({"init": set_timers})
    harness.advance(2.9)
    assert script.take() == ["info early"]
    harness.advance(100)
    assert script.take() == ["info late"]


def test_timer_that_is_due_can_still_be_cancelled(start):
    def set_timers(watcher):
        watcher.send_after(1, "first")
        watcher.second = watcher.send_after(1, "second")

    harness, script = start({"init": set_timers, "info first": lambda watcher: watcher.second.cancel()})
    harness.advance(5)
    assert script.calls == ["info first"]


@pytest.mark.parametrize("end", [OSError(), Stop("unwell", 0)])
def test_timers_and_the_timeout_end_with_their_instance(start, end):
    def set_timers(watcher):
        watcher.send_after(5, "old")
        return NoReply(0, timeout=5)

    harness, script = start({"init": [set_timers], "info end": end})
    harness.send("end")
    harness.advance(1)
    assert script.take()[-2:] == ["init", "SYNCED"]
    script.watchers[0].send_after(1, "from the dead")
    harness.advance(100)
    assert script.calls == []


def test_full_mailbox_refuses_a_message(monkeypatch):
    monkeypatch.setattr(mailbox, "LIMIT", 2)
    script = Script({"init": lambda watcher: [watcher.send(message) for message in "abc"]})
    with pytest.raises(WatcherError, match="2 messages waiting"):
        Harness(Scripted, script)


def test_ended_watcher_refuses_a_message(start):
    harness, _ = start()
    harness.stop()
    with pytest.raises(WatcherError, match="not running"):
        harness.send("x")


def test_stopping_is_set_and_callbacks_run_once_before_terminate(start, logs):
    def prepare(watcher):
        watcher.at_stop(lambda: 1 / 0)
        watcher.at_stop(lambda: watcher.script.calls.append(f"stopping {watcher.stopping.is_set()}"))

    harness, script = start({"init": prepare})
    assert not script.watchers[0].stopping.is_set()
    harness.stop()
    assert script.calls == ["stopping True", "terminate shutdown"]
    assert [entry["event"] for entry in logs] == ["an at_stop callback failed"]


def test_callback_of_a_crashed_instance_is_not_run_at_the_stop(start):
    ran = []
    harness, script = start({"init": lambda w: w.at_stop(lambda: ran.append(w)), "info": OSError()})
    harness.send("x")
    harness.stop()
    assert ran == script.watchers[1:]
