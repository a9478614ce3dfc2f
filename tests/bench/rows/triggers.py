"""Many triggers in one `watcher serve`. Each selects one Pod of its own and calls its own function."""

import os
import time
from pathlib import Path

from tests.bench.api import Api, wait_until
from tests.bench.probe import memory
from tests.bench.processes import Python
from tests.bench.receiver import delivery
from tests.bench.results import Check, Result, Table
from tests.bench.rig import fresh_rig, progress

NAMESPACE = "bench"
TRIGGERS = f"/apis/fission.io/v1/namespaces/{NAMESPACE}/kuberneteswatchtriggers"
SETTLE = 3


def trigger(pod):
    return {
        "apiVersion": "fission.io/v1",
        "kind": "KubernetesWatchTrigger",
        "metadata": {"name": pod},
        "spec": {
            "type": "Pod",
            "namespace": NAMESPACE,
            "labelselector": {"instance": pod},
            "functionref": {"type": "name", "name": pod},
        },
    }


def deliveries(pods):
    return [delivery(f"/fission-function/{NAMESPACE}/{pod}", pod) for pod in pods]


def count_ready(api):
    return sum(
        condition["type"] == "Ready" and condition["status"] == "True"
        for item in api.get(TRIGGERS)["items"]
        for condition in item.get("status", {}).get("conditions", ())
    )


def cpu_time(pid):
    # The command's name comes in brackets, and may hold spaces.
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def require_ready(rig, serve, total):
    deadline = time.monotonic() + 30 + total / 2
    with Api(rig.access) as api:
        while (ready := count_ready(api)) < total:
            if serve.process.poll() is not None or time.monotonic() > deadline:
                raise serve.broken(f"made {ready} of {total} triggers Ready")
            time.sleep(0.5)


def add_triggers(rig, serve, router, pods, total):
    router.begin(deliveries(pods))
    with Api(rig.access) as api:
        for pod in pods:
            api.request("POST", TRIGGERS, trigger(pod))
    require_ready(rig, serve, total)
    span = router.end()
    time.sleep(SETTLE)
    return span


def measure(settings):
    count = settings.triggers
    with fresh_rig() as rig, rig.receiver("watcher serve") as router:
        population = rig.populate(NAMESPACE, count)
        cluster = ["--kubeconfig", rig.cluster.kubeconfig]
        with Python("watcher install", "-m", "watcher", "install", *cluster) as install:
            install.output()
        with Api(rig.access) as api:
            wait_until(lambda: api.get(TRIGGERS), "the trigger CRD")

        command = ["-m", "watcher", "serve", "--router", router.greeting, "-n", NAMESPACE, *cluster]
        with Python("watcher serve", *command) as serve:
            pid = serve.process.pid
            add_triggers(rig, serve, router, population.names[:1], 1)
            with_one, _ = memory(pid)
            progress(f"creating {count} triggers")
            started = add_triggers(rig, serve, router, population.names[1:], count)

            progress(f"idle for {settings.idle:g} s")
            before = cpu_time(pid)
            time.sleep(settings.idle)
            idle = (cpu_time(pid) - before) / settings.idle * 100

            router.begin(deliveries(population.names))
            population.patch(population.names, settings.rate)
            router.end()
            require_ready(rig, serve, count)
            with_all, peak = memory(pid)
            threads = len(os.listdir(f"/proc/{pid}/task"))

    each = (with_all - with_one) / (count - 1) / 1e6
    checks = [
        Check(f"{count} triggers, all Ready and delivering: idle CPU", idle, "below", 3, "% of a core"),
        Check(f"{count} triggers: memory for each", each, "at most", 0.5, " MB"),
    ]
    rows = [
        ["Seconds to create all and get a delivery from each", f"{started.wall:.1f}"],
        ["Seconds idle", f"{settings.idle:g}"],
        ["Resident with one trigger, MB", f"{with_one / 1e6:.1f}"],
        ["Resident with all, MB", f"{with_all / 1e6:.1f}"],
        ["Peak, MB", f"{peak / 1e6:.1f}"],
        ["Threads", f"{threads:,}"],
    ]
    return {"triggers": Result(checks, Table(f"{count} triggers, one run", ["Figure", "Value"], rows))}
