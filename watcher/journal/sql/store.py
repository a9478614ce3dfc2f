"""One watcher's rows in a SQL journal."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from watcher.journal.outbox import read_outbox
from watcher.journal.records import Body, Commit, Entry, Finished, Letter, Progress, Saved, Subject
from watcher.journal.sql import schema
from watcher.journal.sql.bodies import MOST_PREFETCHED, Bodies
from watcher.journal.sql.database import Damaged
from watcher.journal.sql.disk import DiskWait
from watcher.journal.sql.fence import Fence
from watcher.journal.sql.letters import CurrentLetters, bury_backlog, next_replays
from watcher.journal.sql.rows import Rows
from watcher.journal.sql.running import RunningSet
from watcher.journal.sql.sealing import seal_rows
from watcher.journal.sql.shard_fence import ShardFence, check_shard_count, decode_progress
from watcher.journal.sql.shared_database import SharedDatabase
from watcher.journal.waiting import PendingAction, take_asks
from watcher.model.errors import Interrupted, JournalTaken, JournalUnavailable
from watcher.model.outbox import Item
from watcher.model.shards import EVERYTHING, Shards
from watcher.model.text import describe
from watcher.runtime.backoff import retrying
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger

T = TypeVar("T")

_REPLAY_AT_ONCE = 100
_LONGEST_PAUSE = 5.0


class SqlStore:
    """See Store. `wake` is called, on any thread, when `replays` has something to return or to raise.

    `may_run` says whether the Lease is still ours.
    """

    durable = True

    def __init__(
        self,
        location: str,
        name: str,
        evict: bool,
        stop: threading.Event,
        wake: Callable[[], None],
        clock: Clock,
        shards: Shards | None = None,
        may_run: Callable[[], bool] = lambda: True,
    ) -> None:
        self.dead_letters = 0
        self.written_at = 0.0
        self.location = location
        self._name = name
        self._shards = shards
        self._may_run = may_run
        self._ours = shards.condition() if shards else EVERYTHING
        self._stop = stop
        self._wake = wake
        self._clock = clock
        self._lock = threading.Lock()
        self._put_off: list[Commit] = []
        self._open: Commit | None = None
        self._moved: Progress | None = None
        """From `move`, until it or a later position is written."""
        self._lost: JournalTaken | None = None
        self._abandoned = False
        self._closed = False
        self._replays_wanted = True
        self._running = RunningSet()
        self._outage: str | None = None
        self._failure: BaseException | None = None
        self._evict = evict
        self._claimed = False
        self._id = self._reconnects = 0
        self._loaded = False
        self._shared = SharedDatabase.at(location, create=True)
        self._database = self._shared.database
        self.label = self._database.label
        self._disk = DiskWait(self._database, name, stop)
        try:
            # Whoever holds a name in an older format is taken for an older release, so `load` claims it.
            with self._checked():
                # Before the claim, which may end the sessions of those who are in the right.
                check_shard_count(self._database, name, shards.count if shards else 0)
                if schema.read_format(self._database) == schema.FORMAT:
                    self._claim()
        except BaseException:
            self._shared.leave()
            raise

    @property
    def error(self) -> str | None:
        if self._failure:
            return f"the journal's thread has failed: {describe(self._failure)}"
        return self._outage or self._database.fault or self._disk.error

    def _claim(self) -> None:
        self._database.claim(self._name, self._evict, shared=self._shards is not None)
        self._claimed = True

    def _release(self) -> None:
        if self._claimed:
            self._claimed = False
            self._database.release(self._name)

    def progress(self) -> Progress | None:
        sql = "SELECT progress FROM watcher_names WHERE name = ?"
        with self._checked():
            for (text,) in self._database.query(sql, self._name):
                if text and (progress := msgspec.json.decode(text, type=Progress)).started:
                    return progress
        return None

    def load(self, subject: Subject) -> Saved:
        self._has_secrets = subject.has_secrets
        saved = self._take_over() if self._claimed else self._migrate()
        self._database.erase_old_pages()
        self._loaded = True
        self._shared.add(self)
        return saved

    def _migrate(self) -> Saved:
        with self._database.changing_schema(), contextlib.ExitStack() as undo:
            undo.callback(self._release)
            found = schema.read_format(self._database)
            if not self._evict:
                # The claim would blame the holder of our name, and not say that it is an older release.
                schema.refuse_if_in_older_use(self._database, found)
            self._claim()
            saved = self._take_over()
            undo.pop_all()
        if found < schema.FORMAT:
            logger(watcher=self._name).info(
                "migrated the journal", old_format=found, new_format=schema.FORMAT
            )
        return saved

    def _take_over(self) -> Saved:
        if self._shards:
            return self._take_shards_over(self._shards)
        # One transaction, so that a journal whose rows are refused is not migrated either.
        with self._checked(), self._database.transaction():
            schema.migrate(self._database)
            # Every write checks the epoch, so the last owner can commit nothing after this.
            self._use(Fence(self._database, self._name))
            check_shard_count(self._database, self._name, 0)
            return self._read_saved()

    def _take_shards_over(self, shards: Shards) -> Saved:
        with self._checked(), self._database.exclusively():
            # Other replicas' takeovers wait for this transaction, so the rows are read after it.
            with self._database.transaction():
                schema.migrate(self._database)
                self._use(fence := ShardFence(self._database, self._name, shards))
            progress = decode_progress(self._fence.read()[0])
            if fresh := frozenset(progress.fresh) if progress else shards.held:
                with self._transaction():
                    self._fence.write("running = running")
                    self._rows.erase(Shards(shards.count, fresh).condition())
            saved = self._read_saved()
        saved.adopted_from = fence.adopted_from
        # Each holder has numbered its events in a range of its own.
        by_shard: dict[int, list[Entry]] = {}
        for entry in saved.entries:
            by_shard.setdefault(shards.of(entry.key), []).append(entry)
        saved.entries = list(heapq.merge(*by_shard.values(), key=lambda entry: entry.arrived))
        return saved

    def _use(self, fence: Fence) -> None:
        # The name's row is locked now, so whoever gets the Lease after this check also takes over after us.
        if not self._may_run():
            raise Interrupted("the watcher is stopping")
        self._fence, self._id, self._reconnects = fence, fence.id, self._database.reconnects
        self._seal = seal = seal_rows(self._database, fence.id, self._has_secrets)
        self._bodies = Bodies(self._database, fence, self._shared.bodies, seal)
        self._rows = Rows(self._database, fence.id, fence.holder, self._ours, self._clock, seal)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, TypeError, ValueError):
            raise self._database.corrupt(self._name) from None

    def _read_saved(self) -> Saved:
        saved = self._rows.read()
        progress, running = self._fence.read()
        saved.progress, saved.first_seq = decode_progress(progress), self._fence.first_number
        marked = msgspec.json.decode(running, type=set[int])
        saved.suspects = marked.intersection(entry.seq for entry in saved.entries)
        self._running = RunningSet(saved.suspects)
        highest = 0 if self._shards else self._rows.select("max(id)", "bodies")[0][0] or 0
        self._body_ids = itertools.count(highest + self._fence.first_number)
        self.dead_letters = self._rows.select("count(*)", "letters")[0][0]
        self._letters = CurrentLetters(self._database, self._id, self._ours)
        self._used = saved.progress is not None and saved.progress.started
        return saved

    def unused_names(self, siblings: Collection[str]) -> list[str]:
        rows = self._database.query("SELECT name FROM watcher_names WHERE progress IS NOT NULL ORDER BY name")
        return [name for (name,) in rows if name not in siblings and not self._database.in_use(name)]

    def clear(self, reason: str | None = None) -> None:
        with self._transaction():
            self._fence.write("progress = NULL, running = '[]'")
            if reason:
                self.dead_letters += bury_backlog(self._database, self._id, self._name, reason)
            self._database.erase(self._id, (table for table in schema.watcher_tables() if table != "letters"))
            self._database.query("UPDATE watcher_letters SET superseded = NULL WHERE watcher = ?", self._id)
            self._letters = CurrentLetters(self._database, self._id, self._ours)
            with self._lock:
                self._running = RunningSet()

    def wait_for_disk(self, size: int) -> None:
        self._disk.wait(size)

    def has_room_for_letter(self, size: int) -> bool:
        with self._lock:
            unwritten = [each for batch in (self._open, *self._put_off) if batch for each in batch.letters]
        size += sum(len(letter.body) + len(letter.old or b"") for letter in unwritten)
        return self._disk.has_room(size, is_letter=True)

    def keep(self, raw: bytes, batch: Commit) -> Body:
        body = next(self._body_ids)
        batch.bodies.append((body, raw))
        return body

    def read(self, body: Body) -> bytes | None:
        return self._bodies.cached(body) or self._retry(lambda: self._bodies.read(body))

    def prefetch(self, entry: Entry, upcoming: Callable[[int], Iterable[Entry]]) -> None:
        if self._bodies.lacks(entry):
            ahead = list(upcoming(MOST_PREFETCHED))
            self._retry(lambda: self._bodies.fetch(entry, ahead))

    def commit(self, batch: Commit) -> None:
        if self._abandoned and batch.progress:
            # That commit may have gone through, and this position would then lag behind the index.
            raise Interrupted("the watcher is stopping")
        if batch.progress:
            self._moved = None
        if batch.entries:
            with self._lock:
                self._running.mark_new((entry.seq for entry in batch.entries), self._clock.now())
        try:
            self._retry(lambda: self._write(batch))
        except Interrupted:
            self._abandoned = True
            raise

    def move(self, progress: Progress) -> None:
        if self._abandoned:
            raise Interrupted("the watcher is stopping")
        with self._lock:
            self._moved = progress
        self._shared.write_position_soon(self)

    def write_position(self) -> Callable[[], None] | None:
        if self._closed or self._lost or (moved := self._moved) is None:
            return None
        self._write_rows([], self._running.last_stored)

        def committed() -> None:
            self._fence.committed()
            self._position_written(moved)

        return committed

    def _position_written(self, progress: Progress | None) -> None:
        with self._lock:
            if self._moved is progress:
                self._moved = None

    def begin(self, entries: Sequence[Entry], upcoming: Callable[[int], Iterable[Entry]]) -> None:
        seqs, now = [entry.seq for entry in entries], self._clock.now()
        with self._lock:
            ready = self._may_begin(seqs)
            count = 0 if ready else self._running.pace(now)
            self._running.begin(seqs, now)
        if ready:
            return
        if count:
            ahead = [entry.seq for entry in upcoming(count)]
            with self._lock:
                self._running.mark_ahead(ahead, now)
        self._retry(lambda: self._write_begun(seqs))

    def _may_begin(self, seqs: Collection[int]) -> bool:
        # While writes fail, what is put off would only pile up.
        return self._running.covers(seqs) and not (self._outage or self._failure or self._lost)

    def _write_begun(self, seqs: Collection[int]) -> None:
        with self._database.exclusively():
            # The commit that we have waited behind may have covered them.
            with self._lock:
                ready = self._may_begin(seqs)
            if not ready:
                self._write(Commit())

    def postpone(self, entry: Entry) -> None:
        with self._lock:
            self._note(entry)
            self._running.unmark(entry.seq)
        self._shared.flush_soon(self)

    def update(self, entry: Entry, absorbed: int | None = None, released: Sequence[Body] = ()) -> None:
        with self._lock:
            batch = self._note(entry)
            batch.released += released
            if absorbed is not None:
                batch.finished.append(absorbed)
                self._running.unmark(absorbed)
        self._shared.flush_soon(self)

    def _note(self, entry: Entry) -> Commit:
        batch = self._open = self._open or Commit()
        # A copy, so that a later change to the entry cannot be written ahead of its own batch.
        batch.entries.append(msgspec.structs.replace(entry))
        return batch

    def finish(self, finished: Sequence[Finished]) -> None:
        with self._lock:
            batch = self._open = self._open or Commit()
            for done in finished:
                entry = done.entry
                batch.finished.append(entry.seq)
                batch.released += entry.owned()
                self._running.unmark(entry.seq)
                if done.marks:
                    batch.marks.setdefault(entry.uid, {}).update(done.marks)
                elif done.marks is not None:
                    batch.marks.pop(entry.uid, None)
                    batch.cleared_marks.append(entry.uid)
                if done.remembered:
                    batch.memos[entry.uid] = done.remembered
                batch.outgoing += done.outgoing
                self._letters.note(done, batch)
                if done.letter:
                    batch.letters.append(done.letter)
                    self.dead_letters += 1
        self._shared.flush_soon(self)

    def asks(self) -> dict[int, PendingAction]:
        if not self._replays_wanted:
            return {}
        return self._retry(lambda: take_asks(self._database, self._id, self._ours))

    def replays(self) -> list[tuple[Letter, bool]]:
        if self._failure:
            raise self._failure
        if self._lost:
            raise self._lost
        if not self._replays_wanted:
            return []
        rows = self._retry(
            lambda: next_replays(self._database, self._id, self._ours, _REPLAY_AT_ONCE, self._seal)
        )
        self._replays_wanted = len(rows) == _REPLAY_AT_ONCE
        if self._replays_wanted:
            self._wake()
        return rows

    def outbox(self, most: int) -> dict[int, Item]:
        """Return the oldest items that other watchers have left for this one, by row."""
        return self._retry(lambda: read_outbox(self._database, self._name, most))

    def stopping(self) -> bool:
        return self._stop.is_set()

    def flush(self) -> bool:
        if self._lost or self._closed:
            return True
        with self._lock:
            self._running.expire(self._clock.now())
            wanted = self._open or self._put_off or self._moved or self._running.changed
        try:
            # With nothing to write, we would not learn that a failover has lost commits.
            if wanted or self._reconnects != self._database.reconnects:
                self._write(Commit())
            else:
                self._expire_soon()
        except JournalUnavailable as error:
            self._report(error, 1.0)
            return False
        except JournalTaken as error:
            self._lose(error)
        return True

    def _expire_soon(self) -> None:
        if self._running.has_ahead:
            self._shared.flush_soon(self)

    def failed(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._wake()

    def polled(self, letters: dict[int, tuple[int, bool]]) -> None:
        if not (self.dead_letters or self._id in letters):
            return
        count, replays = letters.get(self._id, (0, False))
        with self._lock:
            if not any(batch and batch.letters for batch in (self._open, *self._put_off)):
                self.dead_letters = count
        if replays:
            self._replays_wanted = True
            self._wake()

    def close(self) -> None:
        if self._database.inherited:
            return
        try:
            if self._loaded:
                self._database.on_behalf(self.stopping, self._write_last)
        except Exception as error:
            logger(watcher=self._name).warning(
                "the last events handled may come again", error=describe(error)
            )
        finally:
            self._closed = True
            if self._loaded:
                self._bodies.close()
            self._release()
            self._shared.leave(self)

    def _write_last(self) -> None:
        with self._database.transaction():
            self._closed = True
            if self._used or self.dead_letters:
                self._write_rows(self._unwritten()[0], ())
            else:
                self._fence.discard()

    def _retry(self, call: Callable[[], T]) -> T:
        try:
            try:
                return self._database.on_behalf(self.stopping, call)
            except JournalUnavailable:
                policy = retrying(
                    self._stop, lambda e: isinstance(e, JournalUnavailable), self._report, _LONGEST_PAUSE
                )
                result = policy(lambda: self._database.on_behalf(self.stopping, call))
        except JournalTaken as error:
            self._lose(error)
            raise
        self._recovered()
        return result

    def _lose(self, error: JournalTaken) -> None:
        self._lost = error
        self._wake()

    def _report(self, error: BaseException, delay: float) -> None:
        if self._outage != str(error):
            logger(watcher=self._name).warning("paused until the journal works again", error=str(error))
        self._outage = str(error)

    def _recovered(self) -> None:
        if self._outage:
            self._outage = None
            logger(watcher=self._name).info("the journal works again")

    def _unwritten(self) -> tuple[list[Commit], frozenset[int]]:
        """Return what was put off, and the events that may be running, as of one moment."""
        self.written_at = time.monotonic()
        with self._lock:
            self._running.expire(self._clock.now())
            if self._open:
                self._put_off.append(self._open)
                self._open = None
            return list(self._put_off), self._running.to_store()

    def _write(self, batch: Commit) -> None:
        with self._database.exclusively():
            if self._closed:
                return
            (earlier, running), moved = self._unwritten(), self._moved
            with self._transaction():
                self._write_rows([*earlier, batch], running)
            self._position_written(moved)
            if batch.entries:
                self._bodies.committed(batch.bodies)
            for written in (*earlier, batch):
                self._bodies.release(written.released)
                for to in written.outgoing:
                    to.outbox.ring()
            with self._lock:
                marks_changed = self._running.stored(running)
                del self._put_off[: len(earlier)]
                self.dead_letters = max(0, self.dead_letters - len(batch.revived))
        self._used |= batch.progress is not None and batch.progress.started
        self._expire_soon()
        # A write that changes nothing may succeed on a full disk.
        if earlier or batch.progress or moved or marks_changed:
            self._recovered()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._database.exclusively():
            with self._database.transaction():
                yield
            self._fence.committed()
            self._reconnects = self._database.reconnects

    def _write_rows(self, batches: list[Commit], running: Collection[int]) -> None:
        self._fence.record(running, (batches[-1].progress if batches else None) or self._moved)
        for batch in batches:
            self._rows.write(batch)
