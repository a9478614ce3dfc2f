"""A hook that calls the API server with no `try`, while the server cannot be reached."""

from tests.support.script import Gate, Script, Scripted
from tests.support.waiting import wait_for


def test_thirty_pending_events_outlast_an_outage_and_all_their_calls_are_made(api, namespace, proxy):
    def label(watcher):
        gate(watcher)
        name = watcher.event.obj["metadata"]["name"]
        watcher.cluster.patch("cm", name, {"metadata": {"labels": {"seen": "yes"}}}, namespace)

    for number in range(30):
        api.create_configmap(namespace, f"o{number}")
    options = {"namespace": namespace, "existing": True, "max_attempts": 1, "retry_for": 0.001}
    with (
        Gate() as gate,
        Scripted.start_link(Script({"created": label}), cluster=proxy.cluster, **options) as ref,
    ):
        proxy.refuse()
        gate.open()
        wait_for(lambda: ref.status.events.get(("created", "retried"), 0) >= 60, lambda: ref.status)
        proxy.heal()
        wait_for(lambda: ref.status.events.get(("created", "handled")) == 30)
        assert (ref.status.phase, ref.status.dead_letters, ref.status.restarts) == ("running", 0, 0)
    labels = [obj["metadata"].get("labels") for obj in api.items("v1", "ConfigMap", namespace)]
    assert labels == [{"seen": "yes"}] * 30
