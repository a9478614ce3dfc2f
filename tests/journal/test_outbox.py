"""Items go from one watcher's finished event to another's backlog, each step in one commit."""

from tests.support.journal_commands import as_json, command
from tests.support.journals import flush, rows, seen, watch
from watcher.journal.records import Finished
from watcher.model.notes import Notes
from watcher.model.outbox import Item, Outbox, Outgoing


def item(id, type="created", slot="rule:uid"):
    return Item("a/x", "uid", id, type, slot, b'{"id":"%s"}' % id.encode())


def send(journal, outbox, version, *items):
    (entry,) = watch(journal, seen("a/x", version))
    notes = Notes(journal.memos.read)
    notes.outgoing += (Outgoing(outbox, outbox.name, each) for each in items)
    journal.finish([Finished(entry)], notes=notes)


def test_items_commit_with_their_event_and_outlive_their_sender(durable):
    sender, outbox = durable.start(), Outbox("out")
    rung = []
    outbox.ring = lambda: rung.append(True)
    send(sender, outbox, 11, item("1"), item("2", "deleted"))
    flush(sender)
    assert rung
    assert durable.reopen(sender).recovered == []
    receiver, other = durable.start(name="out"), durable.start(name="other")
    assert other.store.outbox(10) == {}
    waiting = receiver.store.outbox(10)
    assert list(waiting.values()) == [item("1"), item("2", "deleted")]

    receiver.receive(list(waiting.values()), list(waiting))
    receiver = durable.reopen(receiver, name="out")
    assert receiver.store.outbox(10) == {}
    assert [receiver.bodies(entry) for entry in receiver.recovered] == [
        (b'{"id":"1"}', None),
        (b'{"id":"2"}', b'{"id":"1"}'),
    ]


def test_the_commands_see_what_a_stopped_receiver_has_not_taken(durable):
    durable.shut(durable.start(name="out"))
    sender, location = durable.start(), durable.location
    send(sender, Outbox("out"), 11, item("1"), item("2", "deleted"))
    flush(sender)
    (waiting,) = as_json(location, "pending", "list")
    assert [waiting[field] for field in ("watcher", "name", "type", "events")] == ["out", "x", "created", 2]
    assert 0 <= waiting["age"] < 60
    assert as_json(location, "pending", "show", "a/x")["object"] == {"id": "1"}
    assert "has not yet taken a/x" in command(location, "pending", "skip", "--all").err
    assert "2 pending events" in command(location, "journal", "reset", "out").out
    assert durable.start(name="out").store.outbox(10) == {}


def test_a_slot_is_filled_once_and_emptied_once_and_no_body_is_left(durable):
    receiver = durable.start(name="out")
    items = [item("0", "deleted"), item("1"), item("1"), item("c", "modified", ""), item("2", "deleted")]
    entries = receiver.receive(items[:2], []) + receiver.receive([*items[2:], items[-1]], [])
    assert [entry.version for entry in entries] == ["1", "c", "2"]
    receiver.finish([Finished(entry) for entry in entries])
    flush(receiver)
    assert (len(receiver), rows(durable)["bodies"]) == (0, [])
