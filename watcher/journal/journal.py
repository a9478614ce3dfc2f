"""Turns observations into events by comparing them with the index, and commits both with the position."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from watcher.journal.memos import Memos
from watcher.journal.once import OnceKeys
from watcher.journal.outbox import stage
from watcher.journal.positions import Positions
from watcher.journal.records import Commit, Entry, Finished, Known, Letter, Progress, Saved, Subject, UsedKeys
from watcher.journal.shard_positions import ShardPositions, Unlisted
from watcher.journal.store import Store
from watcher.model.errors import ConfigError, JournalTaken
from watcher.model.events import (
    CREATED,
    DELETED,
    MODIFIED,
    EventType,
    Origin,
    decode,
    event_id,
    split_resource,
)
from watcher.model.notes import Notes
from watcher.model.observations import Observation, Resource, is_before
from watcher.model.outbox import Item
from watcher.model.settings import Settings
from watcher.model.shards import Shards
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger


class _List(Struct):
    """A stream's list that is under way."""

    origin: Origin
    unseen: set[str]
    since: str | None
    """The position that the stream had before."""


class Journal:
    """One watcher's journal. Keys and versions are in memory; bodies are wherever the store keeps them.

    The methods that return new entries are for one thread at a time. The rest are safe from any thread,
    as long as one object's entries are handled by one thread and in order.

    With `shards`, it must be given only their objects.
    """

    def __init__(
        self, store: Store, settings: Settings, subject: Subject, clock: Clock, shards: Shards | None = None
    ) -> None:
        self.store = store
        self.shards = shards
        self._name = settings.name
        self._existing = settings.existing
        self._clock = clock
        self.abandoned: list[EventType] = []
        """The type of each event that became a dead letter because the kind was replaced."""
        if stored := store.progress():
            goes_back = stored.previous is not None and not stored.previous.differences(subject)
            is_chosen = settings.default_journal is not None
            self._refuse(stored.subject, subject, settings.adopt_journal or goes_back or is_chosen)
        saved = self._adopt(store.load(subject), subject)
        progress = saved.progress or Progress(subject)
        self.shard_positions = ShardPositions(progress, saved.positions, shards) if shards else None
        self._positions = self.shard_positions or Positions(progress, saved.positions)
        self.adopted_from = self.subject if self.subject.differences(subject) else saved.adopted_from
        if self.subject != subject:
            self._positions.adopt(subject)
        if settings.latest_only:
            # A resumed watch never says when it has caught up, so the hook could be given old states.
            self._positions.relist()
        self._follows_labels = bool(settings.namespace_filter and settings.namespace_filter.selector)
        self.bare_kind = self._positions.progress.bare_kind
        self.resources: dict[str, Resource] = {}
        """The kinds that have been watched since the start."""
        self._index = saved.objects
        self._by_resource: dict[str, set[str]] = {}
        """The keys that have a resource."""
        for key in self._index:
            self._file(key, True)
        self._once = OnceKeys(saved.marks)
        self.memos = Memos(saved.memos, clock)
        self._seqs = itertools.count(max([saved.first_seq, *(entry.seq + 1 for entry in saved.entries)]))
        self._lists: dict[str, _List] = {}
        self.recovered = saved.entries
        self.suspects = saved.suspects

    def _refuse(self, was: Subject, subject: Subject, adopt: bool = False) -> None:
        if self.shards and _is_replaced(was, subject):
            raise ConfigError(
                f"the journal of {self._name} was written for {was.kind}, and with shards it cannot start "
                f"afresh for {subject.kind} by itself.\nUse another name, or run `watcher journal reset`."
            )
        if adopt or not (differences := was.differences(subject)):
            return
        if "identity" in differences:
            raise ConfigError(
                f"the journal of {self._name} was written for another cluster at the address {was.server}.\n"
                "Give this cluster's watcher another name or journal. If this cluster has replaced that one, "
                "repair from the journal with adopt_journal=true, or start afresh with "
                "`watcher journal reset`."
            )
        raise ConfigError(
            f"the journal of {self._name} was written for {was.describe_differences(subject)}.\n"
            "Go back to that, use another name or journal, repair from it with adopt_journal=true, "
            "or start afresh with `watcher journal reset`."
        )

    def _adopt(self, saved: Saved, subject: Subject) -> Saved:
        if saved.progress is None:
            return saved
        was = saved.progress.subject
        if self.shards:
            # The store has cleared the shards that had not started, and the rest is other replicas'.
            self._refuse(was, subject, adopt=True)
        elif not saved.progress.started:
            self.store.clear()
            return Saved()
        elif _is_replaced(was, subject):
            self.store.clear(f"it was pending when the kind changed from {was.kind} to {subject.kind}")
            self.abandoned = [entry.type for entry in saved.entries]
            log = logger(watcher=self._name)
            (log.error if saved.entries else log.info)(
                "the kind has changed; starting afresh", dead_letters=len(saved.entries)
            )
            return Saved(Progress(subject, previous=saved.progress.before(subject)))
        return saved

    @property
    def started(self) -> bool:
        return self._positions.started

    @property
    def subject(self) -> Subject:
        return self._positions.progress.subject

    def mark_started(self) -> None:
        progress = self._positions.progress
        if not self.started or self._positions.changed or progress.fresh:
            self._commit(Commit(progress=replace(progress, started=True, fresh=())))

    def rewound(self) -> None:
        """Note that the server has gone back in time, so that it will use versions a second time."""
        self._positions.rewound()

    # Kinds and streams.

    def prefix(self, resource: str) -> str:
        """Return what `with_resource` puts before this kind's keys and streams."""
        return "" if resource == self.bare_kind else resource

    def resource_of(self, key_or_stream: str) -> str:
        return split_resource(key_or_stream)[0] or self.bare_kind

    def position(self, stream: str) -> str | None:
        return self._positions.get(stream)

    def streams(self) -> list[str]:
        return self._positions.streams()

    def arrange(self, resource: Resource, streams: Collection[str]) -> list[Entry]:
        """Let these be the streams of a kind."""
        self.resources[str(resource)] = resource
        self._positions.arrange(self.prefix(str(resource)), streams)
        return []

    def is_unswept(self, stream: str) -> bool:
        return stream in self._positions.progress.unswept

    def swept(self, stream: str) -> list[Entry]:
        self._positions.swept(stream)
        return []

    def keys_of(self, stream: str) -> set[str]:
        """Return the keys that a list of this stream answers for."""
        prefix, namespace = split_resource(stream)
        if prefix:
            keys = self._by_resource.get(prefix, set()).copy()
        else:
            keys = set(self._index.copy()).difference(*self._by_resource.copy().values())
        return {key for key in keys if key.startswith(f"{stream}/")} if namespace else keys

    def objects_by_resource(self) -> dict[str, int]:
        counts = {resource: len(keys) for resource, keys in self._by_resource.copy().items()}
        bare = {self.bare_kind: max(0, len(self) - sum(counts.values()))} if self.bare_kind else {}
        return counts | bare

    # New entries.

    def watched(self, stream: str, observations: Sequence[Observation], position: str) -> list[Entry]:
        batch = self._positions.moving(stream, position)
        if batch.progress and not (observations or batch.positions or self._positions.changed):
            self.store.move(batch.progress)
            self._positions.committed(batch)
            return []
        self._compare(observations, "watch", batch)
        return self._commit(batch)

    def listed(
        self,
        stream: str,
        page: Sequence[Observation],
        first: bool,
        version: str | None,
        only: Unlisted | None = None,
    ) -> list[Entry]:
        """Take one page of a list. The last has the list's version, and shows what has been deleted."""
        positions = self._positions
        if first and only:
            self._lists[stream] = _List(only.origin, set(filter(only.shards.has, self.keys_of(stream))), None)
        elif first:
            origin: Origin = "relist" if stream in positions else "scope" if self.started else "initial"
            since = self._lists[stream].since if stream in self._lists else None
            self._lists[stream] = _List(origin, self.keys_of(stream), positions.get(stream) or since)
        under_way = self._lists[stream]
        origin = "initial" if under_way.origin == "initial" else "relist"
        if version is None and (only or stream not in positions):
            batch = Commit(progress=positions.progress)
        elif version and only and self.shard_positions:
            batch = self.shard_positions.moving_some(stream, only.shards, version)
        else:
            batch = positions.moving(stream, version)
        under_way.unseen.difference_update(seen.key for seen in page)
        if version is not None:
            for key in sorted(under_way.unseen & self._index.keys()):
                self._vanish(key, self._index[key], origin, batch, version)
        self._compare(page, origin, batch)
        if origin == "initial":
            if not self._existing:
                batch.released += (body for entry in batch.entries for body in entry.owned())
                batch.entries.clear()
        elif under_way.origin == "scope":
            _as_scope(entry for entry in batch.entries if entry.type is CREATED)
        elif self._follows_labels or self.is_unswept(stream):
            # What the watch would have shown is newer than its position. The rest has entered the scope.
            created = (entry for entry in batch.entries if entry.type is CREATED)
            _as_scope(entry for entry in created if not is_before(under_way.since or "", entry.version))
        entries = self._commit(batch)
        if version is not None:
            del self._lists[stream]
            if not only:
                positions.swept(stream)
        return entries

    def entered(self, observations: Iterable[Observation]) -> list[Entry]:
        """Take objects as they were at their stream's position. Those that are not known have entered."""
        batch = Commit(progress=self._positions.progress)
        self._compare((seen for seen in observations if seen.key not in self._index), "scope", batch)
        _as_scope(batch.entries)
        return self._commit(batch) if batch.entries else []

    def left(self, keys: Iterable[str], gone: Iterable[str] = (), streams: Iterable[str] = ()) -> list[Entry]:
        """Take objects that have left the scope, objects that are gone, and streams that have ended."""
        self._positions.drop(streams)
        batch = Commit(progress=self._positions.progress)
        for key in filter(self._index.__contains__, keys):
            self._vanish(key, self._index[key], "scope", batch)
        _as_scope(batch.entries)
        for key in filter(self._index.__contains__, gone):
            self._vanish(key, self._index[key], "relist", batch)
        return self._commit(batch)

    def resync(self, busy: set[str]) -> list[Entry]:
        return self.show_again((key for key in self.keys() if key not in busy), "resync")

    def show_again(self, keys: Iterable[str], origin: Origin) -> list[Entry]:
        """Make a `modified` in which nothing has changed for each of these objects that still exists."""
        salt = os.urandom(8).hex()
        return self._again(((key, salt) for key in keys), origin)

    def revisit(self, due: Iterable[tuple[str, str, str]]) -> list[Entry]:
        """Take the key, the UID and the id of each revisit."""
        return self._again(((key, id) for key, uid, id in due if self._exists(key, uid)), "revisit")

    def _again(self, salted: Iterable[tuple[str, str]], origin: Origin) -> list[Entry]:
        batch, now = Commit(), self._clock.now()
        for key, salt in salted:
            if known := self._index.get(key):
                about = (next(self._seqs), key, known.uid, known.version, MODIFIED, origin)
                batch.entries.append(
                    Entry(*about, known.body, known.body, known.size, now, salt, forced=True)
                )
        return self._commit(batch) if batch.entries else []

    def receive(self, items: Sequence[Item], rows: Sequence[int]) -> list[Entry]:
        """Make events of an outbox's items, and remove these rows of its table in the same commit."""
        batch = stage(items, self._index, self.store, self._seqs, self._clock.now())
        batch.received = rows
        return self._commit(batch)

    def replay(self) -> list[Entry]:
        """Turn the dead letters whose replay was asked for into events again."""
        batch, now = Commit(), self._clock.now()
        for letter, may_go in self.store.replays():
            if not may_go:
                logger(watcher=self._name).warning("replay skipped: the object has changed", id=letter.id)
                batch.declined.append(letter.id)
                continue
            body = self.store.keep(letter.body, batch)
            old = None if letter.old is None else self.store.keep(letter.old, batch)
            about = (next(self._seqs), letter.key, letter.uid, letter.version, EventType(letter.type))
            batch.entries.append(
                Entry(*about, "replay", body, old, len(letter.body), now, letter.salt, forced=True)
            )
            batch.revived.append(letter.id)
        return self._commit(batch) if batch.revived or batch.declined else []

    def _compare(self, observations: Iterable[Observation], origin: Origin, batch: Commit) -> None:
        staged, now, salt = batch.objects, self._clock.now(), self._salt()
        for seen in observations:
            key = seen.key
            known = staged[key] if key in staged else self._index.get(key)
            if known is not None and known.uid != seen.uid:
                self._vanish(key, known, origin, batch)
                known = None
            if known is None:
                change, uid, old = CREATED, seen.uid, None
            elif known.version == seen.version and not seen.gone and not self._reused(known, seen):
                continue
            else:
                change, uid, old = MODIFIED, known.uid, known.body
            body, size = self.store.keep(seen.raw, batch), len(seen.raw)
            if seen.gone:
                change, staged[key] = DELETED, None
            else:
                staged[key] = Known(uid, seen.version, body, size)
            batch.entries.append(
                Entry(next(self._seqs), key, uid, seen.version, change, origin, body, old, size, now, salt)
            )

    def _reused(self, known: Known, seen: Observation) -> bool:
        """Whether a version that we know now stands for another state, after a restore or an adoption."""
        raw = self.store.read(known.body) if self._positions.progress.rewinds else None
        if raw is None or raw == seen.raw:
            return False
        try:
            # A list and a watch need not spell one object alike, and two versions of a kind never do.
            before, now = decode(raw), decode(seen.raw)
            return before != now and before.get("apiVersion") == now.get("apiVersion")
        except (RecursionError, ValueError):
            return False

    def _vanish(self, key: str, known: Known, origin: Origin, batch: Commit, listed_at: str = "") -> None:
        batch.objects[key] = None
        # The last known version may be from before a rewind, and so come again for a real deletion.
        salt = self._salt() and f"{self._salt()}@{listed_at}"
        about = (next(self._seqs), key, known.uid, known.version, DELETED)
        batch.entries.append(
            Entry(*about, origin, known.body, known.body, known.size, self._clock.now(), salt)
        )

    def _salt(self) -> str:
        return str(self._positions.progress.rewinds or "")

    def _commit(self, batch: Commit) -> list[Entry]:
        if self._positions.changed:
            self._positions.complete(batch)
        self.store.commit(batch)
        for key, known in batch.objects.items():
            if known is None:
                self._index.pop(key, None)
            else:
                self._index[key] = known
            if "//" in key:
                self._file(key, known is not None)
        self._positions.committed(batch)
        return batch.entries

    def _file(self, key: str, exists: bool) -> None:
        if resource := split_resource(key)[0]:
            keys = self._by_resource.setdefault(resource, set())
            (keys.add if exists else keys.discard)(key)

    def snapshot(self, pending: Iterable[Entry]) -> Saved:
        entries = sorted(pending, key=lambda entry: entry.seq)
        kept = (self._index, entries, self._once.by_uid, self.memos.by_uid)
        return Saved(self._positions.progress, *kept, positions=self._positions.rows)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def keys(self) -> Iterator[str]:
        return iter(self._index.copy())

    def version(self, key: str) -> str | None:
        known = self._index.get(key)
        return known.version if known else None

    def uid(self, key: str) -> str | None:
        known = self._index.get(key)
        return known.uid if known else None

    def newest(self, key: str) -> bytes | None:
        while known := self._index.get(key):
            if (raw := self.store.read(known.body)) is not None:
                return raw
            if self._index.get(key) is known:
                raise self._taken()
        return None

    def bodies(self, entry: Entry) -> tuple[bytes, bytes | None]:
        """Return the entry's object, and the state before it."""
        raw = self.store.read(entry.body)
        old = None if entry.old is None else self.store.read(entry.old)
        if raw is None or (old is None and entry.old is not None):
            raise self._taken()
        return raw, old

    def _taken(self) -> JournalTaken:
        return JournalTaken(f"another process has changed the journal of {self._name}")

    def marks(self, uid: str) -> Mapping[str, float | None]:
        """Return an object's `once` keys, not a copy. Some may have expired."""
        return self._once.by_uid.get(uid, {})

    def finish(
        self, finished: Sequence[Finished], used: UsedKeys | None = None, notes: Notes | None = None
    ) -> None:
        """Mark entries done together, with their hook's `once` keys and notes."""
        for done in finished:
            entry = done.entry
            # Nothing would ever remove what is kept for an object that has gone.
            lives = entry.origin != "replay" or self._exists(entry.key, entry.uid)
            if entry.type is DELETED:
                done.marks = {} if self._once.forget(entry.uid) else None
            elif used and lives:
                done.marks = self._once.use(entry.uid, used, self._clock.wall())
            if notes or self.memos.by_uid:
                done.remembered = self.memos.finish(
                    entry, done.outcome != "filtered", notes if lives else None
                )
        if notes:
            finished[-1].outgoing = notes.outgoing
        self.store.finish(finished)

    def _exists(self, key: str, uid: str) -> bool:
        known = self._index.get(key)
        return known is not None and known.uid == uid

    def letter(self, entry: Entry, reason: str) -> Letter:
        about = (
            entry.key,
            entry.uid,
            entry.version,
            entry.type.value,
            entry.origin,
            entry.salt,
            entry.attempts,
        )
        return Letter(
            event_id(entry.id_parts(self._name)), *about, reason, self._clock.wall(), *self.bodies(entry)
        )

    def merge(self, earlier: Entry, later: Entry) -> None:
        """Let an object's next entry stand for a `modified` one before it too."""
        between, later.old = later.old, earlier.old
        # The filter could otherwise drop a change that a hook has begun on and failed to finish.
        later.forced |= earlier.forced or earlier.attempts > 0
        later.held = earlier.held
        unused = [] if between is None or between in (later.old, later.body) else [between]
        self.store.update(later, earlier.seq, unused)


def _is_replaced(was: Subject, subject: Subject) -> bool:
    return was.kind != subject.kind and was.has_one_kind and subject.has_one_kind


def _as_scope(entries: Iterable[Entry]) -> None:
    """An object can enter and leave many times at one version, and each time needs an id of its own."""
    salt = os.urandom(8).hex()
    for entry in entries:
        entry.origin, entry.salt = "scope", salt
