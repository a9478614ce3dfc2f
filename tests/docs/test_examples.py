"""Runs the manual's watchers, as they stand on the page, through crashes and retries."""

import errno
import runpy
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from tests.support.manual import write_examples
from watcher.testing import Harness


@pytest.fixture
def example(tmp_path):
    write_examples(tmp_path)
    return lambda file, name: runpy.run_path(str(tmp_path / file))[name]


def test_first_example_warns_once_of_a_pod_whose_event_crashed_the_hook(example):
    class CrashesOnce(example("phases.py", "PodPhases")):
        def handle_event(self, event_type, pod, phases):
            if event_type == "modified" and self.event.attempt == 1:
                raise RuntimeError("a slip")
            return super().handle_event(event_type, pod, phases)

    with capture_logs() as logs, Harness(CrashesOnce) as harness:
        harness.create("web", status={"phase": "Running"})
        harness.modify("web", status={"phase": "Failed"})
        harness.advance(5)
        harness.modify("web", status={"reason": "Evicted"})
        harness.advance(5)
        assert harness.status.pending == 0
    assert [log["phase"] for log in logs if log["event"] == "phase reached"] == ["Failed"]


@pytest.fixture
def stuck_mirror(example, tmp_path, monkeypatch):
    """The reconcile recipe, retrying a ConfigMap that cannot be written. Also gives the events handled."""
    handled = []

    class Recording(example("mirror.py", "Mirror")):
        def handle_event(self, event_type, config, state):
            super().handle_event(event_type, config, state)
            handled.append((event_type, config["data"]["text"]))

    def write_text(path, text):
        if text == "too large":
            raise OSError(errno.EFBIG, "File too large")
        path.write_bytes(text.encode())

    monkeypatch.setattr(Path, "write_text", write_text)
    with Harness(Recording, directory=tmp_path) as harness:
        harness.create("motd", data={"text": "too large"})
        harness.advance(10)
        assert (harness.status.pending, handled) == (1, [])
        yield harness, handled


def test_reconcile_recipe_reaches_the_mended_state_and_the_creation_is_not_merged(stuck_mirror, tmp_path):
    harness, handled = stuck_mirror
    harness.modify("motd", data={"text": "mended"})
    harness.advance(120)
    assert handled == [("created", "too large"), ("modified", "mended")]
    assert (tmp_path / "motd").read_text() == "mended"


def test_reconcile_recipe_lets_go_of_a_failing_object_that_is_deleted(stuck_mirror, tmp_path):
    harness, handled = stuck_mirror
    (tmp_path / "motd").touch()
    harness.delete("motd")
    harness.advance(120)
    assert [event_type for event_type, _ in handled] == ["created", "deleted"]
    assert not (tmp_path / "motd").exists()
