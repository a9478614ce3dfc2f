"""Replicas that share the work. Faults are in test_shards_chaos.py."""

import time
from contextlib import ExitStack

import pytest
from structlog.testing import capture_logs

from tests.support.api import unique
from tests.support.journal_commands import as_json, command
from tests.support.objects import manifest
from tests.support.reconciling import least_rights
from tests.support.recorder import Record, Recorder
from tests.support.replica import are_even, held
from tests.support.rules import DOWN, heard, write_rules
from tests.support.service import LISTEN, Probes, refusal
from tests.support.triggers import Triggers
from tests.support.waiting import wait_for
from watcher import SYNCED, Cluster, Lease, Namespaces, Owned, Reconciler, Retry, Supervisor
from watcher.model.shards import shard_of


@pytest.fixture
def replica(cluster, namespace, postgres):
    """Starts a supervisor in this process. Its Lease is renewed often, and lasts as long as usual."""

    def start(cls=Recorder, arg=None, shards=4, through=None, period=0.1, **options):
        client = through or stack.enter_context(Cluster(cluster.kubeconfig))
        options = {"namespace": namespace, "journal": postgres.url, "name": "w", **options}
        lease = Lease(f"{namespace}/w", shards=shards, retry_period=period)
        spec = cls.child_spec(arg or Record(), cluster=client, **options)
        return stack.enter_context(Supervisor([spec], lease=lease))

    with ExitStack() as stack:
        yield start


def settled(replicas, count=4):
    """Wait until the shards are even and every replica that has some runs. Return each one's."""

    def shares():
        statuses = [replica.status for replica in replicas]
        sizes = [len(status.shards) for status in statuses]
        assert sum(sizes) == count
        assert max(sizes) - min(sizes) <= 1
        for status in statuses:
            assert tuple(status.watchers[0].shards) == status.shards
            assert status.watchers[0].synced or not status.shards
        return [set(status.shards) for status in statuses]

    return wait_for(shares)


def names_in(namespace, shards, count=4):
    """Return a name in each of these shards."""
    names = {shard_of(f"{namespace}/o{n}", count): f"o{n}" for n in range(200)}
    return [names[shard] for shard in sorted(shards)]


def test_only_the_shards_that_must_move_do_and_spare_replicas_stand_by(replica):
    with capture_logs() as logs:
        replicas = [replica()]
        for _ in range(4):
            before = settled(replicas)
            replicas.append(replica())
            assert all(now <= was for now, was in zip(settled(replicas), before, strict=False))
        assert (replicas[4].status.phase, replicas[4].status.shards) == ("standby", ())
        before, logs[:] = settled(replicas), []
        replicas.pop(0).stop()
        assert settled(replicas) == [*before[1:4], before[0]]
    assert [log["shards"] for log in logs if log["event"] == "holding shards"] == [sorted(before[0])]


def test_four_replicas_with_16_shards_make_two_lease_requests_each_in_a_period(proxy, replica):
    period = 0.2
    settled([replica(shards=16, through=proxy.cluster, period=period) for _ in range(4)], 16)
    began, before = time.monotonic(), len(proxy.requests)
    wait_for(lambda: len(proxy.requests) >= before + 40)
    requests, periods = proxy.requests[before:], (time.monotonic() - began) / period
    assert all("/leases" in request for request in requests)
    # With the default period of 2 s, that is 4 a second.
    assert len(requests) <= 4 * 2 * (periods + 1)


def test_each_object_is_one_replicas_and_its_backlog_moves_with_its_shard(replica, api, namespace, postgres):
    class Stubborn(Recorder):
        def handle_event(self, event_type, obj, record):
            super().handle_event(event_type, obj, record)
            raise Retry(600)

    records = [Record(), Record()]
    replicas = [replica(Stubborn, record) for record in records]
    shares = settled(replicas)
    for name in names_in(namespace, range(4)):
        api.create_configmap(namespace, name)
    for each, record, share in zip(replicas, records, shares, strict=True):
        assert [seen.name for seen in record.wait_for(2)] == names_in(namespace, share)
        (status,) = each.status.watchers
        assert (status.objects, [shard.pending for shard in status.shards.values()]) == (2, [1, 1])
    wait_for(lambda: [each["attempts"] for each in as_json(postgres.url, "pending", "list")] == [1] * 4)

    skipped = [record.events[0].id for record in records]
    assert command(postgres.url, "pending", "skip", *skipped).status == 0
    wait_for(lambda: {each["id"] for each in as_json(postgres.url, "dead-letters", "list")} == set(skipped))
    synced = records[0].messages.count(SYNCED)
    replicas.pop().stop()
    wait_for(lambda: records[1].events[1].id in [event.id for event in records[0].events])
    wait_for(lambda: records[0].messages.count(SYNCED) > synced)


@pytest.fixture
def apart(replica, api, namespace):
    """Leaves shards 2 and 3 where they are, while a replica goes on with 0 and 1 until it is stopped."""

    def start(**options):
        replica(**options).stop()
        for shard in (2, 3):
            labels = {"k8s-watcher/lease": "w", "k8s-watcher/shards": "4"}
            spec = {"holderIdentity": "zzz", "leaseDurationSeconds": 3600}
            for name, more in ((f"w-4-shard-{shard}", {"k8s-watcher/shard": str(shard)}), (f"z{shard}", {})):
                lease = manifest("coordination.k8s.io/v1", "Lease", namespace, name, labels=labels | more)
                rivals.append(api.create({**lease, "spec": spec}))
        return replica(arg=(record := Record()), **options), record

    rivals = []
    start.end = lambda: [api.delete(lease) for lease in rivals]
    return start


def test_a_shard_whose_history_is_gone_is_listed_alone(replica, apart, expire_history, api, namespace):
    ahead, _, behind, _ = (api.create_configmap(namespace, name) for name in names_in(namespace, range(4)))
    half, record = apart()
    for n in "12":
        api.patch(behind, {"data": {"n": n}})
    expire_history()
    api.patch(ahead, {"data": {"n": "0"}})
    record.wait_for(1)
    half.stop()
    apart.end()
    for n in "12":
        api.patch(ahead, {"data": {"n": n}})

    replica(arg=(record := Record()))
    record.wait_for(3)
    assert [(event.origin, event.obj["data"]["n"]) for event in record.events] == [
        ("relist", "2"),
        ("watch", "1"),
        ("watch", "2"),
    ]


def test_shards_at_different_positions_lose_no_step_when_a_name_becomes_a_pattern(
    replica, apart, api, namespace
):
    ahead, _, behind, _ = (api.create_configmap(namespace, name) for name in names_in(namespace, range(4)))
    half, record = apart()
    for obj, n in ((behind, "1"), (behind, "2"), (ahead, "3")):
        api.patch(obj, {"data": {"n": n}})
    record.wait_for(1)
    half.stop()
    apart.end()
    for obj, n in ((ahead, "4"), (behind, "5"), (ahead, "6")):
        api.patch(obj, {"data": {"n": n}})

    whole = replica(arg=(record := Record()), namespace=f"{namespace}*", adopt_journal=True)
    record.wait_for(5)
    assert [(e.origin, e.obj["data"]["n"]) for e in record.events] == [("watch", n) for n in "12456"]
    assert whole.status.watchers[0].repairs == 0


def test_a_namespace_that_entered_is_listed_at_each_shards_own_position(replica, apart, api, namespace):
    team = unique("team")
    inside, outside = (api.create(manifest("v1", "Namespace", None, f"{team}-{n}")) for n in "ab")
    api.label(inside, team=team)
    gone = api.create_configmap(f"{team}-a", names_in(f"{team}-a", [0])[0])
    entering = [api.create_configmap(f"{team}-b", name) for name in names_in(f"{team}-b", [1, 2])]
    scope = {"namespace": Namespaces(selector={"team": team}), "kind": ["ConfigMap", "Service"]}
    half, record = apart(**scope)
    api.delete(gone)
    record.wait_for(1)
    half.stop()
    apart.end()
    api.label(outside, team=team)

    whole = replica(arg=(record := Record()), **scope)
    api.create_configmap(f"{team}-a", "last")
    wait_for(lambda: ("created", "last", "watch") in record.seen)
    assert set(record.seen[:-1]) == {("created", obj["metadata"]["name"], "scope") for obj in entering}
    assert whole.status.watchers[0].objects == 3


def test_reconcilers_share_the_owners_and_leave_each_others_children_alone(proxy, replica, api, namespace):
    class Copier(Reconciler):
        kind = "ConfigMap"
        copies = Owned("Secret", namespace=None)

        def init(self, passes):
            self.passes = passes

        def reconcile(self, obj):
            self.copies.apply({"metadata": {"name": obj["metadata"]["name"], "namespace": elsewhere}})
            self.passes.add(obj["metadata"]["name"])

    elsewhere, passes, name = api.create_namespace(), [{"-"}, {"-"}], unique("copier")
    replicas = [replica(Copier, each, through=proxy.cluster, name=name) for each in passes]
    shares = [set(names_in(namespace, share)) for share in settled(replicas)]
    owners = [api.create_configmap(namespace, name) for name in names_in(namespace, range(4))]
    wait_for(lambda: [each - {"-"} for each in passes] == shares)
    api.delete(owners[0])
    wait_for(lambda: len(api.items("v1", "Secret", elsewhere)) == 3)
    # A replica that took another's owner for missing would ask the server about it.
    asked = [
        request for request in proxy.requests if "/configmaps?" in request and "metadata.name" in request
    ]
    assert {request.partition("metadata.name%3D")[2].partition("&")[0] for request in asked} == {
        owners[0]["metadata"]["name"]
    }
    replicas.pop().stop()
    wait_for(lambda: passes[0] >= {owner["metadata"]["name"] for owner in owners[1:]})


def test_rules_run_on_the_printed_rights_and_one_replica_sends_for_all(
    python, cluster, api, namespace, postgres, receiver, tmp_path
):
    pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")
    path = write_rules(tmp_path, [{**DOWN, "to": "ops"}], ops={"webhook": receiver.url})
    flags = [path, "-n", namespace, f"--lease={namespace}/rules", "--shards=4", "--journal", postgres.url]
    env = {"KUBECONFIG": least_rights(python, api, cluster, *flags)}
    replicas = [python("-m", "watcher", "run", *flags, LISTEN, env=env) for _ in range(2)]
    wait_for(lambda: are_even(replicas, 4), timeout=60)
    names = names_in(namespace, range(4))
    objects = [api.create_configmap(namespace, name, {"up": "no"}) for name in names]
    wait_for(lambda: len(heard(receiver)) == 4)

    for process in replicas:
        probes, (low, high) = Probes(process), sorted(held(process))
        assert probes.wait_for("/readyz", 200).splitlines()[:2] == ["ok", f"shards held: {low}, {high}"]
        assert probes.metric("watcher_shard_held") == 2
        assert probes.metric("watcher_shard_backlog_events", shard=str(low)) == 0
    (sender,) = [each for each in replicas if Probes(each).metric("watcher_running", watcher="rules/to/ops")]
    assert sender.stop() == 0
    for obj in objects:
        api.patch(obj, {"data": {"up": "yes"}})
    wait_for(lambda: len(heard(receiver)) == 8)
    messages = sorted(request.json()["message"] for request in receiver.requests)
    assert messages == sorted(f"{name} is {state}" for name in names for state in ("down", "back"))


def test_serve_runs_each_trigger_on_one_replica_and_a_move_keeps_its_place(
    python, cluster, api, postgres, receiver
):
    def serve(shards=4):
        flags = ["--router", receiver.url, "-n", home, f"--lease={home}/serve", f"--shards={shards}"]
        env = {"KUBECONFIG": cluster.kubeconfig, "WATCHER_JOURNAL": postgres.url}
        return python("-m", "watcher", "serve", *flags, env=env)

    def all_hear_of(pod):
        api.create_pod(home, pod)
        wait_for(lambda: all(("ADDED", pod) in triggers.calls(name) for name in names))

    triggers = Triggers(cluster, api, receiver, python)
    home = triggers.namespace
    names = names_in(home, range(4))
    made = [triggers.create(name) for name in names]
    replicas = [serve()]
    all_hear_of("alone")
    replicas.append(serve())
    other_count = serve(8)
    wait_for(lambda: are_even(replicas, 4))
    all_hear_of("shared")
    assert "watcher journal reshard trigger-controller 8" in refusal(other_count)
    watching = {name for name in names if f'"watcher": "trigger/{home}/{name}/' in replicas[1].output}
    assert watching == set(names_in(home, held(replicas[1])))

    assert replicas[0].stop() == 0
    all_hear_of("moved")
    for process in replicas:
        # Those that stayed on a replica did not start again.
        starts = [line for line in process.stderr if '"watching"' in line and '"trigger/' in line]
        assert len(starts) == len(names)
    for name in names:
        # A call that a stop cuts off comes again, but nothing starts afresh.
        assert list(dict.fromkeys(triggers.calls(name))) == [
            ("ADDED", n) for n in ("alone", "shared", "moved")
        ]
    assert not any("has been deleted" in replica.output for replica in replicas)
    api.delete(made[0])
    wait_for(lambda: len(as_json(postgres.url, "journal", "status")) == len(names))
