"""Refusals and nonsense from the server, or from something in front of it."""

import itertools
import json

import msgspec
import pytest

from tests.support.gateway import Canned, gateway_to, refusal
from tests.support.logins import Plugin
from tests.support.objects import custom, manifest, rule
from tests.support.streams import watching
from tests.support.waiting import wait_for
from watcher import Cluster
from watcher.watch import list_watch as source
from watcher.watch import wire

PAGE = [b"<html>\n<p>Authorization: Bearer echoed</p>\n</html>\n"]


def in_stream(code):
    status = {"kind": "Status", "code": code, "message": "no"}
    return Canned(200, [json.dumps({"type": "ERROR", "object": status}).encode() + b"\n"])


@pytest.fixture
def gateway(cluster):
    with gateway_to(cluster) as started:
        yield started


@pytest.mark.parametrize("gone", [refusal(410), in_stream(410)], ids=["as a status", "in the stream"])
def test_repair_follows_a_410_in_one_namespace_only(gateway, api, namespace, gone):
    other = api.create_namespace()
    a, b = api.create_configmap(namespace, "a"), api.create_configmap(other, "b")
    replies = [gone]

    def intercept(asked):
        if asked.step == "watch" and namespace in asked.path and replies:
            api.delete(a)
            return replies.pop()
        return None

    with watching(gateway.cluster, namespace=[namespace, other]) as watch:
        gateway.intercept = intercept
        gateway.cut()
        watch.expect("deleted a", origin="relist")
        api.label(b, n="1")
        watch.expect("modified b")
        api.create_configmap(namespace, "c")
        watch.expect("created c")
    lists = [asked for asked in gateway.asked if asked.step == "list"]
    assert [namespace in asked.path for asked in lists[2:]] == [True]
    assert not any("resourceVersion" in asked.query for asked in lists)


def test_repair_infers_no_deletion_from_a_list_whose_token_expires(
    gateway, api, namespace, expire_history, monkeypatch
):
    monkeypatch.setattr(source, "PAGE", 2)
    a, b, c, _ = (api.create_configmap(namespace, name) for name in "abcd")
    replies, expired = [refusal(410)], []

    def intercept(asked):
        if asked.step == "page" and not expired:
            expired.append(api.delete(a))
            api.label(c, n="1")
            expire_history()
        return replies.pop() if asked.step == "watch" and replies else None

    with watching(gateway.cluster, namespace=namespace) as watch:
        gateway.asked.clear()
        gateway.intercept = intercept
        gateway.cut()
        watch.expect("modified c", "deleted a", origin="relist")
        api.delete(b)
        watch.expect("deleted b")
    assert gateway.steps == ["check", "watch", "list", "page", "list", "page", "watch"]


@pytest.mark.parametrize(
    ("steps", "fault", "shown"),
    [
        ("check watch", refusal(429), "HTTP 429"),
        ("check watch", Canned(502, PAGE), "Bad Gateway"),
        ("check watch", Canned(200, PAGE), "not a list of objects"),
        ("watch", refusal(500), "HTTP 500"),
        ("watch", in_stream(504), "HTTP 504"),
        ("watch", Canned(200), "ended the watch at once"),
    ],
    ids=["429", "HTML error", "HTML success", "500", "error in the stream", "empty watch"],
)
def test_fault_is_shown_and_paced_and_leaves_no_gap(gateway, api, namespace, capsys, steps, fault, shown):
    with watching(gateway.cluster, namespace=namespace) as watch:
        gateway.asked.clear()
        gateway.intercept = lambda asked: fault if asked.step in steps.split() else None
        gateway.cut()
        watch.wait_for_error(shown)
        api.delete(api.create_configmap(namespace, "a"))
        wait_for(lambda: gateway.steps.count("check") >= 3)
        gateway.intercept = lambda asked: None
        watch.expect("created a", "deleted a")
        assert watch.ref.status.error is None
    checks = [asked.at for asked in gateway.asked if asked.step == "check"]
    assert min(later - earlier for earlier, later in itertools.pairwise(checks)) >= 0.4
    log = capsys.readouterr().err
    assert shown in log
    assert "echoed" not in log


def test_endless_410s_do_not_make_it_list_without_a_pause(gateway, namespace):
    with watching(gateway.cluster, namespace=namespace):
        gateway.asked.clear()
        gateway.intercept = lambda asked: in_stream(410) if asked.step == "watch" else None
        gateway.cut()
        wait_for(lambda: gateway.steps.count("list") >= 3)
    lists = [asked.at for asked in gateway.asked if asked.step == "list"]
    assert min(later - earlier for earlier, later in itertools.pairwise(lists)) >= 0.4


def test_retry_after_is_honoured(gateway, api, namespace):
    with watching(gateway.cluster, namespace=namespace) as watch:
        gateway.answer("check", refusal(429, **{"Retry-After": "1"}))
        gateway.cut()
        wait_for(lambda: "check" in gateway.steps)
        api.create_configmap(namespace, "a")
        watch.expect("created a")
    first, second = (asked.at for asked in gateway.asked if asked.step == "check")
    assert second - first >= 1


def test_revoked_permission_is_shown_and_its_return_leaves_no_gap(proxy, api, namespace):
    account = api.create_account(namespace, [rule("configmaps")])
    with watching(Cluster(proxy.kubeconfig_for(account.token)), namespace=namespace) as watch:
        api.patch(account.role, {"rules": None})
        wait_for(lambda: not api.allows(account.user, namespace, rule("configmaps")))
        proxy.reset()
        watch.wait_for_error(f"{account.user} may not list configmaps in namespace {namespace}")
        api.delete(api.create_configmap(namespace, "a"))
        api.patch(account.role, {"rules": [rule("configmaps")]})
        watch.expect("created a", "deleted a")


def test_401_refreshes_the_credentials_and_is_no_fault(cluster, api, namespace, tmp_path):
    plugin = Plugin(tmp_path, before='if [ -e "$0.used" ]; then cp "$0.next" "$0.answer"; fi; : > "$0.used"')
    plugin.answer(token=cluster.token)
    (tmp_path / "plugin.answer").rename(tmp_path / "plugin.next")
    plugin.answer(token="revoked")
    with watching(Cluster(api.kubeconfig(plugin.user())), namespace=namespace) as watch:
        api.create_configmap(namespace, "a")
        watch.expect("created a")
        assert (len(plugin.runs), watch.ref.status.reconnects) == (2, 0)


def test_object_nested_thousands_deep_is_never_lost_and_stalls_nothing(cluster, api, namespace):
    deep = '[1,"]\\"",' * 4000 + "{}" + "]" * 4000
    # How deep the decoder goes depends on the version of Python.
    try:
        decodable = bool(msgspec.json.decode(deep))
    except RecursionError:
        decodable = False
    definition = api.create_crd()
    options = {"kind": definition["metadata"]["name"], "namespace": namespace, "existing": True}

    def create_deep(name):
        body = json.dumps(obj := custom(definition, namespace, name, spec="DEEP"))
        body = body.replace('"DEEP"', deep)
        collection = api.path(obj).rpartition("/")[0]
        reply = api.http.post(collection, content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == 201
        return obj

    create_deep("listed")
    api.create(custom(definition, namespace, "plain"))
    with watching(cluster, **options) as watch:
        watch.expect(*["created listed"] * decodable, "created plain", origin="initial")
        api.patch(create_deep("watched"), {"spec": "mended"})
        api.create(custom(definition, namespace, "last"))
        watch.expect(*["created watched"] * decodable, "modified watched", "created last")
        status = watch.ref.status
        assert (status.dead_letters, status.reconnects, status.restarts) == (0 if decodable else 2, 0, 0)


def test_half_of_a_surrogate_pair_is_a_dead_letter_and_stalls_nothing(cluster, api, namespace):
    def create(name, text):
        # The server keeps this kind's data as the bytes that it was sent.
        obj = manifest("apps/v1", "ControllerRevision", namespace, name, revision=1, data={"text": text})
        path = f"/apis/apps/v1/namespaces/{namespace}/controllerrevisions"
        api.request("POST", path, content=json.dumps(obj), headers={"Content-Type": "application/json"})

    create("listed", "\ud800")
    with watching(cluster, kind="ControllerRevision", namespace=namespace, existing=True) as watch:
        create("watched", "\ud800")
        create("last", "whole")
        watch.expect("created last")
        assert (watch.ref.status.dead_letters, watch.ref.status.reconnects) == (2, 0)


def test_line_without_end_is_refused_and_the_stream_goes_on(gateway, api, namespace, monkeypatch):
    monkeypatch.setattr(wire, "LONGEST_LINE", 1 << 20)
    endless = Canned(200, itertools.repeat(b"x" * 65536))
    with watching(gateway.cluster, namespace=namespace) as watch:
        gateway.intercept = lambda asked: endless if asked.step == "watch" else None
        gateway.cut()
        watch.wait_for_error("longer than 1 MiB")
        api.create_configmap(namespace, "a")
        watch.expect("created a", origin="relist")
