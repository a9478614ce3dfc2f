"""A call that hangs holds up only its own object."""

from tests.support.journals import seen
from tests.support.offline import Offline
from tests.support.script import Gate, Script, Scripted
from watcher import Pool


def test_others_go_on_while_a_hung_calls_large_object_keeps_changing(monkeypatch):
    monkeypatch.setattr("watcher.delivery.queue.HUNG_AFTER", 0.05)
    script = Script({"created big": (gate := Gate())})
    changes = [seen("big", 11 + n, data={"key": "x" * 200_000}) for n in range(400)]
    with Offline(Scripted, script, workers=Pool(2)) as watcher, gate:
        watcher.feed([*changes, seen("other", 500)], at_once=5)
        script.wait_for("created other")
        assert "modified big" not in script.calls
        gate.open()
        script.wait_for("modified big")
