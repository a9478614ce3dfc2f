"""FunctionInvoker with a real stream and real threads."""

import base64
import threading

from tests.support.invoking import Invoker, calls, name_in
from tests.support.objects import manifest
from tests.support.receiver import Reply
from tests.support.waiting import TIMEOUT, wait_for


def test_bundled_handler_posts_changes_without_credentials_or_a_secrets_values(
    cluster, api, namespace, receiver, python
):
    url = f"url={receiver.url}/hooks/T0K3N"
    flags = ("--kind", "secret", "-n", namespace, "--set", url, "--log-level", "debug")
    process = python(
        "-m", "watcher.run", "handlers.function_invoker", *flags, env={"KUBECONFIG": cluster.kubeconfig}
    )
    process.wait_for_stderr('"watching"')
    receiver.reply_next(503)
    value = base64.b64encode(b"hunter2").decode()
    api.delete(api.create(manifest("v1", "Secret", namespace, "login", data={"password": value})))

    requests = receiver.wait_for(3)
    assert process.stop() == 0
    assert calls(receiver.requests) == [("ADDED", "login"), ("ADDED", "login"), ("DELETED", "login")]
    for request in requests:
        assert request.json()["data"] == {"password": ""}
        assert {name.lower() for name in request.headers} == {
            *("host", "content-length", "content-type", "accept-encoding", "user-agent"),
            *("x-kubernetes-event-type", "x-kubernetes-object-type", "x-watcher-event-id"),
        }
    assert "503" in process.output
    assert [secret for secret in ("T0K3N", value, cluster.token) if secret in process.output] == []


def test_objects_are_delivered_concurrently_and_each_in_order(cluster, api, namespace, receiver):
    release = threading.Event()
    receiver.default = Reply(hold=release)
    names = [f"object-{number}" for number in range(16)]
    with Invoker.start_link(cluster=cluster, namespace=namespace, url=receiver.url):
        for name in names:
            api.delete(api.label(api.create_configmap(namespace, name), step="two"))
        assert {change for change, _ in calls(receiver.wait_for(3))} == {"ADDED"}
        release.set()
        got = calls(receiver.wait_for(3 * len(names)))
    for name in names:
        assert [change for change, other in got if other == name] == ["ADDED", "MODIFIED", "DELETED"]
    assert receiver.connections <= Invoker.workers


def test_stop_lets_a_short_call_finish_and_aborts_a_long_one_whose_event_stays_pending(
    cluster, api, namespace, receiver, tmp_path
):
    # With names of one length, the namespace has no say in whether they share a worker.
    holds = {"brief": threading.Event(), "stuck": threading.Event()}
    receiver.default = lambda request: Reply(hold=holds.get(name_in(request)))
    options = {"cluster": cluster, "namespace": namespace, "url": receiver.url, "journal": tmp_path / "db"}
    before = set(threading.enumerate())
    with Invoker.start_link(timeout=3600, **options) as ref:
        for name in holds:
            api.create_configmap(namespace, name)
        first = {name_in(request): request for request in receiver.wait_for(2)}
        stopper = threading.Thread(target=ref.stop)
        stopper.start()
        wait_for(lambda: ref.status.phase == "stopping")
        holds["brief"].set()
        ref.wait(TIMEOUT)
        stopper.join()
    assert (ref.status.pending, ref.status.dead_letters) == (1, 0)
    assert [t.name for t in set(threading.enumerate()) - before if t.name.startswith("watcher")] == []

    holds["stuck"].set()
    with Invoker.start_link(workers=1, **options):
        api.create_configmap(namespace, "sentinel")
        later = receiver.wait_for(4)[2:]
    assert calls(later) == [("ADDED", "stuck"), ("ADDED", "sentinel")]
    assert later[0].headers["X-Watcher-Event-Id"] == first["stuck"].headers["X-Watcher-Event-Id"]
