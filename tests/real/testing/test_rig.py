"""The parts of `tests/support` that work on the real server."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from tests.support import objects
from tests.support.api import Api


def client_for(url, cluster, token):
    trust = ssl.create_default_context(cafile=cluster.ca_file)
    return httpx.Client(base_url=url, verify=trust, headers={"Authorization": f"Bearer {token}"}, timeout=30)


def since(obj):
    return {"watch": 1, "resourceVersion": obj["metadata"]["resourceVersion"], "timeoutSeconds": 1}


def test_pod_is_labelled_given_a_status_and_marked_before_it_is_deleted(api, namespace):
    pod = api.create_pod(namespace, "web")
    assert api.label(pod, tier="front")["metadata"]["labels"] == {"tier": "front"}
    running = api.set_status(pod, phase="Running")
    assert api.get(pod)["status"]["phase"] == "Running"
    api.delete(pod)
    watch = api.http.get(f"/api/v1/namespaces/{namespace}/pods", params=since(running))
    assert [json.loads(line)["type"] for line in watch.text.splitlines()] == ["MODIFIED", "DELETED"]


def test_each_thread_keeps_a_connection_that_no_other_can_use_or_close(api):
    def connection():
        return api.http.get("/version").extensions["network_stream"]

    mine = connection()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(connection).result() is not mine
    assert connection() is mine


def test_clean_up_leaves_nothing_for_the_next_test(cluster, api):
    with closing(Api(cluster)) as other:
        namespace = other.create_namespace()
        definition = other.create_crd()
        made = [
            definition,
            other.create_pod(namespace, "web"),
            other.create_configmap("default", namespace),
            other.create_account(namespace, [objects.rule("pods")], cluster_wide=True).role,
            objects.manifest("v1", "Namespace", None, namespace),
        ]
        other.create(objects.custom(definition, namespace, "one", spec={"size": 1}))
        other.clean_up()
    assert [obj["kind"] for obj in made if api.exists(obj)] == []


def test_account_may_do_only_what_its_rules_say(cluster, api, namespace):
    account = api.create_account(namespace, [objects.rule("pods")])
    with client_for(cluster.url, cluster, account.token) as client:
        assert client.get(f"/api/v1/namespaces/{namespace}/pods").status_code == 200
        assert client.get("/api/v1/pods").status_code == 403


def test_client_certificate_is_accepted(cluster, authority):
    context = ssl.create_default_context(cafile=cluster.ca_file)
    context.load_cert_chain(*authority.issue("someone"))
    assert httpx.get(f"{cluster.url}/api/v1/pods", verify=context).status_code == 200


def test_expired_history_fails_a_watch_and_an_exact_list(api, namespace, expire_history):
    last = api.create_pod(namespace, "web")
    expire_history()
    pods = f"/api/v1/namespaces/{namespace}/pods"
    assert api.http.get(pods, params=since(last)).json()["object"]["code"] == 410
    exact = {"resourceVersion": last["metadata"]["resourceVersion"], "resourceVersionMatch": "Exact"}
    assert api.http.get(pods, params=exact).status_code == 410


def test_split_writes_reach_the_client_as_split_reads(cluster, api, namespace, proxy):
    path = api.path(api.create_configmap(namespace, "text", {"word": "日本語"}))
    proxy.split_writes()
    with client_for(proxy.url, cluster, cluster.token) as client, client.stream("GET", path) as reply:
        pieces = list(reply.iter_raw())
    assert {len(piece) for piece in pieces} == {1}
    assert json.loads(b"".join(pieces))["data"] == {"word": "日本語"}


def test_product_reaches_the_server_through_the_proxy_across_faults(api, namespace, proxy):
    api.create_configmap(namespace, "large", {"text": "x" * 1_000_000})
    for fault in (proxy.reset, proxy.refuse, proxy.blackhole):
        assert len(proxy.cluster.get("configmaps", "large", namespace)["data"]["text"]) == 1_000_000
        fault()
        proxy.heal()
        proxy.cluster.close()
    assert proxy.connections >= 3
