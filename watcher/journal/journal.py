"""Turns observations into events by comparing them with the index, and commits both with the position."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from watcher.journal.memos import Memos
from watcher.journal.once import OnceKeys
from watcher.journal.records import Batch, Entry, Finished, Known, Letter, Marks, Progress, Saved, Subject
from watcher.journal.store import Store
from watcher.model.clock import Clock
from watcher.model.errors import ConfigError, JournalTaken
from watcher.model.events import CREATED, DELETED, MODIFIED, EventType, Origin, decode, event_id, split_key
from watcher.model.logs import logger
from watcher.model.notes import Notes
from watcher.model.observations import Observation
from watcher.model.settings import ALL_NAMESPACES, Settings


class Journal:
    """One watcher's journal. Keys and versions are in memory; bodies are wherever the store keeps them.

    The methods that return new entries are for one thread at a time. The rest are safe from any thread,
    as long as one object's entries are handled by one thread and in order.
    """

    def __init__(self, store: Store, settings: Settings, subject: Subject, clock: Clock) -> None:
        self.store = store
        self._name = settings.name
        self._existing = settings.existing
        self._clock = clock
        if not settings.adopt_journal and (was := store.subject()):
            self._refuse(was, subject)
        saved = self._adopt(store.load(), subject)
        self._progress = saved.progress or Progress(subject)
        self._index = saved.objects
        self._once = OnceKeys(saved.marks)
        self.memos = Memos(saved.memos, clock)
        self._seqs = itertools.count(saved.entries[-1].seq + 1 if saved.entries else 1)
        self._never_listed = set() if self._progress.started else set(subject.namespaces)
        self._unseen: dict[str, set[str]] = {}
        self.recovered = saved.entries
        self.suspects = saved.suspects

    def _refuse(self, was: Subject, subject: Subject) -> None:
        if changes := ", ".join(
            f"{name} {_show(was, name)}, not {_show(subject, name)}"
            for name in subject.__struct_fields__
            if getattr(was, name) != getattr(subject, name)
        ):
            raise ConfigError(
                f"the journal of {self._name} was written for {changes}.\n"
                "Go back to that, use another name or journal, repair from it with adopt_journal=true, "
                "or start afresh with `watcher journal reset`."
            )

    def _adopt(self, saved: Saved, subject: Subject) -> Saved:
        if saved.progress is None:
            return saved
        if not saved.progress.started or saved.progress.subject.kind != subject.kind:
            if saved.progress.started:
                log = logger(watcher=self._name)
                log.warning("the kind has changed; starting afresh", dropped_events=len(saved.entries))
            self.store.clear()
            return Saved()
        if saved.progress.subject != subject:
            saved.progress = Progress(subject, {}, True, saved.progress.rewinds + 1)
        return saved

    @property
    def started(self) -> bool:
        return self._progress.started

    @property
    def subject(self) -> Subject:
        return self._progress.subject

    def position(self, namespace: str) -> str | None:
        return self._progress.positions.get(namespace)

    def mark_started(self) -> None:
        if not self.started:
            self._commit(Batch(progress=replace(self._progress, started=True)))

    def rewound(self) -> None:
        """Note that the server has gone back in time, so that it will use versions a second time."""
        self._progress = replace(self._progress, rewinds=self._progress.rewinds + 1)

    def watched(self, namespace: str, observations: Iterable[Observation], position: str) -> list[Entry]:
        batch = Batch(progress=self._at(namespace, position))
        self._compare(observations, "watch", batch)
        return self._commit(batch)

    def listed(
        self, namespace: str, page: Sequence[Observation], first: bool, version: str | None
    ) -> list[Entry]:
        """Take one page of a list. The last has the list's version, and shows what has been deleted."""
        if first:
            self._unseen[namespace] = {key for key in self.keys() if self._answers_for(namespace, key)}
        initial = namespace in self._never_listed
        origin: Origin = "initial" if initial else "relist"
        batch = Batch(progress=self._at(namespace, version))
        self._unseen[namespace].difference_update(seen.key for seen in page)
        if version is not None:
            for key in sorted(self._unseen[namespace] & self._index.keys()):
                self._vanish(key, self._index[key], origin, batch, version)
        self._compare(page, origin, batch)
        if initial and not self._existing:
            batch.released += (body for entry in batch.entries for body in entry.owned())
            batch.entries.clear()
        entries = self._commit(batch)
        if version is not None:
            del self._unseen[namespace]
            self._never_listed.discard(namespace)
        return entries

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
        batch, now = Batch(), self._clock.now()
        for key, salt in salted:
            if known := self._index.get(key):
                about = (next(self._seqs), key, known.uid, known.version, MODIFIED, origin)
                batch.entries.append(
                    Entry(*about, known.body, known.body, known.size, now, salt, forced=True)
                )
        return self._commit(batch) if batch.entries else []

    def replay(self) -> list[Entry]:
        """Turn the dead letters whose replay was asked for into events again."""
        batch, now = Batch(), self._clock.now()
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

    def _answers_for(self, namespace: str, key: str) -> bool:
        """Whether a list of this namespace that lacks the key proves the object gone from our view."""
        if namespace == ALL_NAMESPACES:
            return True
        home, watched = split_key(key)[0], self._progress.subject.namespaces
        # An adopted journal may hold objects from namespaces that are no longer watched.
        return home == namespace or (namespace == watched[0] and home not in watched)

    def _at(self, namespace: str, position: str | None) -> Progress:
        return replace(self._progress, positions={**self._progress.positions, namespace: position})

    def _compare(self, observations: Iterable[Observation], origin: Origin, batch: Batch) -> None:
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
        raw = self.store.read(known.body) if self._progress.rewinds else None
        if raw is None or raw == seen.raw:
            return False
        try:
            # A list and a watch need not spell one object alike.
            return decode(raw) != decode(seen.raw)
        except (RecursionError, ValueError):
            return False

    def _vanish(self, key: str, known: Known, origin: Origin, batch: Batch, listed_at: str = "") -> None:
        batch.objects[key] = None
        # The last known version may be from before a rewind, and so come again for a real deletion.
        salt = self._salt() and f"{self._salt()}@{listed_at}"
        about = (next(self._seqs), key, known.uid, known.version, DELETED)
        batch.entries.append(
            Entry(*about, origin, known.body, known.body, known.size, self._clock.now(), salt)
        )

    def _salt(self) -> str:
        return str(self._progress.rewinds or "")

    def _commit(self, batch: Batch) -> list[Entry]:
        self.store.commit(batch)
        for key, known in batch.objects.items():
            if known is None:
                self._index.pop(key, None)
            else:
                self._index[key] = known
        self._progress = batch.progress or self._progress
        return batch.entries

    def snapshot(self, pending: Iterable[Entry]) -> Saved:
        entries = sorted(pending, key=lambda entry: entry.seq)
        return Saved(self._progress, self._index, entries, self._once.by_uid, self.memos.by_uid)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def keys(self) -> Iterator[str]:
        return iter(self._index.copy())

    def version(self, key: str) -> str | None:
        known = self._index.get(key)
        return known.version if known else None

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
        self, finished: Sequence[Finished], used: Marks | None = None, notes: Notes | None = None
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


def _show(subject: Subject, name: str) -> str:
    value = getattr(subject, name)
    if name == "namespaces":
        return ",".join(value) or "(all)"
    return str(value) or "(none)"
