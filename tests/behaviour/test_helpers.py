"""`once`, `cache` and `tally`."""

import pytest

from tests.support.script import Script, Scripted
from watcher import Continue, Reject, Retry, Stop, WatcherError
from watcher.testing import Harness


def asking(answers, *keys, within=None, then=None):
    def ask(watcher):
        answers.extend(watcher.once(key, within=within) for key in keys)
        if isinstance(then, Exception):
            raise then
        return then

    return ask


def test_once_is_true_the_first_time_for_each_key_and_object(start):
    answers = []
    harness, _ = start({"created": asking(answers, "x", "x"), "modified": asking(answers, "x", "y")})
    harness.create("a")
    harness.create("b")
    harness.advance(10**7)
    harness.modify("a", data={"k": "v"})
    assert answers == [True, False, True, False, False, True]


def test_once_is_true_again_only_after_within(start):
    answers = []
    harness, _ = start({"modified": asking(answers, "x", within=10)}, objects="a")
    for number in range(5):
        harness.modify("a", data={"n": str(number)})
        harness.advance(6)
    assert answers == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("outcome", "used"),
    [(OSError(), False), (Retry(1), False), (Reject("no"), False), (Continue(1, 0), False), (None, True)],
)
def test_once_is_used_up_only_by_a_hook_that_returns(start, outcome, used):
    answers = []
    actions = {"created": [asking(answers, "x", then=outcome)], "modified": asking(answers, "x")}
    harness, _ = start({**actions, "continue": OSError()})
    harness.create("a")
    harness.modify("a", data={"k": "v"})
    harness.advance(5)
    assert answers == [True, not used]


@pytest.mark.parametrize("end", [OSError(), Stop("unwell", 0)])
def test_once_outlasts_the_instance_and_goes_with_the_object(start, end):
    answers = []
    harness, _ = start({"created": asking(answers, "x"), "deleted": asking(answers, "x"), "info": end})
    harness.create("a")
    harness.send("end")
    harness.advance(5)
    harness.delete("a")
    harness.create("a")
    assert answers == [True, False, True]


def test_once_needs_an_event():
    with pytest.raises(WatcherError, match="needs an event"):
        Harness(Scripted, Script({"init": asking([], "x")}))


def test_cache_gives_copies_of_the_newest_objects(start):
    harness, script = start({"init": lambda watcher: len(watcher.cache)}, objects=["x/a", "y/a", "x/b"])
    cache = script.watchers[0].cache
    newest = harness.modify("x/a", data={"k": "v"})
    harness.delete("x/b")
    cache.get("a", "x").clear()
    next(iter(cache)).clear()
    assert (cache.get("a", "x"), cache.get("b", "x"), cache.get("a")) == (newest, None, None)
    assert [obj["metadata"]["namespace"] for obj in cache] == ["x", "y"]
    assert (len(cache), harness.state) == (2, 0)


@pytest.mark.parametrize("options", [{"namespace": "team"}, {"kind": "Node", "namespace": "ignored"}])
def test_cache_needs_no_namespace_where_there_is_no_choice(start, options):
    harness, script = start(**options)
    assert harness.create("a") == script.watchers[0].cache.get("a")


def test_cache_is_shared_by_workers_and_can_be_ahead_of_the_event(start):
    harness, script = start({"created": Retry(5)}, workers=2)
    harness.send("wake up")
    harness.create("a")
    newest = harness.modify("a", data={"k": "v"})
    assert [watcher.cache.get("a", "default") for watcher in script.watchers] == [newest, newest]
    assert "modified a" not in script.calls


def test_tallies_add_up_over_workers_and_crashes(start):
    def count(watcher):
        watcher.tally("seen", b="2", a="1")
        watcher.tally("plain")
        raise OSError

    harness, _ = start({"info": count}, workers=2)
    harness.send("x")
    harness.send("x")
    assert harness.status.tallies == {("seen", (("a", "1"), ("b", "2"))): 4, ("plain", ()): 4}


@pytest.mark.parametrize(("name", "labels"), [("a-b", {}), ("", {}), ("a", {"watcher": "x"})])
def test_tally_refuses_what_cannot_be_a_metric(name, labels):
    with pytest.raises(ValueError, match="letters, digits"):
        Harness(Scripted, Script({"init": lambda watcher: watcher.tally(name, **labels)}))
