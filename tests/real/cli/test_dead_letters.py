"""Dead letters, from the hook that gives up to the replay, with the commands in another process."""

import base64
import json

import pytest

from tests.support import scribe
from tests.support.journal_commands import as_json, command
from tests.support.objects import manifest
from tests.support.recorder import Record, Recorder
from tests.support.scribe import told
from tests.support.waiting import wait_for
from watcher import Reject


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else tmp_path / "journal.db"


class Fussy(Recorder):
    name = "fussy"

    def handle_event(self, event_type, obj, record):
        record.events.append(self.event)
        if self.event.origin != "replay" and "bad" in obj["data"]:
            raise Reject("it is bad")


def letters(journal, count):
    wait_for(lambda: len(as_json(journal, "dead-letters", "list")) == count)
    return as_json(journal, "dead-letters", "list")


def test_letters_are_listed_replayed_and_dropped_while_the_watcher_runs(
    api, cluster, namespace, journal, python
):
    def outside(*words):
        process = python("-m", "watcher", *words, "-o", "json", env={"WATCHER_JOURNAL": journal})
        return process.wait(), json.loads("\n".join(process.stdout))

    record = Record()
    with Fussy.start_link(record, cluster=cluster, namespace=namespace, journal=journal) as ref:
        made = [api.create_configmap(namespace, n, {"bad": ""}) for n in ("current", "outdated", "unwanted")]
        api.patch(made[1], {"data": {"bad": None, "good": ""}})
        record.wait_for(4)
        current, outdated, unwanted = (letter["id"] for letter in letters(journal, 3))
        assert [current, outdated, unwanted] == [event.id for event in record.events[:3]]
        _, (status,) = outside("journal", "status")
        assert (status["running"], status["objects"], status["dead_letters"]) == (True, 3, 3)

        code, results = outside("dead-letters", "replay", current, outdated)
        assert (code, [each["result"] for each in results]) == (1, ["queued", "skipped"])
        record.wait_for(5)
        assert outside("dead-letters", "drop", unwanted)[0] == 0
        assert outside("dead-letters", "replay", "--all", "--force")[0] == 0
        assert record.wait_for(6)[4:] == [("created", "current", "replay"), ("created", "outdated", "replay")]
        assert [(event.id, event.attempt) for event in record.events[4:]] == [(current, 1), (outdated, 1)]
        assert (record.events[5].obj["data"], letters(journal, 0)) == ({"bad": ""}, [])
        wait_for(lambda: ref.status.dead_letters == 0)


def test_letter_survives_a_kill_and_is_kept_again_if_its_replay_fails(
    api, cluster, namespace, journal, python
):
    def run():
        return python(*scribe.arguments(cluster.kubeconfig, namespace, journal, existing=True))

    api.create_configmap(namespace, "x", {"do": "reject"})
    first = run()
    first.wait_for_stderr("dead letter")
    (letter,) = letters(journal, 1)
    first.kill()
    assert (letter["reason"], letter["origin"]) == ("told to", "initial")
    assert command(journal, "dead-letters", "replay", letter["id"]).status == 0
    second = run()
    second.wait_for_stderr("dead letter")
    assert second.stop() == 0
    assert told(second, "id", "origin") == [(letter["id"], "replay")]
    (again,) = as_json(journal, "dead-letters", "list")
    assert (again["id"], again["replaying"]) == (letter["id"], False)


def test_secret_is_hidden_from_the_commands_and_whole_on_replay(api, cluster, namespace, tmp_path):
    class Careless(Recorder):
        kind = "Secret"
        max_attempts = 1

        def handle_event(self, event_type, obj, record):
            if self.event.origin != "replay":
                int(base64.b64decode(obj["data"]["token"]))
            record.events.append(self.event)

    journal, record, encoded = tmp_path / "journal.db", Record(), base64.b64encode(b"hunter2").decode()
    with Careless.start_link(record, cluster=cluster, namespace=namespace, journal=journal):
        api.create(manifest("v1", "Secret", namespace, "x", data={"token": encoded}))
        (letter,) = letters(journal, 1)
        assert letter["reason"].startswith("ValueError")
        for words in (("list",), ("show", letter["id"]), ("replay", letter["id"], "-o", "json")):
            text = command(journal, "dead-letters", *words).out
            assert ("ValueError" in text, "hunter2" in text, encoded in text) == (True, False, False)
        record.wait_for(1)
    assert record.events[0].obj["data"] == {"token": encoded}
