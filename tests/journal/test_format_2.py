"""Journals that releases wrote against a real server open whole. See fixtures/README.md."""

import base64
import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from typing import Any, NamedTuple

import pytest

from tests.support.journal_commands import as_json, command
from tests.support.journals import new_key, stored_bytes
from tests.support.proxy import ClusterProxy
from tests.support.released_journals import FIXTURES, FORMAT_1_SECRETS, FORMAT_2
from tests.support.rules import write_rules
from tests.support.waiting import wait_for
from watcher import Lease, Supervisor, Watcher
from watcher.testing import local_cluster

DATABASES = ["sqlite", "postgres"]
each_database = pytest.mark.parametrize("database", DATABASES)
each_pair = pytest.mark.parametrize("released", [FORMAT_1_SECRETS, FORMAT_2], ids=lambda each: each.stem)


@pytest.fixture(scope="module")
def restored(control_plane_programs):
    """The journals' cluster. It is not the shared one, whose history could hold these names."""
    with local_cluster() as cluster, ClusterProxy(cluster) as proxy:
        for released in (FORMAT_1_SECRETS, FORMAT_2):
            released.restore(cluster)
        yield proxy


@pytest.fixture
def load(request, database, tmp_path):
    os.environ["WATCHER_JOURNAL_KEY"] = new_key()

    def load(released, server=None):
        if database == "sqlite":
            return released.copy_to(tmp_path / "journal.db", server)
        return released.load_into(request.getfixturevalue("postgres"), server)

    return load


class Call(NamedTuple):
    event: Any
    memo: dict
    used: set


class Auditor(Watcher):
    def handle_event(self, event_type, obj, calls):
        used = {key for key in ("greeted", "century") if not self.once(key)}
        calls.append(Call(self.event, dict(self.event.memo), used))


def uid(obj):
    return obj["metadata"]["uid"]


def place(row):
    return tuple(row["key"].split("/")[-2:])


def by_object(rows, key=place):
    grouped = defaultdict(list)
    for row in rows:
        grouped[key(row)].append(row)
    return grouped


def drained(journal, *names):
    statuses = as_json(journal, "journal", "status")
    return not any(each["pending"] for each in statuses if each["name"] in names)


@each_pair
@each_database
def test_commands_show_every_watcher_waiting_object_and_dead_letter(released, database, load):
    journal, watchers = load(released), released.watchers(database)
    assert command(journal, "journal", "migrate").status == 0
    statuses = {status["name"]: status for status in as_json(journal, "journal", "status")}
    assert statuses.keys() == watchers.keys()
    pending, letters = (as_json(journal, group, "list") for group in ("pending", "dead-letters"))
    for name, held in watchers.items():
        status, events = statuses[name], held["backlog"] + held["outbox"]
        assert {field: status[field] for field in held["scope"]} == held["scope"]
        assert (status["objects"], status["pending"]) == (len(held["index"]), len(events))
        assert (status["dead_letters"], status.get("shards")) == (len(held["letters"]), held.get("shards"))

        waiting = {
            each["id"]: (each["type"], each["events"], each["attempts"], each["error"] or "")
            for each in pending
            if each["watcher"] == name
        }
        assert waiting == {
            first["id"]: (first["type"], 1 + len(rest), first.get("attempts", 0), first.get("error", ""))
            for first, *rest in by_object(events, lambda row: row["key"]).values()
        }

        fields = ("id", "type", "origin", "attempts", "reason", "outdated")
        assert [[each[field] for field in fields] for each in letters if each["watcher"] == name] == [
            [letter[field] for field in fields] for letter in held["letters"]
        ]


@pytest.mark.parametrize(
    ("released", "database", "name"),
    [
        pytest.param(released, database, name, id=f"{released.stem}-{database}-{name}")
        for released in (FORMAT_1_SECRETS, FORMAT_2)
        for database in DATABASES
        for name in released.watchers(database)
        if not name.startswith(("rules/", "trigger/"))
    ],
)
def test_watcher_goes_on_with_its_positions_backlog_index_notes_and_dead_letters(
    released, database, name, load, restored
):
    journal, held, calls = load(released, restored.url), released.watchers(database)[name], []
    assert command(journal, "journal", "migrate").status == 0
    assert command(journal, "dead-letters", "replay", "--all", "--force", "--name", name).status == 0
    scope, asked_before = held["scope"], len(restored.requests)
    spec = Auditor.child_spec(
        calls,
        cluster=restored.cluster,
        name=name,
        journal=journal,
        kind=scope["kind"].split(","),
        namespace=scope["namespaces"],
        metadata_only=scope["metadata_only"],
    )
    stored = held["backlog"] + held["letters"]
    # The others are a hundred years away.
    due = {revisit["id"] for revisit in held["revisits"].values() if revisit["at"] < 4e9}
    with Supervisor([spec], lease=Lease("default/w", shards=4) if "shards" in held else None):
        # Each known object is in the cluster at a later version, and so gives one new event.
        wait_for(lambda: len(calls) >= len(stored) + len(due) + len(held["index"]), lambda: calls)
    events = [call.event for call in calls]

    versions = re.findall(r"resourceVersion=(\d+)", " ".join(restored.requests[asked_before:]))
    lowest = min(held.get("holders", [held]), key=lambda each: min(map(int, each["positions"].values())))
    assert set(lowest["positions"].values()) <= set(versions)

    def as_stored(rows):
        return [(row["id"], row["type"], row["object"], row["old"]) for row in rows]

    for rows in (held["backlog"], held["letters"]):
        ids = {row["id"] for row in rows}
        got = [(event.id, event.type, event.obj, event.old) for event in events if event.id in ids]
        assert by_object(got, lambda row: uid(row[2])) == by_object(as_stored(rows), lambda row: uid(row[2]))
    assert {event.id for event in events if event.origin == "revisit"} == due

    known = {row["id"] for row in stored} | due
    new = [(event.type, event.old) for event in events if event.id not in known]
    assert len(new) == len(held["index"])
    assert all(("modified", row["object"]) in new for row in held["index"])

    firsts = {uid(call.event.obj): call for call in reversed(calls)}
    assert {each: call.memo for each, call in firsts.items() if call.memo} == held["memos"]
    assert {each: call.used for each, call in firsts.items() if call.used} == {
        each: set(keys) for each, keys in held["once"].items()
    }
    assert drained(journal, name)
    assert as_json(journal, "dead-letters", "list", "--name", name) == []


@each_database
def test_rules_send_what_was_unsent_repeat_no_alert_and_still_know_which_are_firing(
    database, load, restored, python, receiver, tmp_path
):
    pytest.importorskip("cel_expr_python", reason="the CEL library has no build for this platform")
    journal, held = load(FORMAT_2, restored.url), FORMAT_2.watchers(database)["rules/to/ops"]

    def run(rules, count):
        path = write_rules(tmp_path, rules, ops={"webhook": receiver.url})
        env = {"KUBECONFIG": restored.kubeconfig}
        process = python("-m", "watcher", "run", path, "--journal", journal, env=env)
        receiver.wait_for(count)
        wait_for(lambda: drained(journal, "rules/watch/configmaps", "rules/to/ops"))
        assert process.stop() == 0
        sent, receiver.requests[:] = [request.json() for request in receiver.requests], []
        return sent

    # At each start, the rules put what is still firing into the outbox again.
    firing = {row["object"]["id"] for row in held["index"]}
    unsent = [row["object"] for row in held["backlog"]]
    unsent += [row["object"] for row in held["outbox"] if row["object"]["id"] not in firing]
    sent = run(FORMAT_2.contents["rules"], len(unsent) + 1)
    (overdue,) = (note for note in sent if note["rule"] == "slow")
    assert overdue["message"] == "waits is slow"
    assert sorted((note["id"], note["message"]) for note in sent if note is not overdue) == sorted(
        (note["id"], note["message"]) for note in unsent
    )

    firing |= {note["id"] for note in unsent if (note["rule"], note["status"]) == ("down", "firing")}
    left = {id.replace("firing", "resolved") for id in firing} - {note["id"] for note in sent}
    sent = run([rule for rule in FORMAT_2.contents["rules"] if rule["name"] != "down"], len(left))
    assert {note["id"] for note in sent} == left
    assert {note["object"]["name"] for note in sent} == {"sent", "refused", "unsent"}


@each_database
def test_trigger_delivers_its_backlog_in_order(database, load, restored, python, receiver):
    journal, watchers = load(FORMAT_2, restored.url), FORMAT_2.watchers(database)
    (held,) = (held for name, held in watchers.items() if name.startswith("trigger/"))
    flags = ("--router", receiver.url, "-n", "functions", "--allow-type", "configmap", "--journal", journal)
    python("-m", "watcher", "serve", *flags, env={"KUBECONFIG": restored.kubeconfig})
    requests = receiver.wait_for(len(held["backlog"]) + len(held["index"]))

    got = by_object(requests, lambda request: uid(request.json()))
    for each, rows in by_object(held["backlog"], lambda row: uid(row["object"])).items():
        calls = [(request.headers["X-Watcher-Event-Id"], request.json()) for request in got[each]]
        assert calls[: len(rows)] == [(row["id"], row["object"]) for row in rows]
    for row in held["index"]:
        assert got[uid(row["object"])][-1].headers["X-Kubernetes-Event-Type"] == "MODIFIED"


@each_pair
@each_database
@pytest.mark.parametrize("by", ["the command", "a start"])
def test_migration_leaves_no_value_of_a_secret(released, load, place_at, by):
    journal = load(released)
    assert released.values_in(stored_bytes(journal))
    if by == "the command":
        assert command(journal, "journal", "migrate").status == 0
    else:
        # It stays open, so that no checkpoint at its close can hide what the -wal has.
        place_at(journal).start(name="of-configmaps")
    assert released.values_in(stored_bytes(journal)) == set()


@each_pair
def test_migration_without_the_key_is_refused_and_changes_nothing(released, postgres):
    before = stored_bytes(journal := released.load_into(postgres))
    result = command(journal, "journal", "migrate")
    assert (result.status, "WATCHER_JOURNAL_KEY is not set" in result.err) == (2, True)
    assert stored_bytes(journal) == before


KILLED_BEFORE_THE_VACUUM = """
import os, signal, sys
from watcher.cli import main
from watcher.journal.sql.sqlite import Sqlite
Sqlite.erase_old_pages = lambda self: os.kill(os.getpid(), signal.SIGKILL)
main(["journal", "migrate", "--journal", sys.argv[1]])
"""


def test_old_pages_that_a_kill_has_left_are_erased_at_the_next_start(python, place_at, path):
    journal = FORMAT_2.copy_to(path)
    assert python("-c", KILLED_BEFORE_THE_VACUUM, journal).wait() == -9
    assert FORMAT_2.values_in(stored_bytes(journal))
    place_at(journal).start(name="of-configmaps")
    assert FORMAT_2.values_in(stored_bytes(journal)) == set()


@each_pair
def test_fixtures_hold_secrets_in_the_clear_and_deleted_ones_in_free_pages(released, tmp_path):
    """Or a test that searches a migrated journal for them would prove nothing."""
    values = released.contents["secret_values"]
    purged = {value for name in values if "/purged-" in name for value in values[name]}
    with closing(sqlite3.connect(released.copy_to(tmp_path / "journal.db"))) as connection:
        in_rows = released.values_in("".join(connection.iterdump()).lower().encode())
    in_file, in_dump = (
        released.values_in((FIXTURES / f"{released.stem}.{suffix}").read_bytes())
        for suffix in ("sqlite", "sql")
    )
    for held in released.watchers("sqlite").values():
        for row in held["index"] + held["backlog"] + held["letters"]:
            if row["object"].get("kind") == "Secret" and "data" in row["object"]:
                assert base64.b64decode(row["object"]["data"]["password"]).decode() in in_rows
    assert in_rows == in_dump
    assert purged
    assert purged <= in_file - in_rows
