"""A hook that takes many events at once."""

import asyncio
import random

import pytest

from watcher import BatchWatcher, ConfigError, Pool, Reject, Retry, WatcherError
from watcher.testing import Harness


class Sink:
    """Keeps each call, and the events of those that returned."""

    def __init__(self, fault=lambda names: None):
        self.fault = fault
        self.calls = []
        self.kept = []

    def take(self, watcher, events):
        names = [event.obj["metadata"]["name"] for event in events]
        self.calls.append((watcher.now(), names))
        if error := self.fault(names):
            raise error
        self.kept += events

    @property
    def batches(self):
        return [names for _, names in self.calls]


class Feed(BatchWatcher):
    kind = "ConfigMap"
    existing = True

    def handle_batch(self, events, sink):
        sink.take(self, events)


class AsyncFeed(Feed):
    async def handle_batch(self, events, sink):
        await asyncio.sleep(0)
        sink.take(self, events)


def names(count):
    return [f"n{number:03}" for number in range(count)]


@pytest.mark.parametrize("cls", [Feed, AsyncFeed])
def test_what_is_ready_comes_in_order_in_batches_of_the_size(cls):
    sink = Sink()
    with Harness(cls, sink, objects=names(250)) as harness:
        assert sink.batches == [names(250)[:100], names(250)[100:200], names(250)[200:]]
        assert (harness.status.pending, harness.status.synced) == (0, True)
        assert harness.status.events == {("created", "handled"): 250}


def test_a_batch_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("watcher.delivery.queue.LARGEST_BATCH", 2500)
    sink = Sink()
    Harness(Feed, sink, objects=[{"metadata": {"name": name}, "data": {"x": "x" * 1000}} for name in "abcde"])
    assert sink.batches == [["a", "b"], ["c", "d"], ["e"]]


def test_batch_wait_lets_a_batch_fill_but_holds_no_full_one():
    sink = Sink()
    harness = Harness(Feed, sink, batch_size=3, batch_wait=2)
    harness.create("a")
    harness.advance(1)
    harness.modify("a", data={"v": "1"})
    harness.advance(5)
    for name in "bcde":
        harness.create(name)
    assert sink.calls == [(2, ["a", "a"]), (6, ["b", "c", "d"])]
    harness.advance(2)
    assert sink.calls[2:] == [(8, ["e"])]


def test_batch_wait_does_not_wait_for_events_that_have_no_room():
    sink = Sink()
    harness = Harness(Feed, sink, batch_wait=60, max_pending=2)
    harness.create("a")
    harness.create("b")
    assert sink.batches == [["a", "b"]]


def test_filters_and_debounce_apply():
    sink = Sink()
    harness = Harness(Feed, sink, objects="ab", batch_wait=1, debounce=5, fields=["data"])
    for value in "123":
        harness.modify("a", data={"v": value})
    harness.modify("b", metadata={"labels": {"x": "y"}})
    harness.advance(60)
    assert sink.calls == [(1, ["a", "b"]), (5, ["a"])]
    assert sink.kept[-1].obj["data"] == {"v": "3"}
    assert harness.status.pending == 0


def test_retry_brings_the_whole_batch_back():
    failures = [Retry(7), Retry(7)]
    sink = Sink(lambda names: failures and failures.pop())
    harness = Harness(Feed, sink, objects="abc")
    harness.advance(60)
    assert sink.calls == [(time, ["a", "b", "c"]) for time in (0, 7, 14)]
    assert [event.attempt for event in sink.kept] == [3, 3, 3]


@pytest.mark.parametrize("bad", [0, 317, 499])
@pytest.mark.parametrize(("error", "attempts"), [(OSError("no"), 3), (Reject("no"), 1)])
def test_one_bad_event_in_500_becomes_the_only_dead_letter(bad, error, attempts):
    everyone = names(500)
    sink = Sink(lambda names: everyone[bad] in names and error)
    harness = Harness(Feed, sink, objects=everyone, batch_size=500)
    harness.advance(600)
    (letter,) = harness.dead_letters
    assert (letter.obj["metadata"]["name"], letter.attempts) == (everyone[bad], attempts)
    assert [event.obj["metadata"]["name"] for event in sink.kept] == everyone[:bad] + everyone[bad + 1 :]
    assert {event.attempt for event in sink.kept} == {1}
    assert len(sink.calls) <= 21
    assert (harness.status.phase, harness.status.pending) == ("running", 0)


def test_a_batch_whose_retry_for_runs_out_is_halved():
    sink = Sink(lambda names: "c" in names and Retry(why="busy"))
    harness = Harness(Feed, sink, objects="abcd", retry_for=10)
    harness.advance(600)
    assert [(letter.obj["metadata"]["name"], letter.reason) for letter in harness.dead_letters] == [
        ("c", "retry_for has run out: busy")
    ]
    assert [event.obj["metadata"]["name"] for event in sink.kept] == ["a", "b", "d"]


def test_while_nothing_succeeds_each_step_backs_off():
    sink = Sink(lambda names: OSError("down"))
    harness = Harness(Feed, sink, objects=names(100))
    harness.advance(10)
    assert [(time, len(names)) for time, names in sink.calls] == [
        (0, 100),
        (0, 50),
        (0.5, 25),
        (1.5, 13),
        (3.5, 7),
        (7.5, 4),
    ]
    sink.fault = lambda names: None
    harness.advance(30)
    assert (len(sink.kept), harness.dead_letters) == (100, [])


@pytest.mark.parametrize("seed", range(30))
def test_any_history_of_failures_keeps_each_objects_order_and_loses_nothing(seed):
    pick = random.Random(seed)
    sink = Sink(lambda names: pick.choice([None] * 4 + [Retry(1), OSError()]))
    options = {"workers": pick.choice([1, 2, Pool(3)]), "batch_size": pick.choice([1, 4, 50])}
    harness = Harness(Feed, sink, objects="abcd", batch_wait=1, max_attempts=99, fields=["data"], **options)
    for version in range(60):
        change = (
            {"data": {"v": str(version)}} if version % 3 else {"metadata": {"labels": {"v": str(version)}}}
        )
        harness.modify(pick.choice("abcd"), **change)
        harness.advance(pick.choice([0, 0, 0, 1]))
    harness.advance(3000)
    versions = [
        (event.obj["metadata"]["name"], int(event.obj["data"]["v"])) for event in sink.kept if event.old
    ]
    assert sorted(version for _, version in versions) == [version for version in range(60) if version % 3]
    assert sorted(versions, key=lambda item: item[0]) == sorted(versions)
    assert harness.status.pending == 0


def test_there_is_no_event_in_hand():
    seen = []

    class Curious(Feed):
        def handle_batch(self, events, state):
            with pytest.raises(WatcherError, match="not a batch"):
                self.once("x")
            seen.append(self.event)

    Harness(Curious, objects="a")
    assert seen == [None]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "Write def handle_batch"),
        ({"handle_batch": Feed.handle_batch, "handle_event": lambda *_: None}, "never calls handle_event"),
        ({"handle_batch": lambda self, events: None}, r"Write def handle_batch\(self, events, state\)"),
        ({"handle_batch": Feed.handle_batch, "batch_size": 0}, "'batch_size' must be at least 1"),
        ({"handle_batch": Feed.handle_batch, "batch_wait": -1}, "'batch_wait' must be"),
    ],
)
def test_a_wrong_class_is_refused_with_the_cure(body, message):
    with pytest.raises(ConfigError, match=message):
        type("Wrong", (BatchWatcher,), {"kind": "Pod", **body}).child_spec()


def test_batch_that_waits_on_retry_holds_back_neither_synced_nor_other_objects():
    sink = Sink(lambda names: "a" in names and Retry(3600))
    harness = Harness(Feed, sink, objects="ab", max_pending=4)
    assert harness.status.synced
    for version in range(20):
        harness.modify("a", data={"v": str(version)})
    harness.create("c")
    assert [event.obj["metadata"]["name"] for event in sink.kept] == ["c"]
