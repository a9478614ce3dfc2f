"""What a watcher is given for each way to say which objects it wants, and from when."""

import subprocess

import pytest

from tests.support.api import unique
from tests.support.kubeconfig import write_kubeconfig
from tests.support.objects import rule
from tests.support.recorder import Record, Recorder
from tests.support.streams import watching
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Cluster
from watcher.watch import list_watch as source


def test_change_made_on_the_line_after_the_start_is_seen_and_none_before(cluster, api, namespace):
    a = api.create_configmap(namespace, "a")
    for n in range(10):
        with watching(cluster, namespace=namespace) as watch:
            before, a = a, api.label(a, n=str(n))
            (event,) = watch.expect("modified a")
        assert (event.old, event.obj) == (before, a)


def test_existing_objects_come_from_every_page_and_then_synced(proxy, api, namespace, monkeypatch):
    class Counting(Recorder):
        def handle_info(self, message, record):
            super().handle_info(message, record)
            record.messages.append(len(record.events))

    monkeypatch.setattr(source, "PAGE", 2)
    existing = [api.create_configmap(namespace, name) for name in "abcde"]
    with watching(proxy.cluster, Counting, namespace=namespace, existing=True, max_pending=1) as watch:
        api.delete(existing[0])
        events = watch.expect(*(f"created {name}" for name in "abcde"), origin="initial")
        watch.expect("deleted a")
    assert [event.obj for event in events] == existing
    assert watch.record.messages[1:] == [5]
    assert sum("continue=" in request for request in proxy.requests) == 2


@pytest.mark.parametrize("watched", [1, 2, None], ids=["one", "several", "all"])
def test_same_name_in_several_namespaces_is_several_objects(cluster, api, watched):
    name, namespaces = unique("a"), [api.create_namespace() for _ in range(3)]
    given = watched and namespaces[:watched]
    with watching(cluster, namespace=given, field_selector=f"metadata.name={name}") as watch:
        for namespace in reversed(namespaces):
            obj = api.create_configmap(namespace, name)
            if namespace in (given or namespaces):
                assert watch.expect(f"created {name}")[0].obj == obj
        api.delete(obj)
        assert watch.expect(f"deleted {name}")[0].old == obj
        assert watch.ref.status.objects == (watched or 3) - 1


@pytest.mark.parametrize("selector", [{"app": "web"}, "app in (web, api),!hidden"], ids=["mapping", "text"])
def test_entering_a_label_selector_is_created_and_leaving_it_is_deleted(cluster, api, namespace, selector):
    api.create_configmap(namespace, "in", labels={"app": "web"})
    a = api.create_configmap(namespace, "a", labels={"app": "db"})
    with watching(cluster, namespace=namespace, label_selector=selector, existing=True) as watch:
        for labels in ({"n": "1"}, {"app": "web"}, {"n": "2"}, {"app": None}, {"n": "3"}, {"app": "web"}):
            api.label(a, **labels)
        watch.expect("created in", origin="initial")
        watch.expect("created a", "modified a", "deleted a", "created a")


def test_entering_a_field_selector_is_created_and_leaving_it_is_deleted(cluster, api, namespace):
    running = {"status.phase": "Running"}
    with watching(cluster, kind="po", namespace=namespace, field_selector=running) as watch:
        pod = api.create_pod(namespace, "a")
        api.set_status(pod, phase="Running")
        api.set_status(pod, phase="Succeeded")
        api.set_status(api.create_pod(namespace, "last"), phase="Running")
        watch.expect("created a", "deleted a", "created last")


@pytest.mark.parametrize("existing", [False, True])
def test_resource_version_starts_from_the_state_at_that_version(
    cluster, api, namespace, monkeypatch, existing
):
    monkeypatch.setattr(source, "PAGE", 1)
    a, b = (api.create_configmap(namespace, name) for name in "ab")
    api.label(a, n="1")
    api.delete(b)
    api.create_configmap(namespace, "c")
    version = b["metadata"]["resourceVersion"]
    with watching(cluster, namespace=namespace, resource_version=version, existing=existing) as watch:
        if existing:
            watch.expect("created a", "created b", origin="initial")
        events = watch.expect("modified a", "deleted b", "created c")
    assert [event.old for event in events] == [a, b, None]


def test_metadata_only_keeps_the_rest_off_the_wire(proxy, api, namespace, monkeypatch):
    received, page, line = [], source.Parser.page, source.Parser.line
    for name, parse in (("page", page), ("line", line)):
        monkeypatch.setattr(
            source.Parser,
            name,
            lambda self, data, parse=parse: received.append(bytes(data)) or parse(self, data),
        )
    a = api.create_configmap(namespace, "a", {"key": "the-payload"})
    with watching(proxy.cluster, namespace=namespace, metadata_only=True) as watch:
        proxy.reset()
        api.delete(a)
        watch.expect("deleted a")
    assert len(received) >= 3
    assert b"the-payload" not in b"".join(received)


def test_kubectl_proxy_carries_a_watch(cluster, api, namespace):
    command = [cluster.program("kubectl"), f"--kubeconfig={cluster.kubeconfig}", "proxy", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with watching(Cluster(server=f"http://{address}"), namespace=namespace) as watch:
                api.delete(api.create_configmap(namespace, "a"))
                watch.expect("created a", "deleted a")
        finally:
            process.kill()
            process.wait(TIMEOUT)


def test_rotated_token_is_used_for_the_next_watch(proxy, cluster, api, namespace, tmp_path):
    old, new = (api.create_account(namespace, [rule("configmaps")]) for _ in range(2))
    token = tmp_path / "token"
    token.write_text(old.token)
    config = write_kubeconfig(tmp_path / "config", proxy.url, cluster.ca_file, {"tokenFile": str(token)})
    with watching(Cluster(config), namespace=namespace) as watch:
        api.delete(old.binding)
        wait_for(lambda: not api.allows(old.user, namespace, rule("configmaps")))
        token.write_text(new.token)
        proxy.reset()
        api.create_configmap(namespace, "a")
        watch.expect("created a")


def test_very_long_list_is_read_whole_in_larger_pages(api, namespace, proxy, monkeypatch):
    monkeypatch.setattr(source, "PAGE", 1)
    names = [api.create_configmap(namespace, f"o{n:03}")["metadata"]["name"] for n in range(120)]
    record = Record()
    with Recorder.start_link(record, cluster=proxy.cluster, namespace=namespace, existing=True):
        assert [seen.name for seen in record.wait_for(len(names))] == names
    assert 20 < sum("limit=" in request for request in proxy.requests) < 80
