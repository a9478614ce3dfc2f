"""Clause 5 of the delivery contract: with a durable journal, a restart loses nothing."""

import threading
import time
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.journal_commands import as_json, command
from tests.support.recorder import Record, Recorder
from tests.support.waiting import wait_for
from watcher import ConfigError, Retry, Supervisor


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else tmp_path / "journal.db"


@pytest.fixture
def start(cluster, namespace, journal):
    """Starts a Recorder on the journal, and returns its record and its ref."""
    with ExitStack() as stack:

        def start(watcher=Recorder, **options):
            record = Record()
            options = {"namespace": namespace, "journal": journal, "name": "w", **options}
            return record, stack.enter_context(watcher.start_link(record, cluster=cluster, **options))

        yield start


@pytest.fixture
def all_seen(api, namespace):
    """Returns all that a record gets before an object that is made now."""

    def all_seen(record, **fields):
        sentinel = api.create_configmap(namespace, "sentinel", **fields)
        wait_for(lambda: ("created", "sentinel", "watch") in record.seen)
        api.delete(sentinel)
        wait_for(lambda: record.seen[-1] == ("deleted", "sentinel", "watch"))
        return record.seen[:-2]

    return all_seen


def test_clean_stop_repeats_nothing_and_keeps_the_backlog(api, namespace, start, all_seen):
    holding = threading.Event()

    class Holding(Recorder):
        def handle_event(self, event_type, obj, record):
            record.events.append(self.event)
            if obj["metadata"]["name"] == "b":
                holding.set()
                self.stopping.wait()

    first, ref = start(Holding)
    for name in "abcd":
        api.create_configmap(namespace, name)
    wait_for(lambda: holding.is_set() and ref.status.pending == 3)
    ref.stop()
    assert [seen.name for seen in first.seen] == ["a", "b"]
    second, ref = start()
    assert all_seen(second) == [("created", "c", "watch"), ("created", "d", "watch")]
    assert [event.attempt for event in second.events[:2]] == [1, 1]
    ref.stop()
    assert all_seen(start()[0]) == []


def test_existing_and_resource_version_apply_only_to_the_first_start(api, namespace, start, all_seen):
    version = api.create_configmap(namespace, "old")["metadata"]["resourceVersion"]
    api.create_configmap(namespace, "newer")
    for expected in ([("created", "old", "initial"), ("created", "newer", "watch")], []):
        record, ref = start(existing=True, resource_version=version)
        assert all_seen(record) == expected
        ref.stop()


def test_synced_comes_first_after_a_restart_with_the_cache_filled(api, namespace, start):
    class Rebuilding(Recorder):
        def handle_info(self, message, record):
            record.messages.append((len(record.events), self.cache.get("known")["data"]))

    api.create_configmap(namespace, "known", {"key": "value"})
    start()[1].stop()
    api.create_configmap(namespace, "meanwhile")
    record, _ = start(Rebuilding)
    assert record.wait_for(1) == [("created", "meanwhile", "watch")]
    assert record.messages == [(0, {"key": "value"})]


def test_reset_makes_the_next_start_a_first_one(api, namespace, journal, start, all_seen):
    api.create_configmap(namespace, "old")
    _, ref = start()
    assert command(journal, "journal", "reset", "w").status == 2
    ref.stop()
    assert command(journal, "journal", "reset", "w").status == 0
    assert all_seen(start(existing=True)[0]) == [("created", "old", "initial")]


def test_first_start_that_fails_leaves_no_name_behind(journal, start):
    with pytest.raises(ConfigError):
        start(label_selector="not a selector")
    assert as_json(journal, "journal", "status") == []


def test_other_selector_is_refused_until_the_journal_is_adopted(api, namespace, start, all_seen):
    for name, labels in (("leaves", {"a": "1"}), ("stays", {"a": "1", "b": "1"}), ("enters", {"b": "1"})):
        api.create_configmap(namespace, name, labels=labels)
    start(label_selector="a")[1].stop()
    with pytest.raises(ConfigError, match=r"written for label_selector a, not b.\n.*adopt_journal"):
        start(label_selector="b")
    record, ref = start(label_selector="b", adopt_journal=True)
    repair = [("created", "enters", "scope"), ("deleted", "leaves", "scope")]
    assert all_seen(record, labels={"b": "1"}) == repair
    ref.stop()
    for adopt in (True, False):
        record, ref = start(label_selector="b", adopt_journal=adopt)
        assert all_seen(record, labels={"b": "1"}) == []
        ref.stop()


def test_each_name_in_a_journal_goes_on_from_its_own_position(api, namespace, start, all_seen):
    (_, early), (record, late) = start(name="early"), start(name="late")
    early.stop()
    api.create_configmap(namespace, "one")
    record.wait_for(1)
    late.stop()
    api.create_configmap(namespace, "two")
    (early, _), (late, _) = start(name="early"), start(name="late")
    assert [seen.name for seen in all_seen(late)] == ["two"]
    assert [seen.name for seen in early.wait_for(4)] == ["one", "two", "sentinel", "sentinel"]


def test_first_start_warns_of_names_that_nobody_uses(cluster, namespace, journal, start, capsys):
    def warnings(*names):
        capsys.readouterr()
        spec = partial(Recorder.child_spec, Record(), cluster=cluster, namespace=namespace, journal=journal)
        Supervisor([spec(name=name) for name in names]).start().stop()
        return [line for line in capsys.readouterr().err.splitlines() if "unused names" in line]

    start(name="running")
    assert warnings("former") == []
    assert warnings("sibling", "former") == []
    (warning,) = warnings("renamed", "sibling")
    assert "unused=['former']" in warning
    assert warnings("renamed") == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda home: {"label_selector": "a"}, lambda home: {}),
        (lambda home: {}, lambda home: {"label_selector": "a"}),
        (lambda home: {}, lambda home: {"namespace": f"{home}*"}),
        (lambda home: {"namespace": f"{home}*"}, lambda home: {}),
        (lambda home: {}, lambda home: {"kind": ["cm", "pods"]}),
    ],
    ids=["wider selector", "narrower selector", "to a pattern", "to a name", "more kinds"],
)
def test_changed_scope_keeps_every_step_of_what_stays_in_it(api, namespace, start, all_seen, before, after):
    start(**before(namespace))[1].stop()
    api.delete(api.label(api.create_configmap(namespace, "brief", labels={"a": "1"}), a="2"))
    record, ref = start(**after(namespace), adopt_journal=True)
    steps = [(step, "brief", "watch") for step in ("created", "modified", "deleted")]
    assert (all_seen(record, labels={"a": "1"}), ref.status.repairs) == (steps, 0)


def test_time_of_an_event_is_when_it_was_read_through_a_restart(api, namespace, start):
    class Refusing(Recorder):
        def handle_event(self, event_type, obj, record):
            super().handle_event(event_type, obj, record)
            raise Retry(0.01)

    first, ref = start(Refusing)
    began = time.time()
    api.create_configmap(namespace, "a")
    first.wait_for(2)
    ref.stop()
    stopped = time.time()
    second = start()[0]
    second.wait_for(1)
    (read_at,) = {event.time for event in first.events + second.events}
    assert began <= read_at.timestamp() <= stopped
