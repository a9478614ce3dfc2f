"""Replicas as processes, on one Lease and one database, with the default timings."""

import itertools
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.service import LISTEN, REPORTER, Probes, at_home_in, hooks, lease, logged, trigger
from tests.support.waiting import wait_for
from watcher.triggers.definition import crd

# These follow from the protocol: a standby looks every 2 s, and a Lease lasts for 15 s.
AFTER_A_STOP, AFTER_A_KILL = 5, 20


@contextmanager
def continuous_writes(api, namespace):
    """Yield what has been written so far: the changes of each name, with the number that each carried."""
    written, stop = defaultdict(list), threading.Event()

    def write():
        live = {}
        for number, name in enumerate(itertools.cycle("abcde")):
            data = {"number": str(number)}
            if stop.wait(0.05):
                return
            if name not in live:
                change, live[name] = "created", api.create_configmap(namespace, name, data)
            elif number % 7:
                change, live[name] = "modified", api.patch(live[name], {"data": data})
            else:
                change, data = "deleted", live[name]["data"]
                api.delete(live.pop(name))
            written[name].append((change, data))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield written
        finally:
            stop.set()
        writer.result()


def events(process, since=0.0):
    return [line for line in process.json_lines() if line["hook"] == "event" and line["at"] >= since]


def works(process):
    now = time.monotonic()
    wait_for(lambda: len(events(process, now)) >= 10, lambda: process, timeout=60)


def test_no_change_is_lost_whatever_happens_to_the_leader(
    python, cluster, api, namespace, postgres, record_property
):
    replicas = []

    def replica(first_words):
        flags = ["-n", namespace, f"--lease={namespace}/one", "--log-level=debug"]
        env = {"KUBECONFIG": cluster.kubeconfig, "WATCHER_JOURNAL": postgres.url}
        replicas.append(python("-m", "watcher.run", REPORTER, *flags, env=env))
        logged(replicas[-1], first_words)
        return replicas[-1]

    def takeover(leader, number):
        standby = replica("standing by")
        assert standby.stdout == []
        began = time.monotonic()
        leader.send_signal(number)
        works(standby)
        record_property(f"first event after {number.name}", round(events(standby)[0]["at"] - began, 1))
        return standby, standby.json_lines()[0]["at"] - began

    first = replica("watching")
    with continuous_writes(api, namespace) as written:
        works(first)
        second, seconds = takeover(first, signal.SIGTERM)
        assert seconds < AFTER_A_STOP
        assert first.wait() == 0

        third, seconds = takeover(second, signal.SIGKILL)
        assert seconds < AFTER_A_KILL

        fourth, seconds = takeover(third, signal.SIGSTOP)
        assert seconds < AFTER_A_KILL
        woken = time.monotonic()
        third.send_signal(signal.SIGCONT)
        third.wait_for_stdout("terminate")
        logged(third, "standing by", 2)
        # Only a hook that had begun can go on.
        assert len(events(third, woken)) <= 1

        postgres.restart()
        works(fourth)
        assert fourth.stop() == 0
        works(third)
    api.create_configmap(namespace, "sentinel")
    third.wait_for_stdout("sentinel")

    everything = sorted(
        (line for process in replicas for line in events(process)), key=lambda line: line["at"]
    )
    delivered, known = defaultdict(list), {}
    for line in everything[:-1]:
        change = (line["type"], line["data"])
        if line["id"] not in known:
            delivered[line["name"]].append(change)
        assert known.setdefault(line["id"], change) == change
    record_property("changes and repeats", (len(known), len(everything) - 1 - len(known)))
    assert delivered == written
    assert not {line["id"] for line in events(first)} & {line["id"] for line in events(second)}
    assert [hook for hook in hooks(third) if hook != "event"] == ["init", "terminate", "init"]
    assert not any(postgres.server.password in process.output for process in replicas)


def test_serve_stands_by_and_then_catches_up_on_changes_and_triggers(
    python, cluster, api, namespace, postgres, receiver
):
    def calls():
        return [(request.path, request.json()["metadata"]["name"]) for request in receiver.requests]

    api.create(crd())
    api.create(trigger(namespace, "kept"))
    dropped = api.create(trigger(namespace, "dropped"))
    api.create_pod(namespace, "before")
    env = {
        "KUBECONFIG": at_home_in(namespace, api.kubeconfig({"token": cluster.token})),
        "LEADER_ELECTION_ENABLED": "true",
        "WATCHER_JOURNAL": postgres.url,
    }
    flags = ["-n", namespace, f"--url-template={receiver.url}/{{function}}", LISTEN]
    process = python("-m", "watcher", "serve", *flags, env=env)
    probes, held = Probes(process), lease(namespace, "fission-kubewatcher")
    wait_for(lambda: probes.metric("watcher_events_total", type="created", outcome="handled") >= 2)
    wait_for(lambda: probes.metric("watcher_deliveries_total", status="200") == 2)
    wait_for(lambda: probes.metric("watcher_backlog_events") == 0)

    api.patch(held, {"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 3600}})
    wait_for(lambda: probes.metric("watcher_leader") == probes.metric("watcher_running") == 0)
    assert probes.get("/healthz") == probes.get("/readyz") == (200, "ok")
    api.delete(dropped)
    api.create(trigger(namespace, "added"))
    broken = trigger(namespace, "broken")
    api.create({**broken, "spec": {**broken["spec"], "type": "Secret"}})
    api.create_pod(namespace, "during")
    assert sorted(calls()) == [("/dropped", "before"), ("/kept", "before")]

    api.patch(held, {"spec": {"holderIdentity": ""}})
    receiver.wait_for(5)
    api.create_pod(namespace, "sentinel")
    receiver.wait_for(7)
    logged(process, "the trigger cannot start")
    probes.wait_for("/readyz", 200)

    assert process.stop() == 0
    assert sorted(calls()[2:]) == [
        ("/added", "before"),
        ("/added", "during"),
        ("/added", "sentinel"),
        ("/kept", "during"),
        ("/kept", "sentinel"),
    ]
    assert not api.get(held)["spec"].get("holderIdentity")
