"""A trigger's invoker has no thread while it is quiet, and still misses nothing."""

import os
import threading
from contextlib import contextmanager

import pytest

from tests.support.invoking import Resting, calls
from tests.support.receiver import Reply
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Supervisor, WatcherError
from watcher.supervision import parking

pytestmark = pytest.mark.skipif(not parking.IS_POSSIBLE, reason="only Linux parks a reader")


@pytest.fixture(autouse=True)
def short_idle(monkeypatch):
    monkeypatch.setattr("watcher.delivery.worker.IDLE_THREAD_LIFETIME", 0.02)
    monkeypatch.setattr(parking, "SPARE_THREAD_LIFETIME", 0.02)


def threads():
    return sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("watcher"))


def fail(*_):
    raise RuntimeError("a slip of ours")


def wait_until_parked():
    wait_for(lambda: threads() == ["watcher parking", "watcher supervisor", "watcher waker"], threads)


@pytest.fixture
def parked(proxy, namespace, receiver):
    @contextmanager
    def start(*names, **options):
        options |= {"cluster": proxy.cluster, "namespace": namespace, "restart": "temporary"}
        with Supervisor() as supervisor:
            specs = (Resting.child_spec(name=name, url=f"{receiver.url}/{name}", **options) for name in names)
            refs = list(map(supervisor.start_child, specs))
            wait_until_parked()
            yield refs

    return start


def test_each_change_arrives_across_renewals(parked, api, namespace, receiver, monkeypatch):
    monkeypatch.setattr("watcher.watch.window.USUAL", (1, 1))
    with parked("f") as (ref,):
        (reader,) = ref._child.run.streams.readers
        for count, name in enumerate("abc", 1):
            earlier = reader.source.body
            wait_for(lambda earlier=earlier: reader.source.body is not earlier)
            wait_until_parked()
            api.create_configmap(namespace, name)
            receiver.wait_for(count)
        assert (ref.status.reconnects, ref.status.error) == (0, None)
    assert calls(receiver.requests) == [("ADDED", name) for name in "abc"]


@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_a_dead_connection_is_noticed(parked, proxy, api, namespace, receiver, monkeypatch, fault):
    monkeypatch.setattr("watcher.watch.window.USUAL", (2, 2))
    monkeypatch.setattr("watcher.watch.list_watch.GRACE", 1)
    with parked("f"):
        getattr(proxy, fault)()
        api.delete(api.create_configmap(namespace, "a"))
        assert calls(receiver.wait_for(2)) == [("ADDED", "a"), ("DELETED", "a")]
        wait_until_parked()


def test_an_outage_is_shown_and_outlasted_twice(parked, proxy, api, namespace, receiver):
    with parked("f") as (ref,):
        for count, name in enumerate("ab", 1):
            proxy.refuse()
            wait_for(lambda: "cannot reach" in (ref.status.error or ""))
            api.create_configmap(namespace, name)
            proxy.heal()
            receiver.wait_for(count)
            wait_until_parked()
    assert calls(receiver.requests) == [("ADDED", "a"), ("ADDED", "b")]


def test_a_reader_that_waits_for_room_holds_up_no_other(parked, api, namespace, receiver):
    release = threading.Event()
    receiver.default = lambda request: Reply(hold=release) if request.path == "/stuck" else 200
    with parked("stuck", "free", max_pending=1) as (stuck, _):
        for count, name in enumerate("abcd", 1):
            api.create_configmap(namespace, name)
            wait_for(lambda count=count: sum(r.path == "/free" for r in receiver.requests) == count)
        assert stuck.status.pending == 1
        release.set()
        receiver.wait_for(8)


def test_stop_leaves_no_thread_or_descriptor(parked):
    descriptors = len(os.listdir("/dev/fd"))
    with parked("f", "g") as (first, second):
        first.stop(timeout=5)
        assert (first.status.phase, second.status.phase) == ("stopped", "running")
    wait_for(lambda: not threads() and len(os.listdir("/dev/fd")) <= descriptors, threads)


def test_an_error_on_a_borrowed_thread_fails_its_watcher(parked, api, namespace, monkeypatch):
    with parked("f") as (ref,):
        monkeypatch.setattr("watcher.journal.journal.Journal.watched", fail)
        api.create_configmap(namespace, "a")
        with pytest.raises(RuntimeError, match="a slip of ours"):
            ref.wait(TIMEOUT)


def test_an_error_of_the_parking_thread_fails_its_watchers_and_leaves_none_deaf(parked, monkeypatch):
    with parked("f", "g") as refs:
        monkeypatch.setattr(parking.Parking, "_add_threads", fail)
        for ref in refs:
            with pytest.raises(RuntimeError, match="a slip of ours"):
                ref.wait(TIMEOUT)


def test_an_error_of_the_supervisors_thread_leaves_no_reader_parked(parked, monkeypatch):
    with parked(*"fghijklm") as refs:
        runs, tree = [ref._child.run for ref in refs], refs[0]._tree
        monkeypatch.setattr(tree, "_reconcile", fail)
        tree.notify()
        wait_for(lambda: not any(run._roaming for run in runs) and not threads(), threads)


def test_a_run_that_has_its_threads_does_not_hide_that_its_reader_has_none(parked):
    with parked("f") as (ref,):
        run = ref._child.run
        run.lacks_thread(WatcherError("no thread"), "reader")
        ref.send("wake up")
        wait_for(lambda: len(run.group._instances) == 8)
        wait_until_parked()
        assert "no thread" in ref.status.error


@pytest.mark.parametrize("ending", ["recovers", "fails", "is stopped"])
def test_a_reader_that_gets_no_thread_says_so_and_can_still_end(
    parked, api, namespace, receiver, monkeypatch, ending
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with parked("f") as (ref,):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            api.create_configmap(namespace, "a")
            wait_for(lambda: "can't start new thread" in (ref.status.error or ""))
            if ending == "fails":
                patch.setattr("watcher.supervision.run.THREAD_PATIENCE", 0)
                with pytest.raises(WatcherError, match="Raise the limit"):
                    ref.wait(TIMEOUT)
            elif ending == "is stopped":
                ref.stop(TIMEOUT)
        if ending == "recovers":
            receiver.wait_for(1)
            assert ref.status.error is None


def test_a_reader_that_cannot_be_parked_keeps_its_thread(cluster, api, namespace, receiver, monkeypatch):
    def refuse(_):
        raise OSError("Too many open files")

    monkeypatch.setattr(parking.Parking, "_start", refuse)
    spec = Resting.child_spec(cluster=cluster, namespace=namespace, url=receiver.url, restart="temporary")
    with Supervisor([spec]):
        api.create_configmap(namespace, "a")
        receiver.wait_for(1)
        assert any(" reader" in name for name in threads())
