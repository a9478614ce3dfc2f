"""All watches of a process wait on one loop. A quiet one has no thread, and still misses nothing."""

import os
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.support.api import unique
from tests.support.invoking import Resting, calls
from tests.support.objects import crd, custom
from tests.support.receiver import Reply
from tests.support.recorder import Record, Recorder
from tests.support.streams import watching
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Reconciler, Related, Supervisor


@pytest.fixture(autouse=True)
def short_idle(monkeypatch):
    monkeypatch.setattr("watcher.delivery.worker.IDLE_THREAD_LIFETIME", 0.02)
    monkeypatch.setattr("watcher.runtime.pool.SPARE_THREAD_LIFETIME", 0.02)


def threads():
    return sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("watcher"))


def fail(*_):
    raise RuntimeError("a slip of ours")


def wait_until_quiet():
    wait_for(lambda: threads() == ["watcher loop", "watcher pool", "watcher supervisor"], threads)


@pytest.fixture
def quiet(proxy, namespace, receiver):
    @contextmanager
    def start(*names, **options):
        options |= {"cluster": proxy.cluster, "namespace": namespace, "restart": "temporary"}
        with Supervisor() as supervisor:
            specs = (Resting.child_spec(name=name, url=f"{receiver.url}/{name}", **options) for name in names)
            refs = list(map(supervisor.start_child, specs))
            wait_until_quiet()
            yield refs

    return start


def test_each_change_arrives_across_renewals(quiet, api, namespace, receiver, monkeypatch):
    monkeypatch.setattr("watcher.watch.window.USUAL", (1, 1))
    with quiet("f") as (ref,):
        (reader,) = ref._child.run._source.readers
        for count, name in enumerate("abc", 1):
            earlier = reader.source.body
            wait_for(lambda earlier=earlier: reader.source.body is not earlier)
            wait_until_quiet()
            api.create_configmap(namespace, name)
            receiver.wait_for(count)
        assert (ref.status.reconnects, ref.status.error) == (0, None)
    assert calls(receiver.requests) == [("ADDED", name) for name in "abc"]


@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_a_dead_connection_is_noticed(quiet, proxy, api, namespace, receiver, monkeypatch, fault):
    monkeypatch.setattr("watcher.watch.window.USUAL", (2, 2))
    monkeypatch.setattr("watcher.watch.list_watch.GRACE", 1)
    with quiet("f"):
        getattr(proxy, fault)()
        api.delete(api.create_configmap(namespace, "a"))
        assert calls(receiver.wait_for(2)) == [("ADDED", "a"), ("DELETED", "a")]
        wait_until_quiet()


def test_an_outage_is_shown_and_outlasted_twice(quiet, proxy, api, namespace, receiver):
    with quiet("f") as (ref,):
        for count, name in enumerate("ab", 1):
            proxy.refuse()
            wait_for(lambda: "cannot reach" in (ref.status.error or ""))
            api.create_configmap(namespace, name)
            proxy.heal()
            receiver.wait_for(count)
            wait_until_quiet()
    assert calls(receiver.requests) == [("ADDED", "a"), ("ADDED", "b")]


def test_a_reader_that_waits_for_room_holds_up_no_other(quiet, api, namespace, receiver):
    release = threading.Event()
    receiver.default = lambda request: Reply(hold=release) if request.path == "/stuck" else 200
    with quiet("stuck", "free", max_pending=1) as (stuck, _):
        for count, name in enumerate("abcd", 1):
            api.create_configmap(namespace, name)
            wait_for(lambda count=count: sum(r.path == "/free" for r in receiver.requests) == count)
        assert stuck.status.pending == 1
        release.set()
        receiver.wait_for(8)


def test_stop_leaves_no_thread_or_descriptor(quiet):
    descriptors = len(os.listdir("/dev/fd"))
    with quiet("f", "g") as (first, second):
        first.stop(timeout=5)
        assert (first.status.phase, second.status.phase) == ("stopped", "running")
    wait_for(lambda: not threads() and len(os.listdir("/dev/fd")) <= descriptors, threads)


@pytest.mark.parametrize("where", ["watched", "tick"])
def test_an_error_in_one_source_or_timer_fails_its_watcher_and_no_other(
    quiet, cluster, api, namespace, monkeypatch, where
):
    with quiet("f") as (ref,), watching(cluster, kind="Pod", namespace=namespace) as sound:
        group = ref._child.run.group
        part = group.timers if where == "tick" else group.intake.journal
        monkeypatch.setattr(part, where, fail)
        ref._child.run._wake_timers()
        api.create_configmap(namespace, "a")
        with pytest.raises(RuntimeError, match="a slip of ours"):
            ref.wait(TIMEOUT)
        api.create_pod(namespace, "b")
        sound.expect("created b")


def test_an_error_of_the_supervisors_thread_leaves_no_task_on_the_loop(quiet, monkeypatch):
    with quiet(*"fghijklm") as refs:
        monkeypatch.setattr(tree := refs[0]._tree, "_reconcile", fail)
        tree.notify()
        wait_for(lambda: not threads(), threads)


def test_a_busy_watch_that_falls_silent_is_renewed_long_before_its_window_ends(
    proxy, api, namespace, monkeypatch
):
    monkeypatch.setattr("watcher.watch.reader.BUSY_SILENCE", 1.0)
    with watching(proxy.cluster, namespace=namespace) as watch:
        for name in "abcdefgh":
            api.create_configmap(namespace, name)
        watch.expect(*(f"created {name}" for name in "abcdefgh"))
        proxy.silence()
        api.delete(api.create_configmap(namespace, "brief"))
        watch.expect("created brief", "deleted brief")


def test_forty_kinds_idle_on_the_threads_of_one(cluster, api, namespace):
    group = f"{unique('g')}.example.com"
    kinds = [api.create(crd(group, f"Kind{n}x")) for n in range(40)]
    with Recorder.start_link(record := Record(), cluster=cluster, kind=f"*.{group}") as ref:
        wait_for(lambda: len(ref.status.kinds) == 40)
        api.create(custom(kinds[7], namespace, "a"))
        record.wait_for(1)
        wait_for(lambda: len(threads()) <= 4, threads)


def test_reconcilers_with_one_related_kind_read_it_once(proxy, api, namespace):
    read = []

    class Reading(Reconciler):
        kind = "Pod"
        maps = Related("ConfigMap")

        def reconcile(self, pod):
            read.append((self.name, len(self.maps.list())))

    api.create_pod(namespace, "a")
    specs = [Reading.child_spec(name=name, cluster=proxy.cluster, namespace=namespace) for name in "xy"]
    with Supervisor() as supervisor:
        first, _ = map(supervisor.start_child, specs)
        wait_for(lambda: {("x", 0), ("y", 0)} <= set(read))
        first.stop()
        api.create_configmap(namespace, "b")
        wait_for(lambda: ("y", 1) in read)
    assert sum("/configmaps?" in sent and "watch=" in sent for sent in proxy.requests) == 1


def test_at_stop_callback_that_exits_does_not_cut_the_stop_short(cluster, namespace, tmp_path):
    class Exiting(Recorder):
        def init(self, record):
            self.at_stop(sys.exit)
            return record

    for _ in range(2):
        Exiting.start_link(
            record := Record(), cluster=cluster, namespace=namespace, journal=tmp_path / "j"
        ).stop()
        assert record.reasons == ["shutdown"]
