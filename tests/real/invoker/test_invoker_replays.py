"""Dead letters that an outage of the function left, replayed while the invoker runs."""

from tests.support.invoking import Invoker, name_in
from tests.support.journal_commands import as_json
from tests.support.waiting import wait_for
from watcher.invoker import circuit_breaker


def test_every_replayed_letter_gets_a_call_of_its_own(
    api, cluster, namespace, receiver, tmp_path, monkeypatch
):
    journal, names = tmp_path / "journal.db", [f"object-{number}" for number in range(20)]
    options = {"url": receiver.url, "journal": journal, "retry_for": 0}
    receiver.default = 503
    with Invoker.start_link(cluster=cluster, namespace=namespace, **options) as ref:
        with monkeypatch.context() as patch:
            patch.setattr(circuit_breaker, "PROBE_INTERVAL", 0)
            for name in names:
                api.create_configmap(namespace, name)
            # The status counts a dead letter a moment before the journal has it.
            wait_for(lambda: len(as_json(journal, "dead-letters", "list")) == 20)
        receiver.default = 200
        receiver.requests.clear()
        as_json(journal, "dead-letters", "replay", "--all")
        assert sorted(map(name_in, receiver.wait_for(20))) == sorted(names)
        wait_for(lambda: (ref.status.pending, ref.status.dead_letters) == (0, 0))
