"""The queue's policy for a reconciler: a newer change replaces what waits."""

from dataclasses import replace

import pytest

from tests.support.script import Script, Scripted
from watcher import Retry
from watcher.testing import Harness


class Latest(Scripted):
    @classmethod
    def _watcher_configure(cls, settings, options):
        return replace(settings, latest_only=True)


@pytest.fixture
def script():
    return Script()


def test_a_newer_change_replaces_what_waits_and_cuts_its_backoff_short(script):
    script.actions["created"] = Retry(300)
    harness = Harness(Latest, script)
    harness.create("a")
    harness.modify("a", data={"v": "1"})
    assert (script.calls[2:], harness.status.pending) == (["created a", "modified a"], 0)


def test_a_waiting_deletion_is_never_replaced(script):
    script.actions["deleted"] = [Retry(300)]
    harness = Harness(Latest, script, objects="a")
    harness.delete("a")
    harness.create("a")
    harness.modify("a", data={"v": "1"})
    harness.advance(300)
    assert script.calls[2:] == ["deleted a", "deleted a", "modified a"]


def test_a_revisit_that_is_overtaken_still_comes(script):
    script.actions |= {"created": lambda watcher: watcher.event.revisit(5), "modified": [Retry(300)]}
    harness = Harness(Latest, script)
    harness.create("a")
    harness.modify("a", data={"v": "1"})
    harness.advance(10)
    harness.modify("a", data={"v": "2"})
    harness.advance(5)
    assert [(event.origin, event.obj["data"]["v"]) for event in script.events[1:]] == [
        ("watch", "1"),
        ("watch", "2"),
        ("revisit", "2"),
    ]
