"""Lists and patterns of kinds."""

import threading
import time
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from tests.support.api import Api, unique
from tests.support.journal_commands import as_json
from tests.support.objects import crd, custom, manifest, rule
from tests.support.recorder import Record, Recorder
from tests.support.waiting import wait_for
from watcher import Cluster, ConfigError, FunctionInvoker, Metrics, Namespaces, Retry, WatcherError, connect
from watcher.sources import kind_watch
from watcher.supervision.group import WorkerGroup
from watcher.testing import local_cluster


@pytest.fixture(autouse=True)
def _quick_discovery(monkeypatch):
    monkeypatch.setattr(kind_watch, "POLL", 0.1)


@pytest.fixture
def group():
    return f"{unique('g')}.example.com"


@pytest.fixture
def start(cluster):
    def start(record, cls=Recorder, kubeconfig=cluster.kubeconfig, **options):
        return cls.start_link(record, cluster=Cluster(kubeconfig), **options)

    return start


def changes(record):
    return [(str(e.type), e.obj["kind"], e.obj["metadata"]["name"]) for e in record.events]


def test_objects_of_one_name_and_two_kinds_are_told_apart(api, namespace, start):
    class Looking(Recorder):
        def handle_info(self, message, record):
            if message == "look":
                with pytest.raises(WatcherError, match="several kinds"):
                    self.cache.get("a")
                with pytest.raises(WatcherError, match="not 'Service'"):
                    self.cache.get("a", kind="Service")
                record.messages += [self.cache.get("a", kind=kind)["kind"] for kind in ("po", "ConfigMap")]

    api.create_pod(namespace, "a")
    with start(record := Record(), Looking, kind=["cm", "Pod"], namespace=namespace, existing=True) as ref:
        api.create_configmap(namespace, "a")
        assert record.wait_for(2) == [("created", "a", "initial"), ("created", "a", "watch")]
        ref.send("look")
        wait_for(lambda: record.messages == ["Pod", "ConfigMap"])
        assert {kind: it.objects for kind, it in ref.status.kinds.items()} == {"configmaps": 1, "pods": 1}


def test_connect_takes_a_list(api, namespace, cluster):
    with connect(["pods", "configmaps"], namespace, cluster=Cluster(cluster.kubeconfig)) as events:
        api.create_pod(namespace, "a")
        api.create_configmap(namespace, "a")
        assert {next(events).obj["kind"] for _ in range(2)} == {"Pod", "ConfigMap"}


def test_an_invoker_sends_each_objects_own_kind(api, namespace, cluster, receiver):
    options = {"kind": ["pods", "cm"], "namespace": f"{namespace}*", "url": receiver.url}
    with FunctionInvoker.start_link(cluster=Cluster(cluster.kubeconfig), **options):
        api.create_pod(namespace, "a")
        api.create_configmap(namespace, "a")
        calls = receiver.wait_for(2)
    assert {call.headers["X-Kubernetes-Object-Type"] for call in calls} == {"Pod", "ConfigMap"}
    assert not any("X-Watcher-Cluster" in call.headers for call in calls)


def test_a_named_kind_that_does_not_exist_fails_the_start(start):
    with pytest.raises(ConfigError, match="no kind 'podz'"):
        start(Record(), kind=["configmaps", "podz"])


def test_a_pattern_follows_a_crd_that_comes_goes_and_comes_again(api, namespace, group, start):
    with capture_logs() as logs, start(record := Record(), kind=f"*.{group}") as ref:
        assert [log["kind"] for log in logs if "no kind matches" in log["event"]] == [f"*.{group}"]
        for lap in (1, 2):
            definition = api.create_crd(group=group)
            api.create(custom(definition, namespace, "a"))
            record.wait_for(2 * lap - 1)
            api.delete(definition)
            wait_for(lambda: not ref.status.kinds)
            record.wait_for(2 * lap)
        assert ref.status.error is None
    assert changes(record) == [("created", "Widget", "a"), ("deleted", "Widget", "a")] * 2
    assert "scope" not in [event.origin for event in record.events[1::2]]


def test_crds_come_and_go_while_the_process_is_killed(api, namespace, group, cluster, python, tmp_path):
    def run():
        flags = ("--kind", f"*.{group}", "--kind", "!ignoreds", "--journal", tmp_path / "db", "--existing")
        target = ("-m", "watcher", "run", "tests.support.reporter", "--kubeconfig", cluster.kubeconfig)
        return python(*target, *flags)

    def events(process, count):
        process.wait_for_stdout('"event"', count)
        return {line["id"]: (line["type"], line["name"]) for line in process.json_lines() if "id" in line}

    kinds = {kind: api.create_crd(kind, group) for kind in ("Stay", "Goer", "Returner", "Ignored")}
    for kind, definition in kinds.items():
        api.create(custom(definition, namespace, kind.lower()))
    before = events(first := run(), 3)
    first.kill()
    api.delete(kinds["Goer"])
    api.delete(kinds["Returner"])
    for kind in ("Returner", "Comer"):
        api.create(custom(api.create_crd(kind, group), namespace, kind.lower()))
    second = run()
    wait_for(lambda: len(events(second, 1).keys() - before.keys()) >= 4)
    assert second.stop() == 0
    after = [event for id, event in events(second, 1).items() if id not in before]
    assert sorted(before.values()) == [("created", name) for name in ("goer", "returner", "stay")]
    assert sorted(after, key=lambda event: event[1]) == [
        ("created", "comer"),
        ("deleted", "goer"),
        ("deleted", "returner"),
        ("created", "returner"),
    ]


def test_a_kind_that_is_forbidden_for_a_while_holds_up_no_other_and_deletes_nothing(
    api, namespace, group, start, tmp_path
):
    widgets, gadgets = api.create_crd("Widget", group), api.create_crd("Gadget", group)
    rules = [rule("widgets", group=group), rule("gadgets", group=group)]
    account = api.create_account(namespace, rules, cluster_wide=True)
    api.create(custom(gadgets, namespace, "kept"))
    options = {"kind": f"*.{group}", "kubeconfig": account.kubeconfig, "journal": tmp_path / "db"}
    start(Record(), **options).stop()
    api.patch(account.role, {"rules": rules[:1]})
    wait_for(lambda: not api.allows(account.user, None, rules[1]))
    api.create(custom(gadgets, namespace, "meanwhile"))
    with start(record := Record(), **options) as ref:
        api.create(custom(widgets, namespace, "w"))
        assert record.wait_for(1) == [("created", "w", "watch")]
        wait_for(lambda: "may not list gadgets" in (ref.status.kinds[f"gadgets.{group}"].error or ""))
        assert record.synced.is_set() and "gadgets" in ref.status.error and not ref.status.stream_error
        api.patch(account.role, {"rules": rules})
        record.wait_for(2)
        wait_for(lambda: ref.status.error is None)
    assert changes(record) == [("created", "Widget", "w"), ("created", "Gadget", "meanwhile")]


def test_a_kind_whose_api_is_down_holds_up_no_other_and_deletes_nothing(
    api, namespace, group, start, tmp_path
):
    down, up = api.create_crd("Widget", f"down.{group}"), api.create_crd("Gadget", f"up.{group}")
    api.create(custom(down, namespace, "kept"))
    options = {"kind": f"*.{group}", "journal": tmp_path / "db"}
    start(Record(), **options).stop()
    service = manifest("apiregistration.k8s.io/v1", "APIService", None, f"v1.down.{group}")
    # The server does not put back an APIService that lacks this label.
    unmanaged = {"labels": {"kube-aggregator.kubernetes.io/automanaged": None}}
    nowhere = {"service": {"namespace": namespace, "name": "none"}, "insecureSkipTLSVerify": True}
    api.patch(service, {"metadata": unmanaged, "spec": nowhere})
    try:
        wait_for(lambda: api.http.get(f"/apis/down.{group}/v1/widgets").status_code == 503)
        with start(record := Record(), **options) as ref:
            api.create(custom(up, namespace, "g"))
            record.wait_for(1)
            wait_for(lambda: getattr(ref.status.kinds.get(f"widgets.down.{group}"), "error", None))
            with start(Record(), kind=f"*.down.{group}") as fresh:
                wait_for(lambda: "does not answer" in (fresh.status.stream_error or ""))
                assert list(fresh.status.kinds) == [f"*.down.{group}"]
            api.patch(service, {"spec": dict.fromkeys(nowhere)})
            wait_for(lambda: api.http.get(f"/apis/down.{group}/v1/widgets").is_success)
            api.create(custom(down, namespace, "back"))
            wait_for(lambda: len(record.events) == 2, lambda: ref.status.kinds)
    finally:
        api.delete(service)
    assert changes(record) == [("created", "Gadget", "g"), ("created", "Widget", "back")]


def test_an_outage_deletes_nothing_and_what_came_meanwhile_enters(api, namespace, group, start, proxy):
    api.create(custom(api.create_crd("Widget", group), namespace, "kept"))
    api.label(manifest("v1", "Namespace", None, namespace), home=namespace)
    scope = {"kind": f"*.{group}", "namespace": Namespaces(selector=f"home={namespace}")}
    with start(record := Record(), kubeconfig=proxy.kubeconfig, **scope) as ref:
        proxy.refuse()
        proxy.reset()
        wait_for(lambda: ref.status.stream_error)
        api.create(custom(api.create_crd("Gadget", group), namespace, "new"))
        proxy.heal()
        record.wait_for(1)
        wait_for(lambda: ref.status.error is None)
        assert ref.status.objects == 2
    assert record.seen == [("created", "new", "scope")]


def test_a_new_version_or_none_served_emits_nothing(api, namespace, group, start):
    definition = api.create_crd(group=group)
    api.create(custom(definition, namespace, "kept"))
    (v1,) = definition["spec"]["versions"]
    off, v2 = {**v1, "served": False}, {**v1, "name": "v2", "storage": False}
    with start(record := Record(), kind=f"*.{group}") as ref:
        api.patch(definition, {"spec": {"versions": [off]}})
        wait_for(lambda: "its objects are kept" in (ref.status.error or ""))
        api.patch(definition, {"spec": {"versions": [off, v2]}})
        wait_for(lambda: api.http.get(f"/apis/{group}/v2").is_success)
        api.create(manifest(f"{group}/v2", "Widget", namespace, "new"))
        record.wait_for(1)
    assert changes(record) == [("created", "Widget", "new")]


def test_a_named_version_that_is_no_longer_served_shows_as_failing(api, namespace, group, start):
    definition = api.create_crd(group=group)
    api.create(custom(definition, namespace, "kept"))
    (v1,) = definition["spec"]["versions"]
    with start(record := Record(), kind=[f"widgets.v1.{group}", "cm"], namespace=namespace) as ref:
        versions = [{**v1, "served": False}, {**v1, "name": "v2", "storage": False}]
        api.patch(definition, {"spec": {"versions": versions}})
        wait_for(lambda: ref.status.reconnects >= 3)
        assert f"does not serve widgets.{group}" in ref.status.stream_error
    assert record.events == []


def test_the_commands_and_the_metrics_tell_kinds_apart(api, namespace, start, tmp_path):
    class Refusing(Recorder):
        def handle_event(self, event_type, obj, record):
            raise Retry("later", after=60)

    def kinds(*words):
        return sorted((each["resource"], each["name"]) for each in as_json(tmp_path / "db", *words))

    options = {"namespace": namespace, "journal": tmp_path / "db", "adopt_journal": True}
    start(Record(), Refusing, kind="cm", **options).stop()
    api.create_configmap(namespace, "a")
    for name in "ab":
        api.create_pod(namespace, name)
    with start(Record(), Refusing, kind=["cm", "pods"], **options) as ref:
        wait_for(lambda: ref.status.pending == 3)
        (objects,) = (each for each in Metrics(ref).collect() if each.name == "watcher_kind_objects")
        assert {each.labels["kind"]: each.value for each in objects.samples} == {"configmaps": 1, "pods": 2}
    assert kinds("pending", "list") == [("configmaps", "a"), ("pods", "a"), ("pods", "b")]
    skipped = kinds("pending", "skip", f"configmaps//{namespace}/a", f"{namespace}/b")
    assert skipped == kinds("dead-letters", "list") == [("configmaps", "a"), ("pods", "b")]


def test_a_start_fails_however_slowly_a_forbidden_kinds_error_arrives(api, namespace, start, monkeypatch):
    account = api.create_account(namespace, [rule("configmaps")])
    fail = WorkerGroup.fail

    def fail_late(group, error):
        group._notify()
        time.sleep(0.3)
        fail(group, error)

    monkeypatch.setattr(WorkerGroup, "fail", fail_late)
    with pytest.raises(ConfigError, match="may not list pods"):
        start(Record(), kubeconfig=account.kubeconfig, kind=["cm", "pods"], namespace=namespace)


def test_adopting_other_kinds_keeps_the_backlog_and_the_position(api, namespace, start, tmp_path):
    class Refusing(Recorder):
        def handle_event(self, event_type, obj, record):
            record.events.append(self.event)
            raise Retry("later", after=0.05)

    options = {"namespace": namespace, "journal": tmp_path / "db", "name": "feed"}
    api.create_pod(namespace, "pod")
    with start(record := Record(), Refusing, kind="configmaps", **options):
        owed = api.create_configmap(namespace, "owed")
        record.wait_for(1)
    for lap in "12":
        api.label(owed, lap=lap)
    with pytest.raises(ConfigError, match="kind configmaps, not configmaps,pods"):
        start(Record(), kind=["pods", "cm"], **options)
    with start(record := Record(), kind=["pods", "cm"], adopt_journal=True, **options):
        assert sorted(record.wait_for(4)) == [
            ("created", "owed", "watch"),
            ("created", "pod", "scope"),
            *[("modified", "owed", "watch")] * 2,
        ]
    gone = api.create_configmap(namespace, "gone")
    with start(record := Record(), kind="ConfigMap,po", **options):
        record.wait_for(1)
    api.delete(gone)
    api.create_pod(namespace, "later")
    with start(record := Record(), kind="pods", adopt_journal=True, **options):
        assert sorted(record.wait_for(3)) == [
            ("created", "later", "watch"),
            ("deleted", "gone", "relist"),
            ("deleted", "owed", "scope"),
        ]


def test_every_kind_takes_one_thread_and_no_pattern_matches_secrets(control_plane_programs):
    with local_cluster() as server, closing(Api(server)) as api:
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        for number in range(100):
            api.request("POST", path, json=crd("many.example.com", f"Kind{number}x"))
        last = api.create_crd("Last", "many.example.com")
        before = threading.active_count()
        with Recorder.start_link(record := Record(), cluster=Cluster(server.kubeconfig), kind="*") as ref:
            wait_for(lambda: sum(kind.endswith("many.example.com") for kind in ref.status.kinds) == 101)
            api.create(custom(last, "default", "mine"))
            wait_for(lambda: ("created", "Last", "mine") in changes(record))
            kinds = ref.status.kinds.keys()
            assert threading.active_count() - before <= len(kinds) + 5
            assert {"pods", "nodes", "deployments.apps"} <= kinds
            assert not {"secrets", "events", "events.events.k8s.io", "leases.coordination.k8s.io"} & kinds
        assert threading.active_count() <= before
