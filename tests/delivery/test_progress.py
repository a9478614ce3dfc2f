"""Which failures of events add up to a watcher that makes no progress."""

import pytest

from tests.support.script import Script, Scripted
from watcher import Pool, WatcherFailed
from watcher.testing import Harness

each_kind_of_workers = pytest.mark.parametrize("workers", [1, 4, Pool(4)], ids=repr)


@each_kind_of_workers
def test_five_of_a_thousand_objects_that_crash_are_five_dead_letters_and_it_goes_on(workers):
    names = [f"o{number}" for number in range(1000)]
    bad = names[100::200]
    script = Script({f"created {name}": KeyError("spec") for name in bad})
    with Harness(Scripted, script, objects=names, existing=True, workers=workers) as harness:
        harness.advance(60)
        assert sorted(letter.obj["metadata"]["name"] for letter in harness.dead_letters) == bad
        harness.create("later")
        assert (harness.status.phase, harness.status.events["created", "handled"]) == ("running", 996)


@each_kind_of_workers
def test_objects_that_crash_with_no_success_since_still_fail_the_watcher(workers):
    script = Script({"created": KeyError("spec"), "created good": None})
    harness = Harness(Scripted, script, workers=workers)
    harness.create("good")
    for name in "abcde":
        harness.create(name)
    with pytest.raises(WatcherFailed, match=r"makes no progress.*KeyError"):
        harness.advance(60)


def tick(watcher):
    watcher.send_after(0.1, "tick")


@each_kind_of_workers
def test_timer_that_ticks_does_not_hide_that_every_event_crashes(workers):
    script = Script({"created": KeyError("spec"), "SYNCED": tick, "info tick": tick})
    harness = Harness(Scripted, script, workers=workers)
    for name in "abcd":
        harness.create(name)
        harness.advance(10)
    assert script.calls[-1] == "info tick"
    assert "KeyError" in harness.status.error
    with pytest.raises(WatcherFailed, match="makes no progress"):
        harness.create("e")
        harness.advance(10)


def test_only_an_event_that_succeeds_clears_the_error_of_one_that_crashed():
    with Harness(Scripted, Script({"created bad": KeyError("spec")})) as harness:
        harness.create("bad")
        harness.advance(10)
        harness.send("x")
        assert "KeyError" in harness.status.error
        harness.create("good")
        assert harness.status.error is None
