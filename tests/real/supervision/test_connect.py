"""`connect`: events as a loop."""

import contextlib
import functools
import itertools
import threading

import pytest

from tests.support.waiting import wait_for
from watcher import ConfigError, Reject, connect


@pytest.fixture
def watch(cluster, namespace):
    return functools.partial(connect, "cm", namespace, cluster=cluster)


def take(events, count):
    return [(event.type, event.obj["metadata"]["name"]) for event in itertools.islice(events, count)]


def test_changes_come_in_order_across_a_broken_connection(watch, api, namespace, proxy):
    api.create_configmap(namespace, "old")
    with watch(cluster=proxy.cluster) as events:
        obj = api.create_configmap(namespace, "a")
        assert take(events, 1) == [("created", "a")]
        proxy.refuse()
        api.label(obj, n="1")
        api.delete(obj)
        proxy.heal()
        assert take(events, 2) == [("modified", "a"), ("deleted", "a")]
    assert (list(events), events.status.phase, events.status.pending) == ([], "stopped", 0)


@pytest.mark.parametrize("workers", [1, 3])
def test_options_are_a_watchers(watch, api, namespace, workers):
    for name in "abcdef":
        api.create_configmap(namespace, name, labels={"wanted": str(name != "b")})
    with watch(existing=True, label_selector={"wanted": "True"}, workers=workers) as events:
        assert sorted(take(events, 5)) == [("created", name) for name in "acdef"]


@pytest.mark.parametrize(
    ("options", "message"), [({"existng": True}, "existing"), ({"fields": [""]}, "fields")]
)
def test_wrong_option_fails_before_the_block(watch, options, message):
    with pytest.raises(ConfigError, match=message), watch(**options):
        pytest.fail("the block ran")


@pytest.mark.parametrize(("fails", "next_time"), [(False, "bc"), (True, "abc")])
def test_event_in_hand_is_done_unless_the_block_raises(watch, api, namespace, tmp_path, fails, next_time):
    for name in "abc":
        api.create_configmap(namespace, name)
    options = {"existing": True, "journal": tmp_path / "journal.db"}
    with contextlib.suppress(ZeroDivisionError), watch(**options) as events:
        assert take(events, 1) == [("created", "a")]
        if fails:
            raise ZeroDivisionError
    with watch(**options) as events:
        assert take(events, len(next_time)) == [("created", name) for name in next_time]


def test_another_thread_can_end_a_loop_that_waits(watch, api, namespace):
    def stop_once_idle():
        wait_for(lambda: events.status.events.get(("created", "handled")))
        events.stop()

    with watch() as events:
        stopper = threading.Thread(target=stop_once_idle)
        stopper.start()
        api.create_configmap(namespace, "a")
        assert take(events, 100) == [("created", "a")]
        stopper.join()


@pytest.mark.parametrize(("error", "tries"), [(ValueError("no"), 2), (Reject("no"), 1)])
def test_event_on_which_the_loop_keeps_failing_becomes_a_dead_letter(
    watch, api, namespace, tmp_path, error, tries
):
    api.create_configmap(namespace, "bad")
    options = {"existing": True, "journal": tmp_path / "j.db", "max_attempts": 2}
    for _ in range(tries):
        with pytest.raises(type(error)), watch(**options) as events:
            assert take(events, 1) == [("created", "bad")]
            raise error
    with watch(**options) as events:
        api.create_configmap(namespace, "good")
        assert (take(events, 1), events.status.dead_letters) == ([("created", "good")], 1)
