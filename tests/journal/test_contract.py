"""What every journal does, whether in memory, in SQLite or in PostgreSQL."""

import time

import pytest

from tests.support.journals import STREAM, brief, bury, finish, flush, position, relist, seen, short, watch
from watcher import Namespaces
from watcher.journal.records import Finished


@pytest.mark.parametrize(("existing", "events"), [(False, []), (True, ["created a/x 1 initial"])])
def test_first_list_fills_the_index_and_gives_events_only_with_existing(place, existing, events):
    journal = place.open(existing=existing)
    assert brief(relist(journal, 10, seen("x", 1))) == events
    assert (position(journal), short(journal.keys())) == ("10", ["a/x"])
    assert (journal.newest("configmaps//a/x"), journal.newest("configmaps//a/y")) == (seen("x", 1).raw, None)


def test_each_change_is_an_event_with_the_state_before_it(place):
    journal = place.start()
    created, modified, deleted = seen("x", 11), seen("x", 12, data={"é": "\0"}), seen("x", 13, gone=True)
    entries = watch(journal, created, modified, modified, deleted)
    assert brief(entries) == ["created a/x 11 watch", "modified a/x 12 watch", "deleted a/x 13 watch"]
    assert (position(journal), len(journal)) == ("13", 0)
    bodies = [(created.raw, None), (modified.raw, created.raw), (deleted.raw, modified.raw)]
    for entry, expected in zip(entries, bodies, strict=True):
        assert journal.bodies(entry) == expected
        journal.finish([Finished(entry)])
        flush(journal)


def test_relist_gives_exactly_the_difference(place):
    journal = place.start(seen("same", 1), seen("changed", 2), seen("gone", 3), seen("again", 4))
    now = [seen("again", 14, uid="second"), seen("changed", 12), seen("new", 13), seen("same", 1)]
    entries = relist(journal, 20, *now)
    assert brief(entries) == [
        "deleted a/gone 3 relist",
        "deleted a/again 4 relist",
        "created a/again 14 relist",
        "modified a/changed 12 relist",
        "created a/new 13 relist",
    ]
    assert journal.bodies(entries[0])[0] == seen("gone", 3).raw
    assert relist(journal, 21, *now) == []


def test_unfinished_list_proves_no_deletion_and_leaves_no_position(place):
    journal = place.start(seen("x", 1), seen("y", 2), seen("z", 3))
    pending = journal.listed(STREAM, [seen("x", 11)], True, None)
    assert brief(pending) == ["modified a/x 11 relist"]
    journal = place.reopen(journal, pending)
    assert position(journal) is None
    assert journal.listed(STREAM, [seen("y", 2)], True, None) == []
    assert brief(journal.listed(STREAM, [seen("z", 3)], False, "20")) == ["deleted a/x 11 relist"]


def test_each_namespace_has_its_own_position_and_repair(place):
    both = {"namespaces": ("a", "b")}
    journal = place.start(seen("a/x", 1), subject=both)
    relist(journal, 11, seen("b/y", 2), namespace="b")
    journal = place.reopen(journal, subject=both)
    assert brief(relist(journal, 20)) == ["deleted a/x 1 relist"]
    assert (position(journal), position(journal, "b"), short(journal.keys())) == ("20", "11", ["b/y"])


def test_next_run_finds_the_backlog_index_and_position(place):
    journal = place.start(seen("x", 1))
    done, *pending = watch(journal, seen("x", 11), seen("x", 12), seen("y", 13))
    journal.finish([Finished(done)])
    pending[0].attempts, pending[0].crashes, pending[0].held = 3, 2, 1.5
    journal.store.update(pending[0])
    journal.watched(STREAM, [], "15")
    journal = place.reopen(journal, pending)
    first, second = journal.recovered
    assert [first.id_parts("w"), second.id_parts("w")] == [entry.id_parts("w") for entry in pending]
    assert (first.attempts, first.crashes, first.held) == (3, 2, 1.5)
    assert first.arrived == pytest.approx(pending[0].arrived, abs=5)
    assert (position(journal), journal.suspects) == ("15", set())
    (later,) = watch(journal, seen("y", 16))
    assert later.seq > second.seq
    assert journal.bodies(first) == (seen("x", 12).raw, seen("x", 11).raw)
    assert journal.bodies(later) == (seen("y", 16).raw, seen("y", 13).raw)


@pytest.mark.parametrize("existing", [False, True])
def test_existing_applies_only_to_the_first_start(place, existing):
    journal = place.reopen(place.start(seen("x", 1)), existing=existing)
    assert brief(relist(journal, 20, seen("x", 1), seen("y", 11))) == ["created a/y 11 relist"]


def test_first_start_that_failed_does_not_count(place):
    journal = place.open(existing=True)
    journal = place.reopen(journal, relist(journal, 10, seen("x", 1)), existing=True)
    assert (journal.started, journal.recovered, position(journal)) == (False, [], None)
    assert brief(relist(journal, 11, seen("x", 1))) == ["created a/x 1 initial"]


def test_merged_event_spans_the_changes_that_it_stands_for(place):
    journal = place.start(seen("x", 1))
    first, second, third = watch(journal, seen("x", 11), seen("x", 12), seen("x", 13))
    first.attempts = 1
    journal.merge(first, second)
    journal.merge(second, third)
    journal = place.reopen(journal, [third])
    (merged,) = journal.recovered
    assert journal.bodies(merged) == (seen("x", 13).raw, seen("x", 1).raw)
    assert merged.forced


def test_resync_skips_busy_objects_and_has_ids_of_its_own(place):
    journal = place.start(seen("x", 1), seen("busy", 2))
    rounds = [*journal.resync({"configmaps//a/busy"}), *journal.resync({"configmaps//a/busy"})]
    assert brief(rounds) == ["modified a/x 1 resync"] * 2
    assert rounds[0].id_parts("w") != rounds[1].id_parts("w")
    finish(journal, rounds)
    assert place.reopen(journal).newest("configmaps//a/x") == seen("x", 1).raw


def test_version_used_again_by_a_restored_server_has_another_id(place):
    journal = place.start(seen("x", 1))
    (before,) = watch(journal, seen("x", 11))
    journal.positions.rewound()
    relist(journal, 5, seen("x", 1))
    (after,) = watch(place.reopen(journal), seen("x", 11))
    assert before.id_parts("w") != after.id_parts("w")


def test_deletion_that_a_list_infers_has_another_id_than_the_exit_from_a_selector(place):
    journal = place.start(seen("x", 1))
    (left,) = watch(journal, seen("x", 11, gone=True))
    journal.entered([seen("x", 11)])
    (deleted,) = relist(journal, 20)
    assert left.id_parts("w") != deleted.id_parts("w")


@pytest.mark.parametrize("by_label", [False, True])
def test_object_that_two_lists_take_out_of_the_scope_unchanged_has_two_ids(place, by_label):
    if by_label:
        journal = place.start(seen("x", 1), namespace=Namespaces(selector="tier=gold"))
    else:
        journal = place.reopen(
            place.start(seen("x", 1)), subject={"label_selector": "a=b"}, adopt_journal=True
        )
    (first,) = relist(journal, 20)
    journal.entered([seen("x", 1)])
    if not by_label:
        journal = place.reopen(journal, subject={"label_selector": "a=c"}, adopt_journal=True)
    (second,) = relist(journal, 30)
    assert first.id_parts("w") != second.id_parts("w")


def test_namespaces_that_are_new_to_a_wide_stream_are_listed_and_the_others_resume(place):
    journal, wide = place.start(seen("x", 1)), "configmaps//"
    relist(journal, 10, seen("b/stale", 2), namespace="b")
    positions = journal.positions
    positions.arrange("configmaps", [STREAM])
    positions.arrange("configmaps", [wide])
    listed = journal.listed(wide, [seen("b/stale", 25)], True, "30", positions.next_unlisted(wide))
    assert (brief(listed), positions.get(wide)) == (["modified b/stale 25 relist"], "10")
    journal.watched(wide, [], "20")
    assert positions.news(wide, [seen("x", 21), seen("b/stale", 25)]) == [seen("x", 21)]
    journal.watched(wide, [], "30")
    assert positions.by_stream[wide].other_parts == ()


def test_marks_last_until_they_expire_or_their_object_goes(place):
    journal = place.start()
    x, y, x_again, y_gone = watch(
        journal, seen("x", 11), seen("y", 12), seen("x", 13), seen("y", 14, gone=True)
    )
    later = time.time() + 3600
    journal.finish([Finished(x)], {"always": None, "expired": 1.0})
    journal.finish([Finished(y)], {"always": None})
    flush(journal)
    journal.finish([Finished(x_again)], {"hourly": later})
    journal.finish([Finished(y_gone)])
    journal = place.reopen(journal)
    assert (journal.marks("uid-x"), journal.marks("uid-y")) == ({"always": None, "hourly": later}, {})


def test_dead_letter_is_counted_and_leaves_the_backlog(place):
    journal = place.start(seen("x", 1))
    letter = bury(journal, seen("x", 11))
    assert (letter.body, letter.old) == (seen("x", 11).raw, seen("x", 1).raw)
    journal = place.reopen(journal)
    assert (journal.store.dead_letters, journal.recovered, journal.replay()) == (1, [], [])


def test_version_used_again_by_a_restored_server_is_compared_by_content(place):
    respelt = seen("same", 2)
    respelt.raw += b" "
    journal = place.start(seen("x", 1, data={"n": "1"}), seen("same", 2))
    journal.positions.rewound()
    assert brief(relist(journal, 5, seen("x", 1, data={"n": "2"}), respelt)) == ["modified a/x 1 relist"]
