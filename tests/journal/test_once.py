"""The keys of `once` cost only as much as there are of them."""

import pytest

from tests.support.journals import StillClock, finish, flush, rows, seen, watch
from watcher.journal.once import OnceKeys
from watcher.journal.records import Finished


class Counted(dict):
    looked_at = 0

    def items(self):
        self.looked_at += len(self)
        return super().items()


@pytest.mark.parametrize("lifetime", [None, 1, 64, 1023])
def test_keys_are_looked_at_a_few_times_each_and_expired_ones_do_not_pile_up(lifetime):
    marks, changes = Counted(), 0
    once = OnceKeys({"uid": marks})
    for now in range(1, 10_001):
        changes += len(once.use("uid", {str(now): lifetime and now + lifetime}, now))
        assert len(marks) <= 2 * (lifetime or now)
    assert once.by_uid["uid"] is marks
    assert max(marks.looked_at, changes) <= 3 * 10_000


@pytest.mark.parametrize(("events", "keys"), [(1, 200), (200, 1)])
def test_each_key_is_written_once(durable, monkeypatch, events, keys):
    journal, written = durable.start(), []
    insert = journal.store._database.insert

    def counting(table, values, on_conflict=""):
        written.extend(values if table == "watcher_marks" else ())
        insert(table, values, on_conflict)

    monkeypatch.setattr(journal.store._database, "insert", counting)
    for entry in watch(journal, *(seen("x", 11 + n) for n in range(events))):
        journal.finish([Finished(entry)], {f"{entry.seq}-{n}": None for n in range(keys)})
        flush(journal)
    assert len(written) == len(durable.reopen(journal).marks("uid-x")) == 200
    assert max(len(str(row)) for row in written) < 80


def test_expired_keys_leave_the_table_and_a_key_used_again_stays(durable):
    durable.clock = clock = StillClock()
    journal = durable.start()
    first, second = watch(journal, seen("x", 11), seen("x", 12))
    journal.finish([Finished(first)], {"gone": clock.wall() + 1, "again": clock.wall() + 1})
    flush(journal)
    clock.elapsed += 2
    journal.finish([Finished(second)], {"again": clock.wall() + 1})
    flush(journal)
    assert [row[-2:] for row in rows(durable)["marks"]] == [("again", clock.wall() + 1)]


def test_object_that_leaves_and_comes_back_within_one_write_has_only_its_new_keys(place):
    journal = place.start()
    first, second, left, back = watch(
        journal, seen("x", 11), seen("x", 12), seen("x", 13, gone=True), seen("x", 14)
    )
    journal.finish([Finished(first)], {"stored": None})
    flush(journal)
    journal.finish([Finished(second)], {"put off": None})
    finish(journal, [left])
    journal.finish([Finished(back)], {"new": None})
    assert place.reopen(journal).marks("uid-x") == {"new": None}


def test_any_text_can_be_a_key(durable):
    journal = durable.start()
    long = "".join(map(chr, range(0x4E00, 0x6E00)))
    used = {"": None, "nul\0 and %00": None, long: None, f"{long}2": float("inf")}
    journal.finish([Finished(watch(journal, seen("x", 11))[0])], used)
    assert durable.reopen(journal).marks("uid-x") == used
