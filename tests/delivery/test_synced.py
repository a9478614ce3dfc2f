"""When SYNCED comes."""

import pytest

from watcher import Reject, Retry, Stop


@pytest.mark.parametrize(
    ("objects", "existing", "between"),
    [("ab", True, ["created a", "created b"]), ("ab", False, []), ("", True, [])],
)
def test_synced_follows_the_objects_that_existed(start, objects, existing, between):
    harness, script = start(quiet=False, objects=objects, existing=existing)
    harness.create("z")
    harness.advance(100)
    assert script.calls == ["init", *between, "SYNCED", "created z"]
    assert [event.origin for event in script.events] == ["initial"] * len(between) + ["watch"]
    assert harness.status.synced


@pytest.mark.parametrize("debounce", [None, 5])
@pytest.mark.parametrize("failure", [Retry(60), Reject("no")])
def test_object_that_waits_or_is_rejected_does_not_delay_synced(start, failure, debounce):
    harness, script = start(
        {"created a": failure}, quiet=False, objects="ab", existing=True, debounce=debounce
    )
    assert script.calls == ["init", "created a", "created b", "SYNCED"]
    assert harness.status.synced


def test_filtered_objects_do_not_delay_synced(start):
    _, script = start(quiet=False, objects="ab", existing=True, events=["deleted"])
    assert script.calls == ["init", "SYNCED"]


def test_after_a_crash_synced_comes_before_any_event_with_a_full_cache(start):
    def rebuild(watcher):
        return {obj["metadata"]["name"] for obj in watcher.cache}

    harness, script = start({"SYNCED": rebuild, "created b": [OSError()]}, objects="a")
    harness.create("b")
    harness.advance(1)
    assert script.calls == ["created b", "terminate OSError", "init", "SYNCED", "created b"]
    assert script.states[-1] == {"a", "b"}


def test_after_a_crash_in_the_first_list_synced_still_follows_that_list(start):
    harness, script = start({"created a": [OSError()]}, quiet=False, objects="ab", existing=True)
    assert script.take() == ["init", "created a", "terminate OSError", "init", "created b"]
    assert not harness.status.synced
    harness.advance(1)
    assert script.take() == ["created a", "SYNCED"]
    assert harness.status.synced


def test_object_that_always_crashes_delays_synced_only_until_it_is_a_dead_letter(start):
    harness, script = start({"created": OSError()}, objects="a", existing=True)
    harness.advance(2)
    assert script.calls == ["created a", "terminate OSError", "init"] * 2 + ["SYNCED"]


def test_synced_comes_again_after_a_stop_with_a_restart(start):
    harness, script = start({"info": Stop("normal", 0)}, restart="permanent", objects="a", existing=True)
    harness.send("x")
    assert script.calls == ["info x", "terminate normal", "init", "SYNCED"]


def test_each_worker_gets_synced_after_its_own_objects(start):
    def note(watcher):
        return [*watcher.script.states[-1], watcher.script.calls[-1]]

    actions = {"init": lambda watcher: [], "created": note, "SYNCED": note}
    harness, _ = start(actions, workers=3, objects="abcdefgh", existing=True)
    assert [state.index("SYNCED") - len(state) for state in harness.states] == [-1, -1, -1]
    assert sum(map(len, harness.states)) == 8 + 3
