"""What a trigger keeps across an edit, a restart and a kill, and what it leaves behind."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.invoking import name_in
from tests.support.journal_commands import as_json, command
from tests.support.receiver import Reply
from tests.support.triggers import Triggers
from tests.support.waiting import wait_for
from watcher.journal.admin.admin import Admin


@pytest.fixture
def triggers(cluster, api, receiver, python):
    return Triggers(cluster, api, receiver, python)


@pytest.fixture
def sqlite(tmp_path):
    return str(tmp_path / "journal.db")


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request):
    location = request.getfixturevalue(request.param)
    return getattr(location, "url", location)


def backlogs(journal):
    with Admin(journal) as admin:
        return {summary.name: summary.pending for summary in admin.summaries()}


def letters(journal):
    return [
        (each["watcher"], each["type"], each["name"]) for each in as_json(journal, "dead-letters", "list")
    ]


def journal_name(trigger):
    return "trigger/{namespace}/{name}/{uid}".format(**trigger["metadata"])


def test_every_change_arrives_in_order_through_an_outage_503_429_and_two_kills(
    triggers, api, receiver, journal
):
    home, flags = triggers.namespace, ("--journal", journal, "--allow-type", "configmap")
    written = {"a": [], "b": []}

    def change(step):
        for name, history in written.items():
            obj = api.label(history[-1], step=step) if history else api.create_configmap(home, name)
            history.append(obj)

    receiver.stop()
    controller = triggers.serve(*flags)
    created = triggers.create("f", type="ConfigMap")
    triggers.condition(created)
    change("down")
    assert "ConnectError" in triggers.condition(created, "Delivering", "False")["message"]
    controller.kill()
    change("no-controller")

    receiver.default = 503
    receiver.start()
    controller = triggers.serve(*flags)
    receiver.wait_for(1)
    change("503")
    controller.kill()

    accepted, refusals = [], [Reply(429, headers={"Retry-After": "1"})] * 2

    def answer(request):
        if refusals:
            return refusals.pop()
        accepted.append(request)
        return 200

    receiver.stop()
    receiver.default = answer
    receiver.start()
    triggers.serve(*flags)
    change("429")
    for history in written.values():
        api.delete(history[-1])
    wait_for(lambda: len(accepted) >= 10)
    for name, history in written.items():
        got = [request for request in accepted if name_in(request) == name]
        changes = [request.headers["X-Kubernetes-Event-Type"] for request in got]
        assert changes == ["ADDED", "MODIFIED", "MODIFIED", "MODIFIED", "DELETED"]
        assert [request.json() for request in got[:-1]] == history
    triggers.condition(created, "Delivering")


@pytest.mark.parametrize("durable", [False, True], ids=["memory", "journal"])
def test_new_function_selector_or_type_keeps_the_backlog(triggers, api, receiver, sqlite, durable):
    home = triggers.namespace
    triggers.serve("--workers", 1, "--allow-type", "cm", *(("--journal", sqlite) if durable else ()))
    created = triggers.create("f", labelselector={"app": "web"})
    triggers.condition(created)
    api.create_pod(home, "stays", labels={"app": "web", "tier": "front"})
    api.create_pod(home, "enters", labels={"tier": "front"})
    api.create_configmap(home, "stays", labels={"tier": "front"})
    assert triggers.calls("f", 1) == [("ADDED", "stays")]

    receiver.default = lambda request: 503 if request.path.endswith("/f") else 200
    api.label(api.create_pod(home, "leaves", labels={"app": "web"}), step="two")
    triggers.calls("f", 2)
    triggers.edit(created, functionref={"name": "g"})
    expected = [("ADDED", "leaves"), ("MODIFIED", "leaves")]
    assert triggers.calls("g", 2) == expected

    triggers.edit(created, labelselector={"app": None, "tier": "front"})
    expected += [("ADDED", "enters"), ("DELETED", "leaves")]
    assert triggers.calls("g", 4) == expected

    receiver.default = lambda request: 503 if request.path.endswith("/g") else 200
    api.create_pod(home, "owed", labels={"tier": "front"})
    triggers.calls("g", 5)
    triggers.edit(created, type="ConfigMap", functionref={"name": "h"})
    api.create_configmap(home, "sentinel", labels={"tier": "front"})
    triggers.calls("h", 3)
    calls = {(name_in(each), each.headers["X-Kubernetes-Object-Type"]) for each in triggers.requests("h")}
    assert calls == {("owed", "Pod"), ("stays", "ConfigMap"), ("sentinel", "ConfigMap")}


def test_edit_that_makes_a_trigger_invalid_keeps_its_backlog_until_it_is_mended(
    triggers, api, receiver, sqlite
):
    receiver.default = 503
    triggers.serve("--journal", sqlite)
    created = triggers.create("f")
    triggers.condition(created)
    api.delete(api.create_pod(triggers.namespace, "a"))
    wait_for(lambda: backlogs(sqlite)[journal_name(created)] >= 2)
    api.patch(created, {"spec": {"type": "Pdo"}})
    triggers.condition(created, status="False")
    receiver.default = 200
    triggers.edit(created, type="pod", functionref={"name": "g"})
    wait_for(lambda: triggers.calls("g")[:1] + triggers.calls("g")[-1:] == [("ADDED", "a"), ("DELETED", "a")])


def test_clean_restart_repeats_nothing_and_removes_the_rows_of_deleted_triggers(triggers, api, journal):
    home, flags = triggers.namespace, ("--journal", journal, "--workers", 1)
    api.create_pod(home, "a")
    kept, live, down, again = map(triggers.create, ("kept", "live", "down", "again"))
    controller = triggers.serve(*flags)
    for function in ("kept", "live", "down", "again"):
        triggers.calls(function, 1)
    api.delete(live)
    wait_for(lambda: backlogs(journal) == {journal_name(each): 0 for each in (kept, down, again)})
    triggers.condition(kept, "Delivering")
    assert controller.stop() == 0
    version = api.get(kept)["metadata"]["resourceVersion"]

    api.delete(down)
    api.delete(again)
    again = triggers.create("again")
    api.create_pod(home, "b")
    controller = triggers.serve(*flags)
    assert triggers.calls("kept", 2) == [("ADDED", "a"), ("ADDED", "b")]
    assert triggers.calls("again", 3) == [("ADDED", "a"), ("ADDED", "a"), ("ADDED", "b")]
    wait_for(lambda: backlogs(journal) == {journal_name(each): 0 for each in (kept, again)})
    triggers.condition(again)
    assert controller.stop() == 0
    assert triggers.calls("down") == [("ADDED", "a")]
    assert api.get(kept)["metadata"]["resourceVersion"] == version


def test_deleted_trigger_leaves_only_dead_letters_and_nothing_once_they_are_dropped(
    triggers, api, receiver, sqlite
):
    receiver.default = lambda request: int(name_in(request))
    for status in ("200", "400", "503"):
        api.create_pod(triggers.namespace, status)
    created, controller = triggers.create("f"), triggers.serve("--journal", sqlite, "--workers", 1)
    receiver.wait_for(3)
    api.delete(created)
    assert '"dead_letters": 2' in controller.wait_for_stderr("the trigger has been deleted")[0]
    assert controller.stop() == 0
    assert letters(sqlite) == [(journal_name(created), "created", name) for name in ("400", "503")]
    assert {row[5] for row in command(sqlite, "dead-letters", "list").table[1:]} == {"no trigger"}
    refused = command(sqlite, "dead-letters", "replay", "--all", "--force")
    assert (refused.status, f"Create {triggers.namespace}/f again" in refused.err) == (1, True)

    as_json(sqlite, "dead-letters", "drop", "--all")
    controller = triggers.serve("--journal", sqlite)
    controller.wait_for_stderr("the trigger has been deleted")
    assert controller.stop() == 0
    with closing(sqlite3.connect(sqlite)) as database:
        for table in ("names", "bodies", "objects", "events", "letters"):
            assert database.execute(f"SELECT * FROM watcher_{table}").fetchall() == []


@pytest.mark.parametrize(
    ("journal", "serving"), [("sqlite", True), ("postgres", False)], indirect=["journal"]
)
def test_trigger_that_is_made_again_gets_the_old_backlog_as_dead_letters_and_can_replay_them(
    triggers, api, receiver, journal, serving
):
    receiver.default, flags = 503, ("--journal", journal, "--allow-type", "cm")
    controller, old = triggers.serve(*flags), triggers.create("f", type="cm")
    triggers.condition(old)
    api.delete(api.label(api.create_configmap(triggers.namespace, "a"), step="two"))
    wait_for(lambda: backlogs(journal) == {journal_name(old): 3})
    if not serving:
        controller.kill()
    api.delete(old)
    new = triggers.create("f", type="cm", functionref={"type": "name", "name": "g"})
    if not serving:
        triggers.serve(*flags)

    expected = [(journal_name(new), type, "a") for type in ("created", "modified", "deleted")]
    wait_for(lambda: letters(journal) == expected)
    receiver.default = 200
    as_json(journal, "dead-letters", "replay", "--all")
    assert triggers.calls("g", 3) == [("ADDED", "a"), ("MODIFIED", "a"), ("DELETED", "a")]
    assert list(backlogs(journal)) == [journal_name(new)]


def test_controller_spares_the_rows_of_other_namespaces_and_refuses_a_twin(triggers, api, receiver, sqlite):
    other = api.create_namespace()
    foreign = triggers.create("foreign", other)
    controller = triggers.serve("--journal", sqlite, "-n", other)
    triggers.condition(foreign)
    twin = triggers.serve("--journal", sqlite)
    assert twin.wait() == 2
    assert "trigger-controller" in twin.stderr[-1] + twin.stderr[-2]
    assert controller.stop() == 0

    own = triggers.create("own")
    triggers.serve("--journal", sqlite)
    triggers.condition(own)
    assert set(backlogs(sqlite)) == {journal_name(foreign), journal_name(own)}
