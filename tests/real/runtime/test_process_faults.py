"""What the program around a watcher can do to it: run out of threads, fork, and handle signals."""

import itertools
import threading

import pytest

from tests.support.recorder import Record, Recorder
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Pool, WatcherError

NO_THREAD = "can't start new thread"


@pytest.mark.parametrize("workers", [2, Pool(2)], ids=repr)
def test_whichever_thread_cannot_start_it_recovers_or_fails_loudly_and_repeats_nothing(
    cluster, api, namespace, tmp_path, monkeypatch, workers
):
    before, start_thread = api.resource_version(), threading.Thread.start
    for name in "abde":
        api.delete(api.label(api.create_configmap(namespace, name), step="two"))
    expected = {name: ["created", "modified", "deleted"] for name in "abde"}
    refused, others = [], set(threading.enumerate())

    def run(record, journal):
        options = {"namespace": namespace, "journal": journal, "resource_version": before, "workers": workers}
        with Recorder.start_link(record, cluster=cluster, **options) as ref:
            wait_for(lambda: len(record.events) >= 12 or ref.status.phase == "failed", lambda: refused)
            if ref.status.phase == "running":
                # No worker has stayed dead.
                ref.send("alive")
                wait_for(lambda: record.messages.count("alive") == 2 or ref.status.phase == "failed")
        ref.wait(TIMEOUT)

    for turn in itertools.count():
        starts, record, journal = itertools.count(), Record(), tmp_path / f"{turn}.db"

        def start(thread, starts=starts, turn=turn):
            if thread.name == "watcher pool" and any(t.name == thread.name for t in threading.enumerate()):
                # How many more the pool asks for varies, and it must get by without them.
                raise RuntimeError(NO_THREAD)
            if next(starts) == turn:
                refused.append(thread.name)
                raise RuntimeError(NO_THREAD)
            start_thread(thread)

        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start)
            try:
                run(record, journal)
                failure = None
            except Exception as error:
                failure = str(error)
        if failure is not None:
            assert NO_THREAD in failure and "network" not in failure, refused
            if len(record.events) < 12:
                run(record, journal)
        assert {n: [s.type for s in record.seen if s.name == n] for n in expected} == expected, refused
        wait_for(lambda: set(threading.enumerate()) <= others, lambda: (refused, threading.enumerate()))
        if len(refused) == turn:
            break
    assert sum("worker" in name for name in refused) >= 2, refused
    assert any("loop" in name for name in refused)


@pytest.mark.parametrize("ending", ["recovers", "fails"])
def test_worker_that_gets_no_thread_shows_in_the_status_until_it_has_one_or_the_watcher_fails(
    cluster, namespace, monkeypatch, ending
):
    def refuse(thread):
        raise RuntimeError(NO_THREAD)

    with Recorder.start_link(record := Record(), cluster=cluster, namespace=namespace, workers=2) as ref:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            ref.send("x")
            wait_for(lambda: NO_THREAD in (ref.status.error or ""))
            if ending == "fails":
                patch.setattr("watcher.supervision.worker_threads.THREAD_PATIENCE", 0)
                with pytest.raises(WatcherError, match=f"{NO_THREAD}. Raise the limit"):
                    ref.wait(TIMEOUT)
                return
        wait_for(lambda: record.messages.count("x") == 2 and ref.status.error is None)


FORK = """
import os, sys
from watcher import Cluster, Supervisor, Watcher, WatcherError, connect

class Printer(Watcher):
    kind = "cm"

    def handle_event(self, event_type, obj, state):
        print("handled", obj["metadata"]["name"], flush=True)

    def terminate(self, reason, state):
        print("terminated", flush=True)

def refusal(call, *arguments):
    try:
        call(*arguments)
    except WatcherError as error:
        return error

options = {"cluster": Cluster(sys.argv[1]), "namespace": sys.argv[2]}
ref = Printer.start_link(journal=sys.argv[3], **options)
supervisor = Supervisor([Watcher.child_spec(kind="cm", **options)]).start()
with connect("cm", **options) as events:
    if os.fork() == 0:
        for handle in (ref, supervisor):
            print("child:", handle.status.phase, handle.status.error)
            handle.stop()
            print("child:", refusal(handle.wait))
        print("child:", refusal(ref.send, "x"))
        print("child:", refusal(next, events))
        with Watcher.start_link(kind="cm", **options) as own:
            print("own:", own.status.phase)
        sys.exit()
    print("exit status", os.wait()[1], flush=True)
    next(events)
ref.wait()
"""


def test_after_a_fork_the_childs_handles_have_ended_and_say_why_while_the_parent_goes_on(
    python, cluster, api, namespace, tmp_path
):
    process = python("-c", FORK, cluster.kubeconfig, namespace, tmp_path / "journal.db")
    assert process.wait_for_stdout("exit status") == ["exit status 0"]
    status, waited, supervisors, supervisor_waited, sent, iterated = process.wait_for_stdout("^child:", 6)
    assert status.startswith("child: failed") and supervisors.startswith("child: failed")
    for line in (status, waited, supervisors, supervisor_waited, sent, iterated):
        assert "fork" in line
    assert "own: running" in process.stdout
    api.create_configmap(namespace, "a")
    assert process.wait_for_stdout("handled") == ["handled a"]
    assert "terminated" not in process.stdout


SEND_FROM_A_SIGNAL = """
import itertools, queue, signal, sys
from watcher import Cluster, Pool, Watcher

class Echo(Watcher):
    def handle_info(self, message, received):
        if isinstance(message, int):
            received.put(message)

def signal_at_every_line(frame, event, argument):
    if "/watcher/" in frame.f_code.co_filename:
        signal.raise_signal(signal.SIGUSR1)
        return signal_at_every_line

for workers in (1, Pool(3)):
    received, numbers = queue.SimpleQueue(), itertools.count()
    options = {"kind": "cm", "namespace": "default", "workers": workers}
    with Echo.start_link(received, cluster=Cluster(sys.argv[1]), **options) as ref:
        signal.signal(signal.SIGUSR1, lambda *_: ref.send(next(numbers)))
        sys.settrace(signal_at_every_line)
        ref.status
        ref.send("from the program")
        sys.settrace(None)
        sent = [*range(next(numbers))] * workers
        print(len(sent) > 20, sorted(received.get() for _ in sent) == sorted(sent))
"""


def test_signal_handler_can_send_at_any_line_of_status_or_send(python, cluster):
    process = python("-c", SEND_FROM_A_SIGNAL, cluster.kubeconfig)
    assert (process.wait(), process.stdout) == (0, ["True True"] * 2)
