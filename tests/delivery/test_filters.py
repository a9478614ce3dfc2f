"""`events`, `fields`, `debounce` and `resync`."""

import pytest

from watcher import Retry, Stop


def edit(harness, *values, pause=0):
    for value in values:
        harness.modify("a", spec={"n": value})
        harness.advance(pause)


def steps(script):
    return [(event.type, event.old["spec"]["n"], event.obj["spec"]["n"]) for event in script.events]


A = [{"metadata": {"name": "a"}, "spec": {"n": 0}}]


def test_events_picks_types_and_the_rest_still_update_old_and_the_cache(start):
    harness, script = start(events=["created", "deleted"], objects=A)
    edit(harness, 1)
    assert script.watchers[0].cache.get("a", "default")["spec"] == {"n": 1}
    harness.delete("a")
    harness.create("b")
    assert script.calls == ["deleted a", "created b"]
    assert script.events[0].old["spec"] == {"n": 1}
    assert harness.status.events["modified", "filtered"] == 1


@pytest.mark.parametrize(
    ("field", "ignored", "noticed"),
    [
        ("spec", {"status": {"n": 1}}, {"spec": {"n": 1}}),
        ("spec.n", {"spec": {"m": 1}}, {"spec": {"n": None}}),
        ("spec.list[1]", {"spec": {"list": [1]}}, {"spec": {"list": [1, 2]}}),
        ("metadata", {"metadata": {"managedFields": [{}]}}, {"metadata": {"labels": {"a": "b"}}}),
        (
            'metadata.annotations["a.b/c"]',
            {"metadata": {"annotations": {"a": "1"}}},
            {"metadata": {"annotations": {"a.b/c": "1"}}},
        ),
    ],
)
def test_fields_passes_a_modification_only_if_one_of_them_differs(start, field, ignored, noticed):
    harness, script = start(fields=["no.such.field", field])
    harness.create(A[0])
    before = harness.modify("a", **ignored)
    after = harness.modify("a", **noticed)
    harness.delete("a")
    assert script.calls == ["created a", "modified a", "deleted a"]
    assert (script.events[1].old, script.events[1].obj) == (before, after)


def test_burst_is_one_event_from_before_it_to_its_last_state(start):
    harness, script = start(debounce=2, objects=A)
    edit(harness, 1, 2, 3, pause=1)
    harness.advance(0.875)
    assert script.calls == []
    harness.advance(0.125)
    assert steps(script) == [("modified", 0, 3)]
    assert harness.status.events == {("modified", "debounced"): 2, ("modified", "handled"): 1}


def test_burst_on_one_object_holds_no_other(start):
    harness, script = start(debounce=2, objects=[*A, "b"])
    harness.modify("b", spec={"n": 1})
    edit(harness, 1, 2, 3, pause=1)
    assert script.calls == ["modified b"]


@pytest.mark.parametrize(("debounce_max", "every"), [(5, 5), (None, 20)])
def test_object_that_never_rests_is_delivered_every_debounce_max(start, debounce_max, every):
    harness, script = start(debounce=2, debounce_max=debounce_max, objects=A)
    edit(harness, *range(1, 41), pause=1)
    assert steps(script) == [("modified", n, n + every) for n in range(0, 40, every)]


def test_creations_and_deletions_are_neither_swallowed_nor_held(start):
    harness, script = start(debounce=60)
    for _ in range(2):
        harness.create(A[0])
        assert script.take() == ["created a"]
        edit(harness, 1, 2)
        harness.delete("a")
        assert script.take() == ["modified a", "deleted a"]


@pytest.mark.parametrize("hold", [Retry(3), OSError()])
def test_burst_that_began_behind_another_event_is_still_one_event(start, hold):
    harness, script = start({"created": [hold] * (1 if isinstance(hold, Retry) else 3)}, debounce=1)
    harness.create(A[0])
    edit(harness, *range(1, 21), pause=0.25)
    harness.advance(1)
    script.events = [event for event in script.events if event.type == "modified"]
    assert steps(script) == [("modified", 0, 20)]


def test_debounce_runs_before_the_filters(start):
    harness, script = start(debounce=2, fields=["spec"], objects=A)
    edit(harness, 1, 0)
    harness.advance(5)
    edit(harness, 2)
    harness.modify("a", status={"n": 1})
    harness.advance(5)
    assert steps(script) == [("modified", 0, 2)]


def test_held_burst_outlasts_a_restart(start):
    harness, script = start({"info": Stop("unwell", 0)}, debounce=2, objects=A)
    edit(harness, 1)
    harness.send("x")
    edit(harness, 2)
    harness.advance(5)
    assert steps(script) == [("modified", 0, 2)]


def test_newer_event_replaces_a_modification_that_waits_on_retry(start):
    harness, script = start({"modified": [Retry(600)]}, debounce=1, objects=A)
    edit(harness, 1, 2, pause=1)
    harness.advance(3600)
    assert steps(script) == [("modified", 0, 1), ("modified", 0, 2)]


def test_deletion_replaces_a_modification_that_waits_on_retry(start):
    harness, script = start({"modified": Retry(600)}, debounce=1, objects=A)
    edit(harness, 1, pause=1)
    harness.delete("a")
    assert (script.calls, harness.status.pending) == (["modified a", "deleted a"], 0)


def test_replacement_of_a_failed_event_passes_fields(start):
    harness, script = start({"modified": [Retry(600)]}, debounce=1, fields=["spec"], objects=A)
    edit(harness, 1, 0, pause=1)
    assert steps(script) == [("modified", 0, 1), ("modified", 0, 0)]


def test_replacements_do_not_renew_retry_for(start):
    harness, _ = start({"modified": Retry(600)}, debounce=1, retry_for=30, objects=A)
    edit(harness, *range(1, 5), pause=10)
    assert len(harness.dead_letters) == 1


def test_resync_repeats_each_known_object_past_fields_and_debounce(start):
    harness, script = start(resync=60, fields=["status"], debounce=30, objects=[*A, "b"])
    harness.advance(59)
    assert script.calls == []
    harness.advance(1)
    assert script.take() == ["modified a", "modified b"]
    harness.delete("b")
    harness.advance(60)
    assert script.take() == ["deleted b", "modified a"]
    resyncs = [event for event in script.events if event.origin == "resync"]
    assert len({event.id for event in resyncs}) == 3
    assert all(event.old == event.obj and event.changes == [] for event in resyncs)


def test_resync_skips_an_object_that_has_something_pending(start):
    harness, script = start({"created a": [Retry(150)]}, resync=60, objects="b")
    harness.create("a")
    harness.advance(150)
    assert script.calls == ["created a", "modified b", "modified b", "created a"]
