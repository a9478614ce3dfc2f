"""A database that lacks our last commits is never written to, or read from, as if it had them."""

import pytest

from tests.support.journals import brief, position, query, relist, rows, seen, watch
from tests.support.waiting import TIMEOUT
from watcher.journal.sql import postgres as driver
from watcher.journal.sql.schema import WATCHER_TABLES
from watcher.model.errors import JournalRolledBack, JournalTaken, JournalUnavailable

TABLES = [f"watcher_{table}" for table in WATCHER_TABLES]


def back_up(place):
    """Return a function that puts the rows back as they are now."""
    query(place, *(f"CREATE TABLE old_{t} AS SELECT * FROM {t}" for t in [*TABLES, "watcher_names"]))
    columns = "epoch, progress"
    return lambda: query(
        place,
        f"UPDATE watcher_names SET ({columns}) = (SELECT {columns} FROM old_watcher_names)",
        *(f"DELETE FROM {table}" for table in TABLES),
        *(f"INSERT INTO {table} SELECT * FROM old_{table}" for table in TABLES),
    )


@pytest.mark.parametrize("restarted", [False, True])
def test_write_to_a_copy_that_lacks_a_commit_changes_nothing(durable, restarted):
    journal = durable.start()
    restore = back_up(durable)
    journal = durable.reopen(journal) if restarted else journal
    watch(journal, seen("x", 11))
    restore()
    before = rows(durable)
    with pytest.raises(JournalRolledBack, match="lacks the last commits of w"):
        watch(journal, seen("y", 12))
    durable.shut(journal)
    assert rows(durable) == before
    assert position(durable.open()) == "10"


def test_owners_with_one_epoch_on_either_side_of_a_failover_are_told_apart(durable):
    durable.shut(durable.start())
    restore = back_up(durable)
    former = durable.open()
    (entry,) = watch(former, seen("x", 11))
    restore()
    owner = durable.open(evict=True)
    watch(owner, seen("y", 12))
    watch(owner, seen("y", 13))
    former.store._bodies.close()
    # The number of its body now stands for another object.
    with pytest.raises(JournalTaken):
        former.bodies(entry)
    with pytest.raises(JournalTaken):
        watch(former, seen("z", 14))
    assert brief(watch(owner, seen("y", 15))) == ["modified a/y 15 watch"]


def test_body_that_the_copy_lacks_is_a_rollback(durable):
    journal = durable.start()
    restore = back_up(durable)
    (entry,) = watch(journal, seen("x", 11))
    restore()
    journal.store._bodies.close()
    with pytest.raises(JournalRolledBack):
        journal.bodies(entry)


@pytest.mark.parametrize("committed", [False, True])
def test_commit_without_an_answer_is_no_rollback(postgres, place_at, monkeypatch, committed):
    place, send, faults = place_at(postgres.url), driver.send, [JournalUnavailable("no answer")]
    journal = place.start(seen("x", 1))

    def lose_the_answer(connection, statements):
        if statements[-1][0] == "COMMIT" and len(statements) > 1 and faults:
            send(connection, statements if committed else statements[:-1])
            connection.close()
            raise faults.pop()
        return send(connection, statements)

    monkeypatch.setattr(driver, "send", lose_the_answer)
    watch(journal, seen("x", 11), seen("x", 12, gone=True))
    assert not faults
    assert brief(place.reopen(journal).recovered) == ["modified a/x 11 watch", "deleted a/x 12 watch"]


def test_watcher_with_nothing_to_write_notices_after_it_reconnects(postgres, place_at):
    place = place_at(postgres.url)
    journal = place.start()
    restore = back_up(place)
    relist(journal, 11)
    restore()
    postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
    assert place.woken.wait(TIMEOUT)
    with pytest.raises(JournalRolledBack):
        journal.replay()
