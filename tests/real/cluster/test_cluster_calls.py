"""The calls that hooks make through `self.cluster`."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.api import unique
from tests.support.gateway import Canned, gateway_to
from tests.support.logins import document, encoded, serving, write
from tests.support.objects import configmap, custom, manifest
from tests.support.recorder import Recorder
from tests.support.streams import watching
from watcher import ApiError, Cluster, ConfigError, Unreachable, WatcherError
from watcher.cluster import client


def test_get_returns_the_object_or_none(cluster, api, namespace):
    a = api.create_configmap(namespace, "a")
    assert cluster.get("cm", "a", namespace) == a
    assert cluster.get("cm", "b", namespace) is None
    assert cluster.get("Namespace", namespace, "ignored")["metadata"]["name"] == namespace
    assert cluster.get("ClusterRole", "system:discovery")["kind"] == "ClusterRole"
    with pytest.raises(ConfigError, match="Did you mean ConfigMap"):
        cluster.get("ConfigMapp", "a", namespace)


def test_one_object_is_sought_in_the_contexts_namespace(cluster, api, namespace, tmp_path):
    a = api.create_configmap(namespace, "a")
    endpoint = {"server": cluster.url, "certificate-authority-data": encoded(cluster.ca_file.read_bytes())}
    config = write(tmp_path / "config", document({"token": cluster.token}, endpoint, namespace=namespace))
    with Cluster(config) as own:
        assert own.get("cm", "a") == a


@pytest.mark.parametrize("name", ["", ".", "..", "../secrets/a"])
def test_name_cannot_lead_to_another_path(cluster, name):
    with pytest.raises(ValueError, match="a name cannot"):
        cluster.get("cm", name, "default")


def test_name_cannot_add_a_query(cluster, api, namespace):
    api.create_configmap(namespace, "a")
    assert cluster.get("cm", "a?pretty=true", namespace) is None


def test_list_reads_every_page_and_applies_selectors(cluster, api, namespace, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 2)
    labels = {"run": unique("run")}
    here = [api.create_configmap(namespace, name, labels=labels) for name in "abcde"]
    plain = api.create_configmap(namespace, "plain")
    there = api.create_configmap(api.create_namespace(f"{namespace}x"), "a", labels=labels)
    assert cluster.list("cm", namespace) == [*here, plain]
    assert cluster.list("cm", label_selector=labels) == [*here, there]
    assert cluster.list("cm", namespace, field_selector={"metadata.name": "plain"}) == [plain]
    assert cluster.list("Secret", namespace) == []


@pytest.mark.parametrize(
    ("patch", "type"),
    [
        ({"data": {"b": "é"}}, None),
        (MappingProxyType({"data": {"b": "é"}}), None),
        ([{"op": "add", "path": "/data/b", "value": "é"}], None),
        ({"data": {"b": "é"}}, "strategic"),
        ({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"b": "é"}}, "apply"),
    ],
    ids=["merge", "any mapping", "json", "strategic", "apply"],
)
def test_patch_changes_the_object_and_returns_it(cluster, api, namespace, patch, type):
    a = api.create_configmap(namespace, "a", {"a": "1"})
    patched = cluster.patch("cm", "a", patch, namespace, type=type)
    assert patched == api.get(a)
    assert patched["data"] == {"a": "1", "b": "é"}


def test_patch_reaches_a_subresource_of_a_custom_kind(cluster, api, namespace):
    definition = api.create_crd()
    widget = api.create(custom(definition, namespace, "a"))
    status = {"status": {"ready": True}}
    cluster.patch(definition["metadata"]["name"], "a", status, namespace, subresource="status")
    assert api.get(widget)["status"] == {"ready": True}


def test_refusal_is_an_api_error_with_its_status(cluster, api, namespace):
    api.create_configmap(namespace, "a")
    with Cluster(api.create_account(namespace, []).kubeconfig) as powerless:
        calls = {
            403: lambda: powerless.get("cm", "a", namespace),
            404: lambda: cluster.patch("cm", "b", {}, namespace),
            409: lambda: cluster.patch("cm", "a", {"metadata": {"resourceVersion": "1"}}, namespace),
            400: lambda: cluster.list("cm", label_selector="a in b"),
        }
        for status, call in calls.items():
            with pytest.raises(ApiError) as caught:
                call()
            assert caught.value.status == status


def test_logs_come_from_the_pods_node(cluster, api, namespace):
    asked = []

    def kubelet(request):
        url = urlsplit(request.path)
        asked.append((url.path, dict(parse_qsl(url.query))))
        request.reply(200, "é\n".encode() + b"\xff\n")

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.ca_file, cluster.ca_file.with_suffix(".key"))
    with serving(kubelet, tls) as url:
        node = api.create(manifest("v1", "Node", None, unique("node")))
        addresses = [{"type": "InternalIP", "address": "127.0.0.1"}]
        api.set_status(
            node, addresses=addresses, daemonEndpoints={"kubeletEndpoint": {"Port": urlsplit(url).port}}
        )
        containers = [{"name": name, "image": "example"} for name in ("main", "side")]
        api.create_pod(namespace, "a", spec={"nodeName": node["metadata"]["name"], "containers": containers})
        assert cluster.logs("a", namespace, container="side", previous=True, tail_lines=0) == "é\n\ufffd\n"
    assert asked == [(f"/containerLogs/{namespace}/a/side", {"previous": "true", "tailLines": "0"})]


def test_request_reaches_any_path(cluster, api, namespace):
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    assert cluster.request("GET", "/readyz") == "ok"
    a = cluster.request("POST", path, configmap(namespace, "a"))
    assert a == api.get(a)
    merge = {"content-type": "application/merge-patch+json"}
    cluster.request("PATCH", f"{path}/a", {"data": {"n": "1"}}, headers=merge)
    cluster.request("DELETE", f"{path}/a?dryRun=All")
    cluster.request("DELETE", f"{path}/a", params={"dryRun": "All"})
    cluster.request("DELETE", f"{path}/a?dryRun=All", params={"gracePeriodSeconds": 0})
    assert api.get(a)["data"] == {"n": "1"}
    with pytest.raises(ValueError, match="must start with a slash"):
        cluster.request("GET", "api/v1")


@pytest.mark.parametrize("body", [b"<html>", b"[" * 10**6 + b"]" * 10**6], ids=["HTML", "deep"])
def test_reply_that_cannot_be_decoded_is_one_of_our_errors(cluster, body):
    with gateway_to(cluster) as gateway:
        broken = Canned(200, [body], {"Content-Type": "application/json"})
        gateway.intercept = lambda asked: None if asked.path == "/api/v1" else broken
        with pytest.raises(WatcherError, match="JSON"):
            gateway.cluster.request("GET", "/version")
        with pytest.raises(WatcherError, match="JSON"):
            gateway.cluster.get("cm", "a")


def test_calls_share_a_connection_and_outlive_its_loss(proxy):
    for _ in range(3):
        proxy.cluster.get("Namespace", "default")
    assert proxy.connections == 1
    proxy.refuse()
    with pytest.raises(Unreachable):
        proxy.cluster.get("Namespace", "default")
    proxy.heal()
    assert proxy.cluster.get("Namespace", "default")


def test_calls_from_many_threads_get_their_own_replies(cluster, api, namespace):
    objects = [api.create_configmap(namespace, f"a{n}") for n in range(12)] * 10
    with Cluster(cluster.kubeconfig) as own, ThreadPoolExecutor(12) as pool:
        assert (
            list(pool.map(lambda obj: own.get("cm", obj["metadata"]["name"], namespace), objects)) == objects
        )


def test_hook_acts_on_the_cluster_that_it_watches(cluster, api, namespace):
    from kubernetes.client import CoreV1Api

    class Acting(Recorder):
        def handle_event(self, event_type, obj, record):
            super().handle_event(event_type, obj, record)
            if event_type == "created":
                self.cluster.patch("cm", "a", {"data": {"seen": "yes"}}, namespace)
                with self.cluster.api_client() as official:
                    CoreV1Api(official).delete_namespaced_config_map("a", namespace)

    with watching(cluster, Acting, namespace=namespace) as watch:
        api.create_configmap(namespace, "a")
        assert watch.expect("created a", "modified a", "deleted a")[1].obj["data"] == {"seen": "yes"}
