"""A SQLite journal whose files are deleted, replaced or emptied."""

import os
import shutil
from pathlib import Path

import pytest

from tests.journal.test_sqlite import OWNER, contents
from tests.support.journals import brief, seen, watch
from tests.support.script import captured_logs
from tests.support.waiting import wait_for
from watcher.model.errors import ConfigError, Interrupted


def replace_by_a_copy(path):
    shutil.copyfile(path, f"{path}.copy")
    os.replace(f"{path}.copy", path)


HARM = {
    "deleted": (os.unlink, "journal.db has been deleted"),
    "all deleted": (lambda path: [file.unlink() for file in path.parent.iterdir()], "has been deleted"),
    "replaced": (replace_by_a_copy, "journal.db has been replaced"),
    "emptied": (lambda path: os.truncate(path, 0), "cut to 0 bytes"),
    "wal deleted": (lambda path: os.unlink(f"{path}-wal"), "journal.db-wal has been deleted"),
}


def errors(logs):
    return [line["event"] for line in logs if line["log_level"] == "error"]


@pytest.fixture
def killed(python, path):
    process = python("-c", OWNER, path)
    process.wait_for_stdout("ready")
    process.kill()


@pytest.mark.parametrize(("harm", "message"), HARM.values(), ids=HARM)
def test_file_harmed_while_in_use_takes_no_commit_and_its_backlog_is_saved(place_at, path, harm, message):
    place = place_at(path)
    journal = place.start()
    pending = watch(journal, *(seen(f"x{n}", 11 + n) for n in range(30)))
    harm(path)
    place.stop.set()
    with pytest.raises(Interrupted):
        watch(journal, seen("late", 50))
    assert message in journal.store.error
    place.shut(journal)

    with pytest.raises(ConfigError, match=r"a copy was saved.\nTo go on from it"):
        place.open()
    Path(f"{path}-wal").unlink(missing_ok=True)
    os.replace(f"{path}-rescued", path)
    assert path.stat().st_mode & 0o777 == 0o600
    with captured_logs() as logs:
        assert brief(place.open().recovered) == brief(pending)
    assert errors(logs) == []


def test_idle_watcher_notices_a_missing_file_and_goes_on_when_it_is_back(place_at, path):
    journal = place_at(path).start()
    with captured_logs() as logs:
        path.rename(f"{path}.aside")
        wait_for(lambda: "has been deleted" in (journal.store.error or ""))
    assert errors(logs) == ["the journal's files were changed while in use"]
    os.rename(f"{path}.aside", path)
    assert brief(watch(journal, seen("x", 11))) == ["created a/x 11 watch"]
    assert (journal.store.error, Path(f"{path}-rescued").exists()) == (None, False)


def test_emptied_file_is_refused_before_its_wal_is_lost_too(place_at, path, killed):
    os.truncate(path, 0)
    before = contents(path)
    with pytest.raises(ConfigError, match="cut to 0 bytes"):
        place_at(path).open()
    assert contents(path) == before


@pytest.mark.parametrize(
    ("suffix", "message"), [("", "has been deleted"), ("-wal", "lacks its last commits")]
)
def test_start_says_once_that_a_file_was_lost(place_at, path, killed, suffix, message):
    os.unlink(f"{path}{suffix}")
    place = place_at(path)
    with captured_logs() as logs:
        place.reopen(place.start())
    assert [message in error for error in errors(logs)] == [True]


def test_start_says_that_the_file_is_an_earlier_copy(place_at, path):
    place = place_at(path)
    place.shut(place.start())
    backup = path.read_bytes()
    journal = place.open()
    watch(journal, seen("x", 11))
    place.shut(journal)
    path.write_bytes(backup)
    with captured_logs() as logs:
        place.open()
    assert ["lacks its last commits" in error for error in errors(logs)] == [True]


def test_start_after_a_kill_reports_no_loss(place_at, path, killed):
    with captured_logs() as logs:
        assert place_at(path).open().recovered
    assert errors(logs) == []
