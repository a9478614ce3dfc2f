"""The connection and the thread that a process's watchers share: their failures, and fork()."""

import os
import signal
import threading
import time

import pytest

from tests.support.journal_commands import as_json
from tests.support.journals import STREAM, brief, finish, position, seen, watch
from tests.support.waiting import TIMEOUT, wait_for
from watcher.journal.sql.fence import depose
from watcher.journal.sql.shared_database import SharedDatabase
from watcher.model.errors import JournalTaken

FORKING = """
import os, sys, threading
from tests.support.journals import Place, finish, seen, watch
from tests.support.waiting import wait_for
from watcher.journal.admin.admin import Admin
from watcher.model.errors import ConfigError, JournalTaken

def flushed(name):
    with Admin(sys.argv[1]) as admin:
        wait_for(lambda: not any(s.pending for s in admin.summaries() if s.name == name))

inherited = Place(sys.argv[1])
parent = inherited.start(name="parent")
(reading, writing), parent_pid = os.pipe(), os.getpid()
if not (pid := os.fork()):
    place = Place(sys.argv[1])
    child = place.start(name="child")
    finish(child, watch(child, seen("x", 11)))
    flushed("child")
    for refused, call in (
        (ConfigError, lambda: place.open("parent")),
        (JournalTaken, lambda: watch(parent, seen("stray", 11))),
    ):
        try:
            call()
        except refused:
            continue
        os._exit(3)
    inherited.close()
    if sys.argv[2] == "child exits":
        place.close()
        sys.exit()
    os.write(writing, b".")
    wait_for(lambda: os.getppid() != parent_pid)
    watch(child, seen("late", 12))
    print("child", os.getpid(), flush=True)
    threading.Event().wait(60)
    os._exit(0)
os.close(writing)
os.read(reading, 1)
if sys.argv[2] == "child exits":
    assert os.waitpid(pid, 0)[1] == 0
    finish(parent, watch(parent, seen("y", 12)))
    flushed("parent")
    print("parent goes on", flush=True)
    threading.Event().wait()
elif sys.argv[2] == "parent stops":
    inherited.close()
os._exit(0)
"""


def running(place):
    return [status["name"] for status in as_json(place.location, "journal", "status") if status["running"]]


def fail(*arguments):
    raise RuntimeError("a slip of ours")


@pytest.mark.parametrize("method", ["flush", "polled"])
def test_exception_in_the_thread_fails_its_watcher_and_no_other(durable, monkeypatch, method):
    broken, sound = durable.start(name="broken"), durable.start(name="sound")
    monkeypatch.setattr(broken.store, method, fail)
    broken.store.dead_letters = 1
    broken.store._shared.flush_soon(broken.store)
    assert durable.woken.wait(TIMEOUT)
    watch(broken, seen("x", 11))
    assert "RuntimeError: a slip of ours" in broken.store.error
    with pytest.raises(RuntimeError, match="a slip of ours"):
        broken.replay()
    finish(sound, watch(sound, seen("x", 11)))
    wait_for(lambda: as_json(durable.location, "journal", "status")[1]["pending"] == 0)
    assert (sound.store.error, sound.replay()) == (None, [])


def test_exception_in_the_poll_fails_every_watcher(place_at, path, monkeypatch):
    place = place_at(path)
    journals = [place.start(name=name) for name in "ab"]
    monkeypatch.setattr(SharedDatabase, "_poll", fail)
    wait_for(lambda: all("a slip of ours" in (journal.store.error or "") for journal in journals))


def test_what_a_commit_has_taken_along_needs_no_flush_of_its_own(durable, monkeypatch):
    monkeypatch.setattr("watcher.journal.sql.shared_database.FLUSH_DELAY", 3600)
    journal = durable.start()
    finish(journal, watch(journal, seen("x", 11)))
    before = time.monotonic()
    watch(journal, seen("y", 12))
    assert as_json(durable.location, "journal", "status")[0]["pending"] == 1
    ((_, due),) = journal.store._shared._due_times()
    assert due >= before + 3600


def test_journal_opens_after_its_thread_could_not_start(durable, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail)
        with pytest.raises(RuntimeError, match="a slip of ours"):
            durable.open()
    journal = durable.start()
    finish(journal, watch(journal, seen("x", 11)))
    wait_for(lambda: as_json(durable.location, "journal", "status")[0]["pending"] == 0)


def test_forked_child_has_its_own_connection_and_leaves_the_parent_alone(durable, python):
    process = python("-c", FORKING, durable.location, "child exits")
    process.wait_for_stdout("parent goes on")
    assert running(durable) == ["parent"]
    assert "paused" not in process.output


@pytest.mark.parametrize("ending", ["parent stops", "parent dies"])
def test_forked_child_loses_nothing_when_the_parent_ends_and_keeps_none_of_its_names(durable, python, ending):
    (line,) = python("-c", FORKING, durable.location, ending).wait_for_stdout("child")
    try:
        wait_for(lambda: running(durable) == ["child"])
    finally:
        os.kill(int(line.split()[1]), signal.SIGKILL)
    wait_for(lambda: not running(durable))
    assert brief(durable.open("child").recovered) == ["created a/late 12 watch"]


def stored_positions(journal):
    ask = journal.store._database.query
    return dict(ask("SELECT name, version FROM watcher_names JOIN watcher_positions ON watcher = id"))


def test_bookmarks_are_stored_soon_or_at_a_stop_and_never_over_a_later_position(durable):
    idle, busy, stopped = (durable.start(name=name) for name in ("idle", "busy", "stopped"))
    for journal in (busy, idle, stopped):
        journal.watched(STREAM, [], "20")
    watch(busy, seen("x", 21))
    durable.shut(stopped)
    wait_for(lambda: stored_positions(idle)["idle"] == "20")
    assert stored_positions(idle) == {"idle": "20", "busy": "21", "stopped": "20"}


def test_bookmark_of_a_watcher_that_was_taken_over_fails_it_and_no_other(durable):
    taken, sound = durable.start(name="taken"), durable.start(name="sound")
    depose(sound.store._database, "taken")
    for journal in (taken, sound):
        journal.watched(STREAM, [], "20")
    assert durable.woken.wait(TIMEOUT)
    with pytest.raises(JournalTaken):
        taken.replay()
    wait_for(lambda: stored_positions(sound) == {"taken": "10", "sound": "20"})


def test_bookmarks_of_several_kinds_take_no_commit_each(durable, monkeypatch):
    journal, commits = durable.start(subject={"kind": "configmaps,pods"}), []
    journal.listed("pods//a", [], True, "10")
    monkeypatch.setattr(journal.store, "commit", commits.append)
    for version in range(11, 111):
        journal.watched((STREAM, "pods//a")[version % 2], [], str(version))
    assert commits == []
    monkeypatch.undo()
    journal = durable.reopen(journal, subject={"kind": "configmaps,pods"})
    assert (position(journal), position(journal, "pods//a")) == ("110", "109")
