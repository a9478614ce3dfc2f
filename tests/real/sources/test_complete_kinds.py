"""`self.cache.kinds` tells a hook that deletes stale rows which kinds it may judge."""

from tests.support.objects import rule
from tests.support.waiting import wait_for
from watcher import SYNCED, Cluster, Watcher


def test_forbidden_kind_is_not_complete_and_synced_comes_again_when_it_is(api, namespace):
    api.create_configmap(namespace, "live")
    service = {"apiVersion": "v1", "kind": "Service", "spec": {"ports": [{"port": 80}]}}
    api.create(service | {"metadata": {"name": "live", "namespace": namespace}})
    account = api.create_account(namespace, [rule("configmaps")])
    table = {(kind, name) for kind in ("ConfigMap", "Service") for name in ("live", "stale")}
    rounds = []

    class Sweeper(Watcher):
        kind = ["configmaps", "service?"]

        def handle_info(self, message, state):
            live = {(obj["kind"], obj["metadata"]["name"]) for obj in self.cache}
            table.difference_update({row for row in table - live if row[0] in self.cache.kinds})
            rounds.append((message, sorted(self.cache.kinds)))

    with Sweeper.start_link(cluster=Cluster(account.kubeconfig), namespace=namespace):
        wait_for(lambda: rounds == [(SYNCED, ["configmaps"])])
        assert table == {("ConfigMap", "live"), ("Service", "live"), ("Service", "stale")}
        (role,) = api.items("rbac.authorization.k8s.io/v1", "Role", namespace)
        api.patch(role, {"rules": [rule("configmaps"), rule("services")]})
        wait_for(lambda: rounds[1:] == [(SYNCED, ["configmaps", "services"])])
    assert table == {("ConfigMap", "live"), ("Service", "live")}


def test_after_a_restart_synced_waits_for_what_was_created_meanwhile(cluster, api, namespace):
    rounds = []

    class Sweeper(Watcher):
        kind = "ConfigMap"

        def handle_info(self, message, state):
            rounds.append((list(self.cache.kinds), len(self.cache)))

    for count in (1, 2):
        with Sweeper.start_link(cluster=cluster, namespace=namespace):
            wait_for(lambda count=count: len(rounds) == count)
        for n in range(30):
            api.create_configmap(namespace, f"c{count}-{n}")
    assert rounds == [(["configmaps"], 0), (["configmaps"], 30)]
