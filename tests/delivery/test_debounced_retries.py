"""With `debounce`, a change that waits on Retry gives way only to an event that a hook will see."""

import pytest

from tests.support.script import Script, Scripted
from watcher import Retry
from watcher.testing import Harness


def deleted_while_its_change_waits(script, **options):
    harness = Harness(Scripted, script, objects=["a"], debounce=1, **options)
    harness.modify("a", data={"n": "1"})
    harness.advance(2)
    assert script.take()[-1] == "modified a"
    harness.delete("a")
    harness.advance(600)
    assert harness.status.pending == 0
    return harness


def test_change_is_handled_though_the_deletion_behind_it_is_filtered_out():
    script = Script({"modified": [Retry(10)]})
    harness = deleted_while_its_change_waits(script, events=["modified"])
    assert script.calls == ["modified a"]
    assert (script.events[-1].obj["data"], harness.dead_letters) == ({"n": "1"}, [])


def test_change_that_never_succeeds_becomes_a_dead_letter():
    harness = deleted_while_its_change_waits(
        Script({"modified": Retry(10)}), events=["modified"], retry_for=60
    )
    assert [(letter.type, letter.obj["data"]) for letter in harness.dead_letters] == [
        ("modified", {"n": "1"})
    ]


@pytest.mark.parametrize("events", [None, ["modified", "deleted"]])
def test_deletion_that_the_hook_sees_still_replaces_the_change(events):
    script = Script({"modified": Retry(10)})
    deleted_while_its_change_waits(script, events=events)
    assert script.calls == ["deleted a"]


def test_change_is_not_lost_to_a_newer_one_that_fields_would_filter_out():
    script = Script({"modified": [Retry(10)]})
    with Harness(Scripted, script, objects=["a"], debounce=1, fields=["data.n"]) as harness:
        harness.modify("a", data={"n": "1"})
        harness.advance(2)
        harness.modify("a", data={"other": "x"})
        harness.advance(600)
        assert harness.status.events["modified", "handled"] == 1
    assert script.events[-1].obj["data"] == {"n": "1", "other": "x"}
