"""A stuck object, from a real API server to `ref.waiting()` and the commands."""

import pytest

from tests.support.journal_commands import as_json
from tests.support.script import Script, Scripted, captured_logs
from tests.support.waiting import wait_for
from watcher import Retry


@pytest.mark.parametrize("durable", [False, True])
def test_ref_shows_what_waits_with_any_journal(api, cluster, namespace, tmp_path, durable):
    script = Script({"created stuck": Retry(3600, why="it is down")})
    journal = str(tmp_path / "journal.db") if durable else None
    with Scripted.start_link(script, cluster=cluster, namespace=namespace, journal=journal) as ref:
        api.delete(api.create_configmap(namespace, "stuck"))
        api.create_configmap(namespace, "fine")
        script.wait_for("created fine")
        wait_for(lambda: ref.status.pending == 2)
        (waiting,) = ref.waiting()
    assert (waiting.namespace, waiting.name, waiting.id) == (namespace, "stuck", script.events[0].id)
    assert (waiting.events, waiting.attempts, waiting.running, waiting.error) == (2, 1, False, "it is down")
    assert 0 < 3600 - waiting.next_try <= waiting.age
    assert [(each.id, each.error) for each in ref.waiting()] == [(waiting.id, "it is down")] * durable


def test_event_skipped_while_stopped_is_not_delivered_by_the_resumed_watcher(
    api, cluster, namespace, tmp_path
):
    script, journal = Script({"created": Retry(3600)}), str(tmp_path / "journal.db")
    options = {"cluster": cluster, "namespace": namespace, "journal": journal}
    with captured_logs() as logs:
        with Scripted.start_link(script, **options):
            api.delete(api.create_configmap(namespace, "stuck"))
            script.wait_for("created stuck")
        as_json(journal, "pending", "skip", f"{namespace}/stuck")
        with Scripted.start_link(script, **options) as ref:
            assert script.wait_for("deleted stuck").count("created stuck") == 1
            assert ref.status.dead_letters == 1
    assert [line["resumed"] for line in logs if line["event"] == "watching"] == [False, True]
