"""Several instances of one watcher."""

import pytest

from watcher import Stop

NAMES = "abcdefgh"


def test_one_name_always_goes_to_one_worker_with_a_state_of_its_own(start):
    def note(watcher):
        watcher.script.states[-1].append(watcher.event.obj["metadata"]["name"])

    harness, _ = start({"init": lambda watcher: [], "created": note, "deleted": note}, workers=3)
    for change in (harness.create, harness.delete, harness.create):
        for name in NAMES:
            change(name)
    shares = [sorted(set(state)) for state in harness.states]
    assert sorted(name for share in shares for name in share) == list(NAMES)
    assert len(shares) == 3
    assert harness.states == [share * 3 for share in shares]


def test_later_workers_start_when_first_needed_and_a_message_reaches_all(start):
    harness, script = start(quiet=False, workers=4)
    assert script.take() == ["init", "SYNCED"]
    harness.send("x")
    assert sorted(script.take()) == ["SYNCED"] * 3 + ["info x"] * 4 + ["init"] * 3
    harness.stop()
    assert script.calls == ["terminate shutdown"] * 4


def test_send_and_send_after_reach_only_their_own_worker(start):
    def call_self(watcher):
        watcher.send("now")
        watcher.send_after(1, "later")

    receivers = []
    actions = {"info wake": None, "info": receivers.append}
    harness, script = start(actions, workers=3)
    harness.send("wake")
    call_self(script.watchers[1])
    harness.advance(1)
    assert receivers == [script.watchers[1]] * 2


def test_crash_restarts_only_its_own_worker(start):
    harness, script = start({"created": [OSError()]}, workers=3)
    harness.send("wake")
    script.take()
    harness.create("a")
    harness.advance(1)
    assert script.calls == ["created a", "terminate OSError", "init", "SYNCED", "created a"]


@pytest.mark.parametrize(("restart", "after"), [("transient", []), ("permanent", ["init", "SYNCED"])])
def test_stop_terminates_every_worker_before_any_starts_again(start, restart, after):
    harness, script = start({"created": Stop("normal", 0)}, workers=3, restart=restart)
    harness.send("wake")
    script.take()
    harness.create("a")
    assert script.calls == ["created a", *["terminate normal"] * 3, *after]
    assert all(watcher.stopping.is_set() for watcher in script.watchers[:3])


@pytest.mark.parametrize("end", [OSError(), Stop("reload", 0)])
def test_one_message_is_one_failure_however_many_workers_it_reaches(start, end):
    harness, script = start({"info": end}, workers=8)
    harness.send("x")
    harness.advance(600)
    assert (harness.status.phase, script.calls.count("info x")) == ("running", 8)
