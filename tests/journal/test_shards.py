"""Shards in a PostgreSQL journal: taking them over, fencing, and `watcher journal reshard`."""

import signal
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.journal_commands import as_json, command
from tests.support.journals import (
    STREAM,
    brief,
    bury,
    finish,
    position,
    query,
    relist,
    rows,
    seen,
    short,
    watch,
)
from tests.support.waiting import wait_for
from watcher.journal.records import Finished
from watcher.journal.sql.database import escape
from watcher.model.errors import ConfigError, Interrupted, JournalRolledBack, JournalTaken
from watcher.model.events import event_id
from watcher.model.notes import Notes
from watcher.model.shards import UNSPLIT, Shards, shard_of

KILLED_BEFORE_THE_COMMIT = """
import os, signal, sys
from watcher.cli.app import main
from watcher.journal.sql.postgres import Postgres
query = Postgres.query

def query_and_die(database, sql, *values):
    found = query(database, sql, *values)
    if "SET shards" in sql:
        os.kill(os.getpid(), signal.SIGKILL)
    return found

Postgres.query = query_and_die
main(sys.argv[1:])
"""


@pytest.fixture
def place(postgres, place_at):
    return place_at(postgres.url)


def name_in(shard, count=4, nth=0):
    return [name for n in range(200) if shard_of(f"a/{(name := f'o{n}')}", count) == shard][nth]


A, B, C, D = map(name_in, range(4))


def take(place, *held, count=4, **options):
    return place.open(evict=True, shards=Shards(count, frozenset(held)), **options)


def start(place, *held, objects=(), version=10):
    journal = take(place, *held)
    relist(journal, version, *objects)
    journal.mark_started()
    return journal


def by_shard(journal):
    return {shard: version for (shard, _), version in journal.positions.parts(STREAM).items()}


def remember(journal, observation):
    """Handle a change, and leave a memo, a revisit and a `once` key."""
    (entry,) = watch(journal, observation)
    notes = Notes(journal.memos.read)
    notes.texts[entry.uid], notes.revisits[entry.uid] = f'{{"key":"{entry.key}"}}', 3600
    journal.finish([Finished(entry)], {"greeted": None}, notes)


def contents(*journals):
    return {
        "objects": {key: j.newest(key) for j in journals for key in j.keys()},  # noqa: SIM118
        "backlog": {event_id(e.id_parts("w")): j.bodies(e) for j in journals for e in j.recovered},
        "memos": {uid: (m.memo, m.revisit_id) for j in journals for uid, m in j.memos.by_uid.items()},
        "marks": {uid: marks for j in journals for uid, marks in j.snapshot(()).marks.items()},
    }


def test_postgres_puts_every_key_in_the_same_shard_as_python(postgres):
    keys = ["a/b", "node", "pods//a/b", "x.io//n", "a/100%", "a/nul\0", "a/crème", "a/line\nfeed", "a/q?"]
    for key in keys:
        condition = Shards(251, frozenset({shard_of(key, 251)})).condition()
        assert postgres.execute(f"SELECT {condition} FROM (SELECT %s AS key) t", escape(key)) == [(True,)]


def test_a_shard_moves_with_all_that_belongs_to_its_objects_and_no_more(place):
    first = start(place, 0, 1, 2, 3)
    for version, name in enumerate((A, B), 11):
        remember(first, seen(name, version))
    letters = [bury(first, seen(name, version)) for version, name in enumerate((C, D), 13)]
    running = watch(first, seen(A, 15), seen(B, 16, gone=True))
    first.store.begin(running, lambda most: ())
    assert command(place.location, "dead-letters", "replay", "--all").status == 0

    odd = take(place, 1, 3)
    assert (short(odd.keys()), position(odd)) == ([f"a/{D}"], "16")
    assert (brief(odd.recovered), odd.suspects) == ([f"deleted a/{B} 16 watch"], {running[1].seq})
    assert list(contents(odd)["memos"]) == list(contents(odd)["marks"]) == [f"uid-{B}"]
    assert [event_id(entry.id_parts("w")) for entry in odd.replay()] == [letters[1].id]

    even = take(place, 0, 2)
    assert (brief(even.recovered), even.suspects) == ([f"modified a/{A} 15 watch"], {running[0].seq})
    assert [event_id(entry.id_parts("w")) for entry in even.replay()] == [letters[0].id]
    assert len(rows(place)["holders"]) == 2
    assert {each["name"] for each in as_json(place.location, "pending", "list")} == {A, B, C, D}


def test_a_replica_that_has_lost_a_shard_changes_nothing_and_the_others_go_on(place):
    paused, other = start(place, 0, 1), start(place, 2, 3)
    backlog = watch(paused, seen(A, 11))
    take(place, 1)
    before = rows(place)
    finish(paused, backlog)
    with pytest.raises(JournalTaken, match="another process has taken w over"):
        watch(paused, seen(B, 12))
    place.shut(paused)
    assert rows(place) == before
    assert brief(watch(other, seen(C, 12))) == [f"created a/{C} 12 watch"]


@pytest.mark.parametrize("shards", [Shards(4, frozenset({0})), UNSPLIT])
def test_a_replica_that_wakes_on_its_way_to_a_takeover_takes_nothing_back(place, shards):
    holder = place.start(shards=shards)
    before = rows(place)
    with pytest.raises(Interrupted):
        place.open(evict=True, shards=shards, leads=False)
    assert rows(place) == before
    assert brief(watch(holder, seen(A, 11))) == [f"created a/{A} 11 watch"]


def test_a_replica_that_froze_in_mid_commit_does_not_hold_the_takeover_up(place, postgres):
    start(place, 0, 1)
    with closing(psycopg.connect(postgres.url)) as frozen:
        frozen.execute("UPDATE watcher_holders SET progress = NULL")
        assert position(take(place, 1)) == "10"
        with pytest.raises(psycopg.OperationalError):
            frozen.commit()


def test_a_database_that_has_lost_a_shards_commits_is_noticed(place):
    journal = start(place, 0)
    query(place, "UPDATE watcher_holders SET stamp = stamp - 1")
    with pytest.raises(JournalRolledBack):
        watch(journal, seen(A, 11))


def test_an_objects_events_stay_in_order_through_holders_that_numbered_at_the_same_time(place):
    one, two = start(place, 0), start(place, 1)
    watch(two, seen(B, 11))
    watch(one, seen(A, 12))
    watch(two, seen(B, 13))
    watch(take(place, 1), seen(B, 14))
    both = take(place, 0, 1)
    assert [(e.version, both.bodies(e)[0]) for e in both.recovered] == [
        (str(version), seen(name, version).raw) for version, name in enumerate((B, A, B, B), 11)
    ]


def test_shards_resume_from_the_lowest_position_and_each_skips_what_it_has_passed(place):
    start(place, 0, version=9)
    start(place, 1, version=20)
    stream = [seen(A, 11), seen(B, 12), seen(C, 13), seen(B, 20), seen(B, 21)]
    both = take(place, 0, 1)
    assert position(both) == "9"
    assert both.positions.news(STREAM, stream) == [stream[0], stream[4]]

    watch(both, stream[0])
    assert [position(take(place, shard)) for shard in (0, 1)] == ["11", "20"]
    both = take(place, 0, 1)
    watch(both, stream[4])
    assert both.positions.by_stream[STREAM].other_parts == ()


def test_a_shard_whose_first_start_was_killed_is_listed_afresh_beside_one_that_resumes(place):
    watch(start(place, 0), seen(A, 11))
    relist(take(place, 1, existing=True), 12, seen(B, 5))
    both = take(place, 0, 1, existing=True)
    unlisted = both.positions.next_unlisted(STREAM)
    assert (short(both.keys()), unlisted.shards.held, len(rows(place)["bodies"])) == ([f"a/{A}"], {1}, 1)
    assert brief(both.listed(STREAM, [seen(B, 5)], True, "30", unlisted)) == [f"created a/{B} 5 initial"]
    both.mark_started()
    assert [position(take(place, shard)) for shard in (0, 1)] == ["11", "30"]


def test_a_shard_whose_holder_never_saw_a_restore_is_listed_again(place):
    start(place, 0, version=5000)
    noticed = start(place, 1, version=5000)
    noticed.positions.rewound()
    relist(noticed, 300)
    both = take(place, 0, 1)
    assert by_shard(both) == {0: None, 1: "300"}


def test_a_rolling_update_adopts_each_shard_as_it_arrives(place):
    start(place, 0)
    start(place, 1)
    new = {"subject": {"label_selector": "a=b"}, "adopt_journal": True}
    updated = take(place, 0, **new)
    relist(updated, 20)
    both = take(place, 0, 1, **new)
    assert (by_shard(both), both.adopted_from.label_selector) == ({0: "20", 1: "10"}, "")
    assert both.positions.is_rescoped(STREAM)


def test_a_first_start_that_fails_leaves_nothing_behind(place):
    replicas = [take(place, 0), take(place, 1)]
    relist(replicas[0], 10, seen(A, 5))
    for replica in replicas:
        place.shut(replica)
    assert not any(rows(place).values())


@pytest.mark.parametrize(
    ("has", "wants", "cure"),
    [(0, 4, "reshard w 4"), (4, 8, "reshard w 8"), (4, 6, "with --shards 4"), (4, 0, "with --shards 4")],
)
def test_a_start_with_another_count_is_refused_and_disturbs_nobody(place, has, wants, cure):
    running = start(place, 0) if has else place.start()
    before = rows(place)
    with pytest.raises(ConfigError, match=cure):
        take(place, 0, count=wants) if wants else place.open(evict=True)
    assert rows(place) == before
    assert watch(running, seen(A, 11))


def test_reshard_to_4_and_16_keeps_everything_and_a_kill_in_the_middle_changes_nothing(place, python):
    journal = place.start()
    for n in range(24):
        remember(journal, seen(f"o{n}", 11 + n))
        bury(journal, seen(f"bad{n}", 40 + n))
    watch(journal, *(seen(f"o{n}", 70 + n, gone=n % 3 == 0) for n in range(24)))
    journal.watched("pods//a", [], "77")
    replicas = [place.reopen(journal)]
    kept, letters = contents(*replicas), as_json(place.location, "dead-letters", "list")
    assert {len(kept[part]) for part in ("backlog", "memos", "marks")} == {len(letters)} == {24}

    for count in (4, 16):
        for replica in replicas:
            place.shut(replica)
        before, words = rows(place), ["journal", "reshard", "w", str(count)]
        killed = python("-c", KILLED_BEFORE_THE_COMMIT, *words, "--journal", place.location)
        assert killed.wait() == -signal.SIGKILL
        wait_for(lambda: not as_json(place.location, "journal", "status")[0]["running"])
        assert rows(place) == before

        assert as_json(place.location, *words)[0]["shards"] == count
        replicas = [take(place, *range(first, count, 3), count=count) for first in range(3)]
        assert contents(*replicas) == kept
        assert sum(len(replica.recovered) for replica in replicas) == 24
        assert {(position(replica), position(replica, "pods//a")) for replica in replicas} == {("93", "77")}
        assert as_json(place.location, "dead-letters", "list") == letters


def test_reshard_keeps_the_position_of_a_shard_that_was_ahead(place):
    for replica in (start(place, 0), start(place, 1, version=20), take(place, 0, 1)):
        place.shut(replica)
    assert command(place.location, "journal", "reshard", "w", "8").status == 0
    assert by_shard(take(place, 0, 4, 5, count=8)) == {0: "10", 4: "10", 5: "20"}


def test_reshard_takes_a_migrated_journal_of_format_1(place, postgres):
    postgres.execute((Path(__file__).with_name("fixtures") / "format-1.sql").read_text())
    assert command(place.location, "journal", "migrate").status == 0
    assert command(place.location, "journal", "reshard", "orders", "2").status == 0
    assert [entry.seq for entry in take(place, 0, 1, count=2, name="orders").recovered] == [7, 8, 9]


def test_reshard_is_refused_with_the_cure_and_changes_nothing(place, path):
    def refusal(*words, journal=place.location):
        before, result = rows(place), command(journal, "journal", "reshard", *words)
        assert (result.status, rows(place)) == (2, before)
        return result.err

    place.shut(place.start(name=(trigger := "trigger/a/b/0a4e2f7c-1111-2222-3333-444455556666")))
    running = start(place, 0)
    assert "Stop all of its replicas" in refusal("w", "8")
    place.shut(running)
    assert "Take a multiple, such as 8" in refusal("w", "6")
    assert "Take a multiple, such as 8" in refusal("w", "2")
    assert "from 1 to 256" in refusal("w", "512")
    assert "no watcher named x" in refusal("x", "8")
    assert "runs whole on one replica" in refusal(trigger, "8")
    assert "--journal postgresql://" in refusal("w", "8", journal=path)
