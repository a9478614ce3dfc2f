"""What a journal carries from one process to the next, however the first one ended."""

import signal

import pytest

from tests.support import scribe
from tests.support.journal_commands import as_json
from tests.support.scribe import told
from tests.support.waiting import wait_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
def run(python, cluster, namespace, path):
    def run(journal=path, **options):
        return python(*scribe.arguments(cluster.kubeconfig, namespace, journal, **options))

    return run


def started(process):
    process.wait_for_stderr('"watching"')
    return process


def pending(journal):
    return as_json(journal, "journal", "status")[0]["pending"]


def test_exactly_the_changes_made_meanwhile_arrive_with_history_and_without(
    api, namespace, run, path, postgres, expire_history
):
    objects = {
        n: api.create_configmap(namespace, n, {"n": "1"}) for n in ("again", "changed", "gone", "same")
    }
    journals = {"kept": (path, postgres.url), "lost": (path, postgres.url)}

    def run_all(history):
        return [*map(started, [run(journal, name=history) for journal in journals[history]])]

    for history in journals:
        for process, number in zip(run_all(history), (signal.SIGKILL, signal.SIGTERM), strict=True):
            process.stop(number)
    api.delete(objects["gone"])
    api.patch(objects["changed"], {"data": {"n": "2"}})
    api.patch(objects["changed"], {"data": {"n": "3"}})
    api.delete(api.create_configmap(namespace, "brief", {"n": "1"}))
    api.create_configmap(namespace, "new", {"n": "1"})
    api.delete(objects["again"])
    api.create_configmap(namespace, "again", {"n": "2"})

    processes = run_all("kept")
    api.create_configmap(namespace, "sentinel")
    for process in processes:
        assert told(process, "type", "name", "old", "n", "origin", count=9) == [
            ("deleted", "gone", "1", "1", "watch"),
            ("modified", "changed", "1", "2", "watch"),
            ("modified", "changed", "2", "3", "watch"),
            ("created", "brief", None, "1", "watch"),
            ("deleted", "brief", "1", "1", "watch"),
            ("created", "new", None, "1", "watch"),
            ("deleted", "again", "1", "1", "watch"),
            ("created", "again", None, "2", "watch"),
            ("created", "sentinel", None, None, "watch"),
        ]
        assert process.stop() == 0

    expire_history()
    processes = run_all("lost")
    for process in processes:
        process.wait_for_stdout("sentinel")
    api.create_configmap(namespace, "last")
    for process in processes:
        assert told(process, "type", "name", "old", "n", "origin", count=7) == [
            ("deleted", "gone", "1", "1", "relist"),
            ("deleted", "again", "1", "1", "relist"),
            ("created", "again", None, "2", "relist"),
            ("modified", "changed", "1", "3", "relist"),
            ("created", "new", None, "1", "relist"),
            ("created", "sentinel", None, None, "relist"),
            ("created", "last", None, None, "watch"),
        ]


def test_event_in_hand_at_a_kill_comes_again_with_its_id_before_the_rest(api, namespace, run, path):
    for name, data in (("a", {}), ("b", {"do": "hold"}), ("c", {})):
        api.create_configmap(namespace, name, data)
    first = run(existing=True)
    _, in_hand = told(first, "name", "id", count=2)
    wait_for(lambda: pending(path) == 2)
    first.kill()
    second = started(run(existing=True, obedient=False))
    api.create_configmap(namespace, "sentinel")
    assert told(second, "name", "origin", count=3) == [
        ("b", "initial"),
        ("c", "initial"),
        ("sentinel", "watch"),
    ]
    assert told(second, "name", "id")[0] == in_hand


def test_held_burst_and_once_marks_survive_a_kill(api, namespace, run, path):
    first = started(run(debounce="1h"))
    obj = api.create_configmap(namespace, "x", {"n": "0"})
    for n in "123":
        version = api.patch(obj, {"data": {"n": n}})["metadata"]["resourceVersion"]

    def burst_is_merged():
        (status,) = as_json(path, "journal", "status")
        return (status["positions"], status["pending"]) == ({namespace: version}, 1)

    wait_for(burst_is_merged)
    first.kill()
    assert told(first, "type", "first") == [("created", True)]
    second = started(run(debounce="100ms"))
    second.wait_for_stdout()
    api.create_configmap(namespace, "sentinel")
    assert told(second, "type", "old", "n", "first", count=2) == [
        ("modified", "0", "3", False),
        ("created", None, None, True),
    ]


@pytest.mark.parametrize(("store", "workers"), [("sqlite", 1), ("sqlite", 4), ("postgres", 4)])
def test_event_that_kills_the_process_is_a_dead_letter_and_its_neighbours_are_not(
    request, api, namespace, run, path, store, workers
):
    journal = request.getfixturevalue("postgres").url if store == "postgres" else path
    neighbours = [f"{letter}{n}" for letter in "az" for n in range(8)]
    for name in neighbours:
        api.create_configmap(namespace, name)
    api.create_configmap(namespace, "poison", {"do": "die"})
    # With one attempt, a neighbour that is blamed even once is a dead letter too.
    options = {"existing": True, "workers": workers, "max_attempts": 1, "delay": 0.02}
    lives = []
    # The first death is not counted: nobody can tell which event caused it.
    for _ in range(2):
        lives.append(run(journal, **options))
        assert lives[-1].wait() == -signal.SIGKILL
    lives.append(started(run(journal, **options)))
    wait_for(lambda: pending(journal) == 0)
    assert lives[-1].stop() == 0
    (letter,) = as_json(journal, "dead-letters", "list")
    assert (letter["name"], "the process died" in letter["reason"]) == ("poison", True)
    lines = [line for life in lives for line in told(life, "name", "id")]
    assert {name for name, _ in lines} == {"poison", *neighbours}
    assert [id for name, id in lines if name == "poison"] == [letter["id"]] * 2


def test_retry_does_not_clear_an_event_of_killing_the_process(api, namespace, run, path):
    api.create_configmap(namespace, "poison", {"do": "retry, then die"})
    for _ in range(3):
        assert run(path, existing=True, max_attempts=2).wait() == -signal.SIGKILL
    started(run(path, max_attempts=2))
    wait_for(lambda: as_json(path, "dead-letters", "list"))


def test_debounce_does_not_wipe_the_count_of_an_event_that_kills_the_process(api, namespace, run, path):
    obj = api.create_configmap(namespace, "poison")
    options = {"debounce": 0.3, "max_attempts": 1}
    life = started(run(path, **options))
    api.patch(obj, {"data": {"do": "die"}})
    assert life.wait() == run(path, **options).wait() == -signal.SIGKILL
    api.patch(obj, {"data": {"do": None}})
    # Long enough for the change above to join the burst, if it could.
    started(run(path, debounce=3600, max_attempts=1))
    wait_for(lambda: as_json(path, "dead-letters", "list"))
