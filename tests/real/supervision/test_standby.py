"""A standby is ready only if it could take over. Otherwise a rolling update would stop the one that works."""

from contextlib import ExitStack

import pytest

from tests.support.journals import Place, new_key, rows
from tests.support.recorder import Record, Recorder
from tests.support.released_journals import FORMAT_2
from tests.support.service import LISTEN, Probes, lease
from tests.support.waiting import wait_for
from watcher import Supervisor
from watcher.journal.admin.admin import Admin
from watcher.service.health import liveness, readiness
from watcher.testing.server import free_port


@pytest.fixture
def standby(api, cluster, namespace, postgres, monkeypatch):
    monkeypatch.setattr("watcher.supervision.journal_check.LOOK_INTERVAL", 0.0)
    api.create(lease(namespace, "one") | {"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 3600}})
    with ExitStack() as stack:

        def start(**options):
            options = {"cluster": cluster, "namespace": namespace, "journal": postgres.url, **options}
            spec = Recorder.child_spec(Record(), **options)
            return stack.enter_context(Supervisor([spec], lease=f"{namespace}/one"))

        yield start


@pytest.fixture
def written(cluster, namespace, postgres):
    def write(**options):
        options = {"cluster": cluster, "namespace": namespace, "journal": postgres.url, **options}
        Recorder.start_link(Record(), **options).stop()

    return write


def reason_of(supervisor):
    status = supervisor.status
    assert (status.phase, liveness(status)) == ("standby", [])
    (reason,) = readiness(status)
    assert reason.startswith("could not take over: ")
    return reason


def test_standby_is_ready_before_there_is_a_journal_and_makes_none(standby, postgres):
    assert readiness(standby().status) == []
    assert postgres.execute("SELECT 1 FROM pg_tables WHERE tablename LIKE 'watcher%'") == []


def test_standby_is_not_ready_while_the_format_is_newer(standby, written, postgres):
    written()
    supervisor = standby()
    assert readiness(supervisor.status) == []
    postgres.execute("UPDATE watcher_format SET version = version + 1")
    wait_for(lambda: readiness(supervisor.status))
    assert "Upgrade k8s-watcher" in reason_of(supervisor)
    postgres.execute("UPDATE watcher_format SET version = version - 1")
    wait_for(lambda: not readiness(supervisor.status))


def test_standby_is_not_ready_while_others_than_its_leader_hold_an_older_format(standby, postgres):
    url, place = FORMAT_2.load_into(postgres), Place(postgres.url)
    ours, dropped, theirs = (
        name for (name,) in postgres.execute("SELECT name FROM watcher_names WHERE shards = 0 LIMIT 3")
    )
    postgres.execute("UPDATE watcher_names SET progress = NULL WHERE name = %s", ours)
    before = rows(place)
    with Admin(f"{url}?application_name=leader", older=True) as leader:
        leader.hold(ours)
        leader.hold(dropped)
        with Admin(f"{url}?application_name=other", older=True) as other:
            other.hold(theirs)
            supervisor = standby(name=ours)
            assert f"an older release uses it for {theirs}. Stop every older" in reason_of(supervisor)
        wait_for(lambda: not readiness(supervisor.status))
    assert rows(place) == before


def test_standby_with_a_wrong_url_is_not_ready(standby, postgres):
    password = postgres.server.password
    reason = reason_of(standby(journal=postgres.url.replace(password, f"{password}x")))
    assert "authentication failed" in reason and password not in reason
    assert "refused" in reason_of(standby(journal=postgres.url_through(free_port())))


def test_standby_that_may_only_read_is_not_ready(standby, written, postgres):
    written()
    role = f"{postgres.name}_reader"
    postgres.execute(
        f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.server.password}' IN ROLE pg_read_all_data"
    )
    assert "may not write" in reason_of(standby(journal=postgres.url.replace("tester", role)))


def test_standby_without_the_key_is_not_ready(standby, written, api, namespace, monkeypatch):
    monkeypatch.setenv("WATCHER_JOURNAL_KEY", old := new_key())
    api.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "namespace": namespace}})
    written(kind="Secret")
    monkeypatch.setenv("WATCHER_JOURNAL_KEY", new := new_key())
    supervisor = standby(kind="Secret")
    assert "sealed with another key" in reason_of(supervisor)
    monkeypatch.setenv("WATCHER_JOURNAL_KEY", f"{new},{old}")
    wait_for(lambda: not readiness(supervisor.status))


@pytest.mark.parametrize(
    "change", [{"label_selector": "a=b"}, {"kind": "Pod"}, {"namespace": "default"}], ids=str
)
def test_standby_with_another_scope_is_ready_only_if_it_may_adopt_the_journal(standby, written, change):
    written()
    assert "adopt_journal=true" in reason_of(standby(**change))
    assert readiness(standby(adopt_journal=True, **change).status) == []


def test_standby_is_ready_with_the_same_scope_in_other_words_or_with_the_one_before(standby, written):
    written(kind="Namespace")
    written(adopt_journal=True)
    assert readiness(standby(kind="cm").status) == readiness(standby(kind="ns").status) == []


def test_standby_of_serve_looks_at_the_journal_of_its_triggers(standby, python, cluster, namespace, postgres):
    url = FORMAT_2.load_into(postgres)
    names = [name for (name,) in postgres.execute("SELECT name FROM watcher_names WHERE shards = 0")]
    ours, theirs = (next(n for n in names if n.startswith("trigger/") is it) for it in (True, False))
    flags = ["-n", namespace, f"--lease={namespace}/one", "--router=http://127.0.0.1:1", LISTEN]
    env = {"KUBECONFIG": cluster.kubeconfig, "WATCHER_JOURNAL": url}
    with Admin(f"{url}?application_name=leader", older=True) as leader, Admin(url, older=True) as other:
        leader.hold(ours)
        other.hold(theirs)
        probes = Probes(python("-m", "watcher", "serve", *flags, env=env))
        wait_for(lambda: f"an older release uses it for {theirs}. Stop" in probes.get("/readyz")[1])
