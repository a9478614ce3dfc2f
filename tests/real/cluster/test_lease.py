"""A supervisor under a Lease, against the real server and a real client-go rival."""

import threading

import pytest

from tests.support.process import Process
from tests.support.recorder import Record, Recorder
from tests.support.script import Gate, Script, Scripted
from tests.support.service import lease
from tests.support.waiting import wait_for
from watcher import Lease, StartTimeout, Supervisor
from watcher.cluster.http.session import Session

RIVAL = {"holderIdentity": "rival", "leaseDurationSeconds": 3600}
FREE = {"holderIdentity": ""}


class Run(Record):
    def __init__(self):
        super().__init__()
        self.inits = 0
        self.go = threading.Event()


class Candidate(Recorder):
    def init(self, run):
        run.inits += 1
        return run

    def handle_event(self, event_type, obj, run):
        super().handle_event(event_type, obj, run)
        if obj["metadata"]["name"] == "slow":
            run.go.wait(60)


@pytest.fixture
def candidate(cluster, namespace):
    def make(run, through=None, duration=15, renew_deadline=10, **options):
        timings = {"duration": duration, "renew_deadline": renew_deadline, "retry_period": 0.1}
        spec = Candidate.child_spec(run, cluster=cluster, namespace=namespace, **options)
        return Supervisor([spec], lease=Lease(f"{namespace}/one", cluster=through, **timings))

    return make


@pytest.fixture
def held(namespace):
    return lease(namespace, "one")


def test_standby_runs_no_init_and_opens_no_journal(candidate, api, held, proxy, tmp_path):
    api.create({**held, "spec": RIVAL})
    run, journal = Run(), tmp_path / "journal.db"
    with candidate(run, proxy.cluster, journal=journal) as supervisor:
        wait_for(lambda: len(proxy.requests) >= 3)
        assert (supervisor.status.phase, supervisor.status.leader) == ("standby", False)
        assert (run.inits, list(tmp_path.iterdir())) == (0, [])
    assert api.get(held)["spec"] == RIVAL
    assert run.reasons == []


def test_deposed_leader_terminates_and_leads_again_without_a_gap(candidate, api, held, namespace, tmp_path):
    run = Run()
    with candidate(run, journal=tmp_path / "journal.db") as supervisor:
        api.patch(held, {"spec": RIVAL})
        wait_for(lambda: run.reasons == ["shutdown"])
        assert supervisor.status.phase == "standby"
        api.create_configmap(namespace, "meanwhile")
        api.patch(held, {"spec": FREE})

        assert run.wait_for(1) == [("created", "meanwhile", "watch")]
        assert run.inits == 2


def test_no_hook_starts_after_the_renew_deadline(candidate, api, namespace, proxy, tmp_path):
    run = Run()
    with candidate(run, proxy.cluster, renew_deadline=3, journal=tmp_path / "journal.db") as supervisor:
        api.create_configmap(namespace, "slow")
        api.create_configmap(namespace, "next")
        wait_for(lambda: run.events and supervisor.status.watchers[0].pending == 2)
        proxy.blackhole()
        wait_for(lambda: not supervisor.status.leader)
        run.go.set()
        wait_for(lambda: run.reasons == ["shutdown"])
        assert [seen.name for seen in run.seen] == ["slow"]
        assert supervisor.status.error

        proxy.heal()
        assert [seen.name for seen in run.wait_for(2)] == ["slow", "next"]


def test_lease_is_held_until_the_last_hook_has_finished(candidate, api, held, namespace):
    run = Run()
    with candidate(run) as supervisor:
        api.create_configmap(namespace, "slow")
        run.wait_for(1)
        with pytest.raises(TimeoutError):
            supervisor.stop(timeout=0)
        before = api.get(held)["spec"]
        wait_for(lambda: api.get(held)["spec"]["renewTime"] != before["renewTime"])
        assert api.get(held)["spec"]["holderIdentity"] == before["holderIdentity"] != ""
        run.go.set()
    assert api.get(held)["spec"]["holderIdentity"] == ""


def test_lease_is_given_up_though_a_last_renewal_lands_late(candidate, api, held, monkeypatch):
    send, late = Session.json, [{"spec": {"renewTime": "2030-01-01T00:00:00.000000Z"}}]

    def overtaken(session, method, path, **request):
        if method == "PUT" and not request["body"]["spec"]["holderIdentity"] and late:
            api.patch(held, late.pop())
        return send(session, method, path, **request)

    monkeypatch.setattr(Session, "json", overtaken)
    candidate(Run()).start().stop()

    assert late == []
    assert api.get(held)["spec"]["holderIdentity"] == ""


def test_of_candidates_that_start_together_one_leads(candidate):
    runs = [Run() for _ in range(4)]
    supervisors = [candidate(run) for run in runs]
    threads = [threading.Thread(target=supervisor.start) for supervisor in supervisors]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(run.inits for run in runs) == [0, 0, 0, 1]
    finally:
        for supervisor in supervisors:
            supervisor.stop()


def test_unreadable_lease_fails_the_start_after_start_timeout(candidate, proxy):
    proxy.refuse()
    with pytest.raises(StartTimeout, match="could not read the Lease"):
        candidate(Run(), proxy.cluster, start_timeout=0.2).start()


@pytest.mark.parametrize(("journal", "warned"), [(None, True), ("postgresql://127.0.0.1/db", False)])
def test_lease_without_postgresql_warns_of_lost_changes(candidate, capsys, journal, warned):
    candidate(Run(), journal=journal)

    assert ("changes during a handover of the Lease are lost" in capsys.readouterr().err) == warned


def test_election_works_both_ways_with_kube_controller_manager(candidate, cluster, api, held, namespace):
    program = cluster.program("kube-apiserver").with_name("kube-controller-manager")
    if not program.exists():
        pytest.skip(f"NOT TESTED AGAINST CLIENT-GO: there is no {program}")
    flags = {
        "kubeconfig": cluster.kubeconfig,
        "secure-port": 0,
        # It acts on Nodes alone, and there are none.
        "controllers": "ttl-controller",
        "leader-elect-resource-namespace": namespace,
        "leader-elect-resource-name": "one",
        "leader-elect-lease-duration": "5s",
        "leader-elect-renew-deadline": "4s",
        "leader-elect-retry-period": "250ms",
    }

    def holder_through(renewals):
        """Return the holder, once it has kept the Lease for longer than one lasts."""
        seen = {}

        def renewed_enough():
            spec = api.get(held)["spec"]
            seen[spec["renewTime"]] = spec["holderIdentity"]
            return len(seen) > renewals

        wait_for(renewed_enough, timeout=60)
        (holder,) = set(seen.values())
        return holder

    run = Run()
    with (
        candidate(Run(), duration=5, renew_deadline=4) as leader,
        Process([program, *(f"--{name}={value}" for name, value in flags.items())]) as rival,
    ):
        ours = api.get(held)["spec"]["holderIdentity"]
        rival.wait_for_stderr("(?i)attempting to acquire leader lease", timeout=60)
        assert holder_through(55) == ours
        leader.stop()
        rival.wait_for_stderr("(?i)successfully acquired lease")

        with candidate(run, duration=5, renew_deadline=4):
            assert holder_through(22) != ours
            assert run.inits == 0
            rival.kill()
            wait_for(lambda: run.inits)
            assert api.get(held)["spec"]["leaseTransitions"] == 2


def test_outage_that_costs_the_lease_loses_no_change(candidate, api, namespace, proxy):
    run, old = Run(), api.create_configmap(namespace, "old")
    with candidate(run, proxy.cluster, renew_deadline=3) as supervisor:
        proxy.refuse()
        wait_for(lambda: supervisor.status.watchers[0].phase == "standby")
        api.delete(old)
        proxy.heal()
        assert run.wait_for(1) == [("deleted", "old", "watch")]
    assert run.inits == 2


def test_hook_that_outlasts_its_term_can_start_a_child(candidate, cluster, api, namespace, proxy):
    script, later = Script(), Record()
    extra = Recorder.child_spec(later, cluster=cluster, namespace=namespace)
    with Gate() as gate, candidate(Run(), proxy.cluster, renew_deadline=3) as supervisor:
        script.actions["info go"] = lambda watcher: (gate(watcher), supervisor.start_child(extra))
        supervisor.start_child(Scripted.child_spec(script, cluster=cluster, namespace=namespace)).send("go")
        script.wait_for("info go")
        proxy.refuse()
        wait_for(lambda: not supervisor.status.leader)
        proxy.heal()
        wait_for(lambda: supervisor.status.leader)
        gate.open()
        wait_for(later.synced.is_set)
        script.wait_for("init", count=2)
