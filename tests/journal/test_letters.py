"""Which dead letters a replay sends, and in which order."""

import pytest

from tests.support.journal_commands import as_json
from tests.support.journals import brief, bury, finish, flush, query, seen, watch
from watcher.journal.records import Finished


def replay(place, journal, *words):
    as_json(place.location, "dead-letters", "replay", *(words or ["--all"]))
    journal = place.reopen(journal)
    return journal, journal.replay()


def fail_again(journal, entry):
    journal.finish([Finished(entry, "dead_letter", journal.letter(entry, "no good"))])
    flush(journal)


def outdated(place):
    return [each["outdated"] for each in as_json(place.location, "dead-letters", "list")]


def test_all_letters_of_an_object_are_sent_in_order_also_after_one_has_failed_again(durable):
    journal = durable.start()
    created, *_ = [bury(journal, seen("x", 11 + n, gone=n == 2)) for n in range(3)]
    journal, (entry,) = replay(durable, journal, created.id)
    fail_again(journal, entry)
    assert brief(replay(durable, journal)[1]) == [
        "created a/x 11 replay",
        "modified a/x 12 replay",
        "deleted a/x 13 replay",
    ]


@pytest.mark.parametrize(("outcome", "stale"), [("handled", True), ("filtered", False)])
def test_letter_is_outdated_only_while_a_newer_event_is_pending_or_once_it_is_handled(
    durable, outcome, stale
):
    journal = durable.start()
    bury(journal, seen("x", 11))
    journal = durable.reopen(journal)
    (newer,) = watch(journal, seen("x", 12))
    assert outdated(durable) == [True]
    journal.finish([Finished(newer, outcome)])
    bury(journal, seen("x", 13))
    assert outdated(durable) == [stale, False]


def test_handled_replay_outdates_only_the_letters_before_it(durable):
    journal = durable.start()
    _, middle, _ = [bury(journal, seen("x", 11 + n)) for n in range(3)]
    journal, entries = replay(durable, journal, middle.id)
    assert outdated(durable) == [True, False]
    finish(journal, entries)
    flush(journal)
    assert outdated(durable) == [True, False]


def test_forced_replay_that_fails_again_is_still_outdated(durable):
    journal = durable.start()
    bury(journal, seen("x", 11))
    finish(journal, watch(journal, seen("x", 12)))
    journal, (entry,) = replay(durable, journal, "--all", "--force")
    fail_again(journal, entry)
    assert outdated(durable) == [True]


def test_letters_from_format_1_are_current_if_they_lead_to_the_newest_state(durable):
    journal = durable.start()
    bury(journal, seen("x", 11))
    finish(journal, watch(journal, seen("x", 12)))
    bury(journal, seen("x", 13))
    bury(journal, seen("x", 14))
    durable.shut(journal)
    query(durable, "UPDATE watcher_letters SET superseded = NULL")
    assert outdated(durable) == [True, False, False]
