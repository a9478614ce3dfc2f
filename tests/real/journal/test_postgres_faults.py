"""A running watcher whose PostgreSQL fails over, is far away, or is out of one replica's reach."""

import threading

import pytest

from tests.support.journal_commands import as_json
from tests.support.postgres import PostgresServer, find_postgres
from tests.support.proxy import Proxy
from tests.support.recorder import Record, Recorder
from tests.support.waiting import TIMEOUT, wait_for
from watcher import BatchWatcher, Lease, Supervisor
from watcher.journal.sql import postgres as driver
from watcher.service.health import readiness


def test_failover_to_a_copy_that_lacks_the_last_commits_loses_nothing(api, cluster, namespace, capsys):
    class Held(Recorder):
        def handle_event(self, event_type, obj, record):
            if obj["metadata"]["name"] == "1":
                failed_over.wait(TIMEOUT)
            record.events.append(self.event)

    failed_over, records = threading.Event(), {"permanent": Record(), "temporary": Record()}
    with PostgresServer(find_postgres()) as server:
        options = {"cluster": cluster, "namespace": namespace, "journal": server.url("postgres")}
        specs = [Held.child_spec(r, name=how, restart=how, **options) for how, r in records.items()]
        with Supervisor(specs) as supervisor:
            server.copy()
            for name in "012345":
                api.create_configmap(namespace, name)
            wait_for(lambda: [status.pending for status in supervisor.status.watchers] == [5, 5])
            server.fail_over()
            api.create_configmap(namespace, "6")
            failed_over.set()
            for record in records.values():
                wait_for(lambda record=record: record.seen[-1].name == "6" and record.reasons)
                changes = dict(zip((event.id for event in record.events), record.seen, strict=True))
                assert list(changes.values()) == [("created", name, "watch") for name in "0123456"]
            wait_for(lambda: not any(s["pending"] for s in as_json(options["journal"], "journal", "status")))
            assert supervisor.status.phase == "running"
    assert "lacks the last commits of permanent" in capsys.readouterr().err


class InBatches(BatchWatcher):
    kind = "ConfigMap"

    def handle_batch(self, events, record):
        record.events += events


@pytest.mark.parametrize("watcher", [Recorder, InBatches])
def test_backlog_costs_no_round_trip_for_each_event(api, cluster, namespace, postgres, monkeypatch, watcher):
    options = {"cluster": cluster, "namespace": namespace, "journal": postgres.url}
    objects = [api.create_configmap(namespace, f"x{n}") for n in range(100)]
    watcher.start_link(Record(), **options).stop()
    for obj in objects:
        api.patch(obj, {"data": {"n": "1"}})
    # Only what the worker waits for: how often the other threads write depends on time.
    record, send, waits = Record(), driver.send, []
    monkeypatch.setattr("watcher.journal.sql.running.PACE_WINDOW", 3600)
    monkeypatch.setattr("watcher.journal.sql.running.AHEAD_LIFETIME", 3600)

    def counting(connection, statements):
        waits.append("worker" in threading.current_thread().name)
        return send(connection, statements)

    monkeypatch.setattr(driver, "send", counting)
    with watcher.start_link(record, **options):
        record.wait_for(len(objects))
    assert [event.old for event in record.events] == objects
    assert 0 < sum(waits) < len(objects) / 3


def test_leader_that_alone_loses_the_database_hands_over(api, cluster, namespace, postgres, monkeypatch):
    monkeypatch.setattr("watcher.supervision.journal_check.PATIENCE", 0.5)

    def replica(record, url):
        spec = Recorder.child_spec(record, cluster=cluster, namespace=namespace, journal=url)
        # Longer than any wait here, so the Lease must be given up, and cannot run out.
        timings = {"duration": 3600, "renew_deadline": 3599.5, "retry_period": 0.1}
        return Supervisor([spec], lease=Lease(f"{namespace}/one", **timings))

    first, second = Record(), Record()
    with Proxy(postgres.server.port) as path, replica(first, postgres.url_through(path.port)) as leader:
        with replica(second, postgres.url) as standby:
            path.refuse()
            api.create_configmap(namespace, "meanwhile")
            assert second.wait_for(1) == [("created", "meanwhile", "watch")]
            assert (leader.status.leader, standby.status.leader) == (False, True)
            (reason,) = readiness(leader.status)
            assert reason.startswith("leaving the Lease to others: cannot use the journal")
        api.create_configmap(namespace, "later")
        path.heal()
        assert first.wait_for(1) == [("created", "later", "watch")]
        assert (leader.status.leader, leader.status.error) == (True, None)
