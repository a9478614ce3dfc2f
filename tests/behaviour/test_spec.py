"""What is checked before a watcher starts."""

import functools

import pytest

from watcher import ConfigError, Watcher, option
from watcher.testing import Harness


def subclass(**attributes):
    return type("Mine", (Watcher,), {"kind": "Pod", "__module__": "app", **attributes})


def test_options_are_set_before_init_and_a_keyword_beats_the_class():
    class Base(Watcher):
        kind = "Pod"
        namespace = "base"
        url: str = option()
        size: int = option(1)

        def init(self, arg):
            return (self.namespace, self.url, self.size)

    class Derived(Base):
        size = 2

    assert Harness(Base, url="u").state == ("base", "u", 1)
    assert Harness(Derived, url="u").state == ("base", "u", 2)
    assert Harness(Derived, url="u", size=3, namespace="given").state == ("given", "u", 3)
    assert (Derived.size, Derived.namespace) == (2, "base")


def test_name_is_the_dotted_name_of_the_class_unless_given():
    assert [subclass().child_spec(**given).name for given in ({}, {"name": "x"})] == ["app.Mine", "x"]


def test_spec_shows_neither_its_argument_nor_its_options():
    spec = subclass(token=option()).child_spec("private arg", token="private token")
    assert "private" not in repr(spec)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"restart": "permanant"}, "Did you mean permanent"), ({"cluster": "prod"}, "must be a Cluster")],
)
def test_wrong_restart_or_cluster_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        subclass().child_spec(**given)


async def short_async(self, message):
    pass


def generator(self, event_type, obj, state):
    yield


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("init", lambda self: None, r"Write def init\(self, arg\)"),
        ("handle_event", lambda self, obj, state: None, r"handle_event\(self, event_type, obj, state\)"),
        ("handle_event", lambda self, a, b, c, d: None, "wrong signature"),
        ("handle_event", lambda self, a, b, *, state: None, "wrong signature"),
        ("handle_event", generator, "has a yield"),
        ("handle_info", short_async, r"handle_info\(self, message, state\)"),
        ("handle_continue", lambda self, state: None, r"handle_continue\(self, arg, state\)"),
        ("terminate", lambda self: None, r"terminate\(self, reason, state\)"),
        ("__init__", lambda self, url: None, r"Set things up in init"),
        ("handle_events", lambda self, a, b, c: None, "Did you mean handle_event"),
        ("handleEvent", lambda self, a, b, c: None, "Did you mean handle_event"),
    ],
)
def test_hook_that_could_never_run_is_caught_at_start(hook, function, message):
    with pytest.raises(ConfigError, match=message):
        subclass(**{hook: function}).child_spec()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, *arguments: "ran",
        lambda self, a, b, c, extra=1: "ran",
        staticmethod(lambda a, b, c: "ran"),
        functools.wraps(lambda self, a, b, c, injected: None)(lambda self, *arguments: "ran"),
    ],
)
def test_any_hook_that_takes_the_arguments_is_accepted(function):
    harness = Harness(subclass(handle_event=function))
    harness.create("a")
    assert harness.state == "ran"


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("namespce", "a", "namespace"),
        ("namespaces", ["a"], "namespace"),
        ("labelSelector", "a=b", "label_selector"),
        ("DEBOUNCE", 1, "debounce"),
        ("handle_inf", lambda self, message, state: None, "handle_info"),
        ("terminated", lambda self, reason, state: None, "terminate"),
    ],
)
def test_near_miss_gets_a_warning(logs, name, value, meant):
    subclass(**{name: value}).child_spec()
    [entry] = logs
    assert entry["log_level"] == "warning"
    assert entry["event"].startswith(f"Mine.{name} is not")
    assert entry["event"].endswith(f"Did you mean {meant}?")


def test_other_attributes_are_the_users_own(logs):
    hooks = {"handle_event": lambda *_: None, "handle_events": lambda *_: None, "notify": lambda *_: None}
    subclass(threshold=3, _namespce="a", worker=property(lambda self: 1), **hooks).child_spec()
    assert logs == []
