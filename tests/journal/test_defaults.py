"""Choosing a default journal, in the cases that need no cluster."""

import os
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from watcher import ConfigError
from watcher.journal.admin import defaults
from watcher.journal.admin.admin import Admin
from watcher.journal.records import Subject
from watcher.model.identity import ClusterIdentity

SUBJECT = Subject("https://127.0.0.1:1", "pods", ("",), "", "", False)
OWNER = defaults.Owner("feed", SUBJECT)


@pytest.mark.parametrize(
    ("field", "one", "other", "is_same"),
    [
        ("label_selector", "x=1,y in (a,b),!z", "!z, y in (b, a), x==1", True),
        ("label_selector", "x=1", "x!=1", False),
        ("label_selector", "x=", "x", False),
        ("field_selector", "a.b=1,c!=2", "c!=2,a.b==1", True),
        ("field_selector", "a=1", "a!=1", False),
        ("field_selector", "a=x y", "a=xy", False),
        ("namespaces", ("selector=x=1,y=2",), ("selector=y==2, x=1",), True),
        ("namespaces", ("selector=x",), ("x",), False),
    ],
)
def test_scopes_are_compared_by_what_they_select(field, one, other, is_same):
    differences = replace(SUBJECT, **{field: one}).differences(replace(SUBJECT, **{field: other}))
    assert differences == ([] if is_same else [field])


def test_accounts_tell_clusters_apart_only_if_nothing_better_does():
    one, other = ClusterIdentity(account="1"), ClusterIdentity(account="2")
    assert one.contradicts(other)
    assert not replace(one, uid="u").contradicts(replace(other, uid="u"))
    assert not replace(one, authorities=("a",)).contradicts(replace(other, authorities=("a",)))


def test_resuming_writes_no_owner_file_and_so_needs_no_room(tmp_path):
    journal = defaults.choose(str(tmp_path), OWNER, adopt=False)
    os.utime(file := f"{journal.path}-owner", (0, 0))
    before = os.stat(file)
    defaults.keep(journal)
    assert (os.stat(file).st_ino, os.stat(file).st_mtime > 0) == (before.st_ino, True)


def test_journal_that_was_chosen_and_is_not_open_yet_is_not_removed(tmp_path, python):
    path = defaults.choose(str(tmp_path), OWNER, adopt=False).path
    assert python("-c", f"import {defaults.__name__} as d; d.remove_if_unused({path!r})").wait() == 0
    assert [each.path for each in defaults.default_journals(str(tmp_path))] == [path]


def test_fresh_start_beside_a_journal_that_cannot_be_read_is_refused(tmp_path):
    path = str(tmp_path / "earlier.db")
    defaults.keep(defaults.JournalFile(path, replace(OWNER, source="/elsewhere")))
    with Admin(path, create=True):
        pass
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE watcher_format SET version = 2")
    with pytest.raises(ConfigError, match=r"may have unfinished events(?s:.*)journal migrate"):
        defaults.choose(str(tmp_path), OWNER, adopt=False)
