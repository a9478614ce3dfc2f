"""Faults that need real threads: a paused reader, a signal, two workers at once."""

import threading

import pytest

from tests.support.script import Gate, Script, Scripted
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Continue, Retry, Stop


@pytest.fixture
def start(cluster, namespace):
    return lambda script, **options: Scripted.start_link(
        script, cluster=cluster, namespace=namespace, **options
    )


def slowly(then=None):
    def action(watcher):
        watcher.stopping.wait(0.02)
        if then:
            raise then

    return action


def test_resyncs_that_outrun_the_hook_do_not_shut_real_changes_out(start, api, namespace):
    for number in range(20):
        api.create_configmap(namespace, f"o{number}")
    script = Script({"modified": slowly()})
    with start(script, max_pending=5, resync=0.05):
        script.wait_for("modified o0")
        api.create_configmap(namespace, "new")
        script.wait_for("created new")


def test_reader_gets_the_little_room_that_endless_retries_leave(start, api, namespace):
    # The worker never runs dry, and the waiting events are just too few to be merged.
    script = Script(dict.fromkeys(("created a", "created b"), slowly(Retry(0))))
    with Gate() as gate, start(script, max_pending=100) as ref:
        waiting = [api.create_configmap(namespace, name) for name in "ab"]
        for number in range(95):
            api.label(waiting[number % 2], n=str(number))
        wait_for(lambda: ref.status.pending == 97)
        script.actions["info hold"] = gate
        ref.send("hold")
        script.wait_for("info hold")
        for number in range(12):
            api.create_configmap(namespace, f"good{number}")
        wait_for(lambda: ref.status.pending >= 104)
        gate.open()
        script.wait_for("created good11")


def test_clean_stop_wins_over_another_workers_restart(start):
    reasons, both = iter(("boom", "normal")), threading.Barrier(2)

    def stop(watcher):
        reason = next(reasons)
        both.wait(TIMEOUT)
        if reason == "normal":
            watcher.stopping.wait(TIMEOUT)
        return Stop(reason, None)

    with start(Script({"info go": stop}), workers=2) as ref:
        ref.send("go")
        assert ref.wait(TIMEOUT) == "normal"


def test_stop_lets_an_events_chain_end_so_that_it_is_not_repeated(start, api, namespace, monkeypatch):
    monkeypatch.setattr("watcher.behaviour.instance.CHAIN_GRACE", -1)
    script = Script(
        {
            "created a": lambda w: w.stopping.wait(TIMEOUT) and Continue(1, None),
            "continue 1": Continue(2, None),
        }
    )
    with start(script) as ref:
        api.create_configmap(namespace, "a")
        script.wait_for("created a")
    assert (script.calls[-3:], ref.status.pending) == (["continue 1", "continue 2", "terminate shutdown"], 0)


STOP_FROM_A_SIGNAL = """
import signal, sys
from watcher import Cluster, Watcher
from watcher.delivery.queue import Queue

ref = Watcher.start_link(kind="cm", namespace="default", cluster=Cluster(sys.argv[1]))
signal.signal(signal.SIGUSR1, lambda *_: ref.stop())
oldest = Queue.oldest

def signal_under_the_lock(queue):
    Queue.oldest = oldest
    signal.raise_signal(signal.SIGUSR1)

Queue.oldest = signal_under_the_lock
ref.status
print(ref.wait())
"""


def test_signal_handler_can_stop_a_watcher_whose_status_is_being_read(python, cluster):
    process = python("-c", STOP_FROM_A_SIGNAL, cluster.kubeconfig)
    assert (process.wait(), process.stdout) == (0, ["shutdown"])
