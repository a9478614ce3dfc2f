"""What `--listen` tells an operator, as things go wrong and right again."""

import re

import pytest
from prometheus_client import CollectorRegistry

from tests.support.recorder import Record, Recorder
from tests.support.service import LISTEN, REPORTER, Probes, lease, logged
from tests.support.waiting import wait_for
from watcher import Metrics

OK = (200, "ok")


@pytest.fixture
def run(python, proxy, namespace):
    def start(*flags):
        env = {"KUBECONFIG": proxy.kubeconfig, "WATCHER_SET_NAME": "mine"}
        process = python("-m", "watcher.run", REPORTER, "-n", namespace, LISTEN, *flags, env=env)
        return process, Probes(process)

    return start


def test_server_that_is_cut_off_fails_readiness_and_not_liveness(run, proxy, api, namespace):
    proxy.refuse()
    _, probes = run()
    assert probes.get("/readyz")[0] == 503
    assert probes.get("/healthz") == OK
    proxy.heal()
    probes.wait_for("/readyz", 200)
    assert probes.metric("watcher_stream_failing") == probes.metric("watcher_reconnects_total") == 0

    proxy.refuse()
    assert re.match(rf"mine: .*127\.0\.0\.1:{proxy.port}", probes.wait_for("/readyz", 503))
    assert probes.get("/healthz") == OK
    assert probes.metric("watcher_stream_failing", watcher="mine") == 1
    wait_for(lambda: probes.metric("watcher_reconnects_total") >= 1)
    age = probes.metric("watcher_last_heard_age_seconds")
    assert probes.metric("watcher_last_heard_age_seconds") > age
    api.create_configmap(namespace, "meanwhile")

    proxy.heal()
    probes.wait_for("/readyz", 200)
    assert probes.metric("watcher_stream_failing") == 0
    wait_for(lambda: probes.metric("watcher_events_total", type="created", outcome="handled") == 1)
    assert "meanwhile" not in probes.get("/metrics")[1]


def test_hook_that_hangs_fails_liveness_and_its_stack_is_logged(run, api, namespace, tmp_path):
    api.create_configmap(namespace, "a", {"hold": str(tmp_path / "go")})
    api.create_configmap(namespace, "b")
    process, probes = run("--existing", "--set=stuck_after=500ms")
    process.wait_for_stdout("hold")

    assert probes.wait_for("/healthz", 503) == "mine: a hook is stuck"
    assert probes.get("/readyz") == (503, "mine: not synced yet")
    process.wait_for_stderr("a hook is stuck.*in wait_for_file|in wait_for_file.*a hook is stuck")
    assert probes.metric("watcher_hook_stuck") == 1
    assert probes.metric("watcher_backlog_events") == 2
    assert probes.metric("watcher_backlog_oldest_age_seconds") >= 0.5

    (tmp_path / "go").touch()
    probes.wait_for("/readyz", 200)
    assert probes.get("/healthz") == OK
    assert probes.metric("watcher_hook_stuck") == probes.metric("watcher_backlog_events") == 0
    assert probes.metric("watcher_hook_duration_seconds_sum") >= 0.5


def test_database_outage_fails_readiness_and_not_liveness(run, postgres, api, namespace):
    process, probes = run("--journal", postgres.url)
    probes.wait_for("/readyz", 200)
    postgres.stop()
    api.create_configmap(namespace, "meanwhile")

    reason = probes.wait_for("/readyz", 503)
    assert "cannot use the journal" in reason
    assert probes.get("/healthz") == OK
    postgres.start()
    process.wait_for_stdout("meanwhile")
    probes.wait_for("/readyz", 200)
    assert postgres.server.password not in reason + process.output


def test_standby_is_healthy_and_ready_while_it_can_read_the_lease(run, proxy, api, namespace):
    api.create(lease(namespace, "one", spec={"holderIdentity": "rival", "leaseDurationSeconds": 3600}))
    process, probes = run(f"--lease={namespace}/one", "--journal=:memory:")
    probes.wait_for("/readyz", 200)
    assert logged(process, "standing by")["leader"] == "rival"
    assert probes.metric("watcher_leader") == probes.metric("watcher_running") == 0

    proxy.refuse()
    assert probes.wait_for("/readyz", 503).startswith("cannot read the Lease")
    assert probes.get("/healthz") == OK


def test_program_adds_the_metrics_to_its_own_registry(cluster, api, namespace):
    registry, labels = CollectorRegistry(auto_describe=True), {"watcher": "mine"}
    with Recorder.start_link(Record(), cluster=cluster, namespace=namespace, name="mine") as ref:
        registry.register(Metrics(ref))
        api.create_configmap(namespace, "a")
        handled = {**labels, "type": "created", "outcome": "handled"}
        wait_for(lambda: registry.get_sample_value("watcher_events_total", handled) == 1)
        assert registry.get_sample_value("watcher_objects", labels) == ref.status.objects == 1
        assert registry.get_sample_value("watcher_running", labels) == 1
    assert registry.get_sample_value("watcher_running", labels) == 0
