"""What SQLite and PostgreSQL both add to the contract."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.journals import (
    STREAM,
    brief,
    bury,
    finish,
    flush,
    position,
    query,
    relist,
    rows,
    seen,
    short,
    watch,
)
from tests.support.waiting import wait_for
from watcher.journal.admin.admin import Admin
from watcher.journal.records import Finished
from watcher.journal.sql.shared_database import opener
from watcher.model.errors import ConfigError, JournalTaken, JournalUnavailable

TABLES = ("names", "bodies", "objects", "events", "marks", "letters")


def replay(place, journal, force=False):
    with Admin(place.location) as admin:
        admin.replay(admin.letters(), force)
    journal = place.reopen(journal)
    return journal, journal.replay()


def test_events_index_and_position_commit_together_or_not_at_all(durable):
    journal = durable.start(seen("x", 1))
    durable.shut(journal)
    query(durable, "CREATE UNIQUE INDEX one_event_each ON watcher_events (key)")
    journal = durable.open()
    durable.stop.set()
    with pytest.raises(Exception, match="stopping") as raised:
        watch(journal, seen("x", 11), seen("x", 12))
    assert isinstance(raised.value.__context__, JournalUnavailable)
    journal = durable.reopen(journal)
    assert (position(journal), journal.newest("configmaps//a/x"), journal.recovered) == (
        "10",
        seen("x", 1).raw,
        [],
    )


def test_finished_event_is_recorded_with_no_further_change(durable):
    journal = durable.start()
    finish(journal, watch(journal, seen("x", 11)))
    with Admin(durable.location) as admin:
        wait_for(lambda: admin.summaries()[0].pending == 0)


def test_former_owner_commits_nothing(durable):
    former = durable.start()
    (pending,) = watch(former, seen("x", 11))
    owner = durable.open(evict=True)
    former.finish([Finished(pending)])
    with pytest.raises(JournalTaken):
        watch(former, seen("y", 12))
    durable.shut(former)
    owner = durable.reopen(owner)
    assert (brief(owner.recovered), position(owner)) == (["created a/x 11 watch"], "11")


def test_nothing_is_left_of_objects_that_have_gone(durable):
    journal = durable.start(seen("x", 1), seen("y", 2), seen("z", 3))
    bury(journal, seen("z", 11))
    entries = [*journal.resync(set()), *watch(journal, seen("x", 12), seen("x", 13), seen("y", 14))]
    journal.merge(entries.pop(3), entries[3])
    entries += watch(journal, seen("y", 15, gone=True))
    entries += relist(journal, 20, seen("z", 16, uid="second"))
    for entry in entries:
        journal.finish([Finished(entry)], {"mark": None})
    journal, (replayed,) = replay(durable, journal, force=True)
    journal.finish([Finished(replayed)], {"mark": None})
    finish(journal, relist(journal, 21))
    durable.shut(journal)
    assert [table for table, content in rows(durable).items() if content] == ["names", "holders", "positions"]


def test_names_share_a_journal_and_nothing_else(durable):
    names = [f"watcher {n}" for n in range(20)]
    for n, name in enumerate(names):
        journal = durable.start(seen("x", 1), name=name)
        watch(journal, seen("x", 11 + n))
        durable.shut(journal)
    with Admin(durable.location) as admin:
        admin.reset(names[0])
    journals = [durable.open(name) for name in names]
    assert (journals[0].started, len(journals[0])) == (False, 0)
    for n, journal in enumerate(journals[1:], 1):
        assert position(journal) == str(11 + n)
        assert [*map(journal.bodies, journal.recovered)] == [(seen("x", 11 + n).raw, seen("x", 1).raw)]


def test_name_is_refused_while_in_use_and_free_afterwards(durable):
    journal = durable.start()
    with pytest.raises(ConfigError, match=r"w is in use .*\nStop that one"):
        durable.open()
    watch(journal, seen("x", 11))
    assert position(durable.reopen(journal)) == "11"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE watcher_format SET version = 99", r"has format 99.*\nUpgrade"),
        ("DELETE FROM watcher_format", r"corrupt.*\nRestore"),
        ("UPDATE watcher_holders SET running = '{'", r"corrupt.\nRestore"),
        ("ALTER TABLE watcher_events DROP COLUMN due", r"corrupt.\nRestore"),
        ("UPDATE watcher_names SET progress = '{'", r"corrupt.\nRestore"),
        ("UPDATE watcher_events SET type = 'mended'", r"corrupt.\nRestore"),
        ("DELETE FROM watcher_bodies WHERE id = (SELECT min(id) FROM watcher_bodies)", r"corrupt.\nRestore"),
    ],
)
def test_newer_or_corrupt_rows_are_refused_and_left_as_they_are(durable, damage, message):
    journal = durable.start(seen("x", 1))
    watch(journal, seen("x", 11))
    durable.shut(journal)
    everything = [f"SELECT * FROM watcher_{table}" for table in TABLES]
    with closing(opener(durable.location)(durable.location, False)) as database:
        database.query(damage)
        before = [*map(database.query, everything)]
        with pytest.raises(ConfigError, match=message):
            durable.open()
        assert [*map(database.query, everything)] == before


def test_journal_written_for_something_else_is_refused_and_left_as_it_is(durable):
    durable.shut(durable.start(seen("x", 1)))
    before = rows(durable)
    for field, value, shown in [
        ("server", "https://127.0.0.1:1", "https://127.0.0.1:6443, not https://127.0.0.1:1"),
        ("kind", "pods", "configmaps, not pods"),
        ("namespaces", ("",), "a, not (all)"),
        ("label_selector", "app=x", "(none), not app=x"),
        ("field_selector", "metadata.name=x", "(none), not metadata.name=x"),
        ("metadata_only", True, "False, not True"),
    ]:
        with pytest.raises(ConfigError, match=r"adopt_journal.*journal reset") as raised:
            durable.open(subject={field: value})
        assert f"written for {field} {shown}." in str(raised.value)
    assert rows(durable) == before


def test_adopted_journal_keeps_its_backlog_and_repairs_from_what_it_knew(durable):
    journal = durable.start(seen("a/x", 1))
    watch(journal, seen("a/x", 11))
    moved = {"namespaces": ("b",)}
    journal = durable.reopen(journal, subject=moved, adopt_journal=True)
    assert (brief(journal.recovered), position(journal, "b")) == (["modified a/x 11 watch"], None)
    repair = relist(journal, 20, seen("b/y", 2), namespace="b")
    assert brief(repair + journal.left(["configmaps//a/x"])) == [
        "created b/y 2 scope",
        "deleted a/x 11 scope",
    ]
    assert position(durable.reopen(journal, subject=moved), "b") == "20"


def test_adopted_journal_of_metadata_alone_gains_whole_objects(durable):
    journal = durable.start(seen("x", 1), subject={"metadata_only": True})
    journal = durable.reopen(journal, adopt_journal=True)
    whole = seen("x", 1, data={"key": "value"})
    assert brief(relist(journal, 20, whole)) == ["modified a/x 1 relist"]
    assert relist(journal, 21, whole) == []
    assert journal.newest("configmaps//a/x") == whole.raw


def test_adopted_journal_of_another_kind_keeps_its_backlog_and_forgets_the_old_objects(durable):
    journal = durable.start(seen("x", 1), seen("y", 2))
    bury(journal, seen("x", 11))
    watch(journal, seen("x", 12), seen("x", 13, gone=True))
    journal = durable.reopen(journal, subject={"kind": "pods"}, adopt_journal=True)
    assert brief(journal.recovered) == ["modified a/x 12 watch", "deleted a/x 13 watch"]
    assert brief(journal.mark_started()) == ["deleted a/y 2 replaced"]
    assert (len(journal), position(journal), journal.store.dead_letters) == (0, None, 1)
    assert journal.bodies(journal.recovered[0]) == (seen("x", 12).raw, seen("x", 11).raw)


def test_start_with_another_kind_that_fails_leaves_the_position_and_the_index(durable):
    journal = durable.reopen(durable.start(seen("x", 1)), subject={"kind": "pods"}, adopt_journal=True)
    journal.listed("pods//a", [], True, "20")
    journal = durable.reopen(journal)
    assert (journal.mark_started(), position(journal), short(journal.keys())) == ([], "10", ["a/x"])


def test_retired_name_keeps_only_dead_letters_until_it_passes_them_on(durable):
    journal, idle = durable.start(seen("x", 1), name="old"), durable.start(seen("x", 1), name="idle")
    entries = watch(journal, seen("x", 11), seen("100%", 12), seen("x", 13, gone=True))
    ids = [journal.letter(entry, "").id for entry in entries]
    durable.shut(journal)
    durable.shut(idle)
    with Admin(durable.location) as admin:
        assert [admin.retire(name, "gone") for name in ("old", "old", "idle")] == [(3, 3), (0, 3), (0, 0)]
        (left,) = admin.summaries()
        assert (left.name, left.retired, left.objects, left.pending) == ("old", True, 0, 0)
        assert [filed.letter.id for filed in admin.letters()] == ids

        heir = durable.start(seen("100%", 12), name="new")
        assert (admin.pass_letters("old", "new"), admin.names()) == (3, ["new"])
        admin.replay(admin.letters(), force=False)
    replayed = ["modified a/x 11 replay", "created a/100% 12 replay", "deleted a/x 13 replay"]
    assert brief(heir.replay()) == replayed


def test_replayed_letter_is_an_event_with_its_old_id_until_it_is_done(durable):
    journal = durable.start(seen("x", 1))
    letter = bury(journal, seen("x", 11))
    journal, _ = replay(durable, journal)
    journal = durable.reopen(journal)
    (entry,) = journal.recovered
    again = journal.letter(entry, "")
    assert (again.id, again.origin, again.body, again.old) == (letter.id, "replay", letter.body, letter.old)
    assert (journal.store.dead_letters, journal.replay()) == (0, [])
    journal.finish([Finished(entry)])
    flush(journal)
    assert journal.newest("configmaps//a/x") == letter.body


def test_letter_whose_object_changes_after_its_replay_is_asked_for_is_kept(durable):
    journal = durable.start()
    bury(journal, seen("x", 11))
    watch(journal, seen("x", 12))
    assert replay(durable, journal)[1] == []
    with Admin(durable.location) as admin:
        assert [(filed.outdated, filed.replaying) for filed in admin.letters()] == [(True, False)]


def test_many_letters_are_replayed_oldest_first(durable):
    journal = durable.start()
    entries = watch(journal, *(seen(f"x{n}", 11 + n) for n in range(150)))
    for entry in entries:
        journal.finish([Finished(entry, "dead_letter", journal.letter(entry, "no good"))])
    flush(journal)
    journal, first = replay(durable, journal)
    assert [entry.key for entry in first + journal.replay()] == [entry.key for entry in entries]


@pytest.mark.parametrize("name", ["nul\0, %00 and %25", random.Random(0).randbytes(5000).hex()], ids=len)
def test_any_name_that_a_role_may_have_is_kept(durable, name):
    twin = f"{name}2"
    journal = durable.start(seen(name, 1, uid="first"), seen(twin, 2, uid="second"))
    bury(journal, seen(name, 11, uid="first"))
    watch(journal, seen(twin, 12, uid="second", gone=True))
    with Admin(durable.location) as admin:
        assert [(each.letter.key, each.outdated) for each in admin.letters()] == [(seen(name, 1).key, False)]
    journal, replayed = replay(durable, journal)
    assert short(journal.keys()) == [f"a/{name}"]
    assert short(entry.key for entry in journal.recovered + replayed) == [f"a/{twin}", f"a/{name}"]


def test_reading_an_object_while_its_first_list_begins_anew_is_no_sign_of_another_process(durable):
    journal, key = durable.open(), seen("x", 1).key

    def begin(version):
        return journal.listed(STREAM, [seen("x", version)], True, None)

    begin(1)
    with ThreadPoolExecutor(1) as pool:
        lists = pool.submit(lambda: [begin(version) for version in range(2, 150)])
        while not lists.done():
            assert journal.newest(key)
    assert len(lists.result()) == 148
