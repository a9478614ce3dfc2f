"""Slips in a user's class that would otherwise pass in silence."""

import pytest

from tests.support.script import Script, Scripted, captured_logs
from watcher import ConfigError, FunctionInvoker, Retry, Stop, Watcher, option
from watcher.testing import Harness


def test_restarts_that_look_like_progress_are_slowed_down():
    script = Script({"init": lambda watcher: watcher.send("go"), "info go": Stop("normal", None)})
    harness = Harness(Scripted, script, restart="permanent")
    at_once = script.calls.count("init")
    harness.advance(10)
    assert at_once < script.calls.count("init") <= 12 * at_once <= 300


def test_returning_the_retry_class_does_not_finish_the_event():
    harness = Harness(Scripted, Script({"created a": lambda watcher: Retry}))
    harness.create("a")
    assert harness.status.pending == 1


def test_messages_about_a_wrong_retry_or_option_name_the_cure():
    class Plain(Watcher):
        kind, url = "Pod", "a"

    with pytest.raises(ValueError, match=r"Retry\(why='db down'\)"):
        Retry("db down")
    with pytest.raises(ConfigError, match=r"url = option\("):
        Plain.child_spec(url="b")
    with pytest.raises(ConfigError, match=r"Supervisor\("):
        Plain.child_spec(max_restarts=1)


def test_framework_option_that_is_declared_anew_is_still_checked():
    class Files(Watcher):
        kind = "Pod"
        permissions: str = option("0644")

    with pytest.raises(ConfigError, match="'permissions' must be a mapping"):
        Files.child_spec()


@pytest.mark.parametrize(
    ("name", "hint"), [("once", "hides"), ("cache", "hides"), ("selector", "label_selector")]
)
def test_attribute_that_does_not_do_what_it_seems_to_is_warned_of(name, hint):
    with captured_logs() as logs:
        type("Mine", (Watcher,), {"kind": "Pod", name: "a=b"}).child_spec()
    assert [hint in line["event"] for line in logs] == [True]


async def awaited(self, event): ...


@pytest.mark.parametrize(
    ("name", "method", "problem"),
    [
        ("build_requests", lambda self, event: None, "Did you mean build_request"),
        ("build_request", lambda self: None, "wrong signature"),
        ("build_request", awaited, "cannot be async"),
    ],
)
def test_mistaken_build_request_fails_the_start(name, method, problem):
    with pytest.raises(ConfigError, match=problem):
        type("Mine", (FunctionInvoker,), {"kind": "Pod", name: method}).child_spec()


@pytest.mark.parametrize("path", ["{.spec}", "$.spec", "metadata.labels.app.kubernetes.io/name"])
def test_path_that_could_never_match_is_refused(path):
    with pytest.raises(ConfigError, match="option 'fields'"):
        Scripted.child_spec(fields=[path])


def test_key_after_a_list_looks_into_each_item():
    script = Script()
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [{"image": "1"}]}}
    harness = Harness(Scripted, script, objects=[pod], fields=["spec.containers.image"])
    harness.modify("a", spec={"containers": [{"image": "1", "args": ["-v"]}]})
    assert script.events == []
    harness.modify("a", spec={"containers": [{"image": "2"}]})
    assert [event.type for event in script.events] == ["modified"]
