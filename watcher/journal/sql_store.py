"""One watcher's rows in a SQL journal."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from watcher.journal.database import FORCED_REPLAY, KEPT, LETTER_COLUMNS, Damaged, unescape
from watcher.journal.records import Batch, Body, Entry, Letter, Marks, Progress, Saved, Subject
from watcher.journal.rows import Rows
from watcher.journal.shared import Shared
from watcher.model.backoff import retrying
from watcher.model.clock import Clock
from watcher.model.errors import ConfigError, Interrupted, JournalTaken, JournalUnavailable
from watcher.model.logs import logger

T = TypeVar("T")

# How far past the last event begun the stored horizon lies. Events up to it may begin with no commit
# first, and they are the suspects after a kill.
HORIZON = 256
_REPLAY_AT_ONCE = 100
_LONGEST_PAUSE = 5.0


class SqlStore:
    """See Store. `wake` is called, on any thread, when there are replays or the journal has been taken."""

    durable = True

    def __init__(
        self,
        location: str,
        name: str,
        evict: bool,
        stop: threading.Event,
        wake: Callable[[], None],
        clock: Clock,
    ) -> None:
        self.error: str | None = None
        self.dead_letters = 0
        self._name = name
        self._stop = stop
        self._wake = wake
        self._clock = clock
        self._lock = threading.Lock()
        self._put_off: list[Batch] = []
        self._open: Batch | None = None
        self._taken = False
        self._abandoned = False
        self._closed = False
        self._replays_wanted = True
        self._horizon = self._wanted_horizon = 0
        self._id = self._epoch = 0
        self._loaded = False
        self._shared = Shared.at(location, create=True)
        self._database = self._shared.database
        try:
            self._database.claim(name, evict)
        except BaseException:
            self._shared.leave()
            raise

    def subject(self) -> Subject | None:
        sql = "SELECT progress FROM watcher_names WHERE name = ?"
        with self._checked():
            for (text,) in self._database.query(sql, self._name):
                if text and (progress := msgspec.json.decode(text, type=Progress)).started:
                    return progress.subject
        return None

    def load(self) -> Saved:
        # Every write checks the epoch, so the last owner can commit nothing after this.
        with self._checked(), self._database.transaction():
            ((self._id, self._epoch, progress, horizon),) = self._database.query(
                "INSERT INTO watcher_names (name, epoch) VALUES (?, 1) ON CONFLICT (name) "
                "DO UPDATE SET epoch = watcher_names.epoch + 1 RETURNING id, epoch, progress, horizon",
                self._name,
            )
            saved = self._read_saved(progress, horizon or 0)
        self._loaded = True
        self._shared.add(self)
        return saved

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, TypeError, ValueError):
            raise ConfigError(
                f"the rows of {self._name} in the journal {self._database.label} are corrupt.\n"
                "Restore it from a backup, or start afresh with `watcher journal reset`."
            ) from None

    def _read_saved(self, progress: str | None, horizon: int) -> Saved:
        self._rows = Rows(self._database, self._id, self._clock)
        saved = self._rows.read()
        saved.progress = msgspec.json.decode(progress, type=Progress) if progress else None
        saved.suspects = {entry.seq for entry in saved.entries if entry.seq <= horizon}
        self._horizon = self._wanted_horizon = max(saved.suspects, default=0)
        self._body_ids = itertools.count((self._rows.select("max(id)", "bodies")[0][0] or 0) + 1)
        self.dead_letters = self._rows.select("count(*)", "letters")[0][0]
        self._used = saved.progress is not None and saved.progress.started
        return saved

    def unused_names(self, siblings: Collection[str]) -> list[str]:
        rows = self._database.query("SELECT name FROM watcher_names WHERE progress IS NOT NULL ORDER BY name")
        return [name for (name,) in rows if name not in siblings and not self._database.in_use(name)]

    def clear(self) -> None:
        with self._database.transaction():
            self._fence("progress = NULL")
            self._database.erase(self._id, ("bodies", "objects", "events", "marks"))

    def keep(self, raw: bytes, batch: Batch) -> Body:
        body = next(self._body_ids)
        batch.bodies.append((body, raw))
        return body

    def read(self, body: Body) -> bytes | None:
        sql = "SELECT json FROM watcher_bodies WHERE watcher = ? AND id = ?"
        rows = self._insist(lambda: self._database.query(sql, self._id, body))
        return bytes(rows[0][0]) if rows else None

    def commit(self, batch: Batch) -> None:
        if self._abandoned and batch.progress:
            # That commit may have gone through, and this position would then lag behind the index.
            raise Interrupted("the watcher is stopping")
        try:
            self._insist(lambda: self._write(batch))
        except Interrupted:
            self._abandoned = True
            raise

    def postpone(self, entry: Entry) -> None:
        self.update(entry)

    def begin(self, entries: Sequence[Entry], upcoming: Callable[[int], Iterable[Entry]]) -> None:
        entry = max(entries, key=lambda entry: entry.seq)
        with self._lock:
            self._wanted_horizon = max(self._wanted_horizon, entry.seq + HORIZON)
        # While writes fail, what is put off would only pile up.
        if entry.seq > self._horizon or self.error:
            self.commit(Batch())

    def update(self, entry: Entry, absorbed: int | None = None, released: Sequence[Body] = ()) -> None:
        with self._lock:
            batch = self._open = self._open or Batch()
            # A copy, so that a later change to the entry cannot be written ahead of its own batch.
            batch.entries.append(msgspec.structs.replace(entry))
            batch.finished += () if absorbed is None else (absorbed,)
            batch.released += released
        self._shared.tidy_soon()

    def finish(self, entry: Entry, marks: Marks | None, letter: Letter | None) -> None:
        with self._lock:
            batch = self._open = self._open or Batch()
            batch.finished.append(entry.seq)
            batch.released += entry.owned()
            if marks is not None:
                batch.marks[entry.uid] = marks
            if letter:
                batch.letters.append(letter)
                self.dead_letters += 1
        self._shared.tidy_soon()

    def replays(self) -> list[tuple[Letter, bool]]:
        if self._taken:
            raise self._lost()
        if not self._replays_wanted:
            return []
        sql = (
            f"SELECT replay, {LETTER_COLUMNS}, body, old FROM watcher_letters "
            "WHERE watcher = ? AND replay > ? ORDER BY time LIMIT ?"
        )
        rows = self._insist(lambda: self._database.query(sql, self._id, KEPT, _REPLAY_AT_ONCE))
        self._replays_wanted = len(rows) == _REPLAY_AT_ONCE
        if self._replays_wanted:
            self._wake()
        return [
            (Letter(id, unescape(key), *rest), replay == FORCED_REPLAY) for replay, id, key, *rest in rows
        ]

    def stopping(self) -> bool:
        return self._stop.is_set()

    def tidy(self) -> None:
        if (self._open or self._put_off) and not self._taken:
            try:
                self._write(Batch())
            except JournalUnavailable as error:
                self._report(error, 1.0)
            except JournalTaken:
                pass

    def polled(self, letters: dict[int, tuple[int, bool]]) -> None:
        count, replays = letters.get(self._id, (0, False))
        with self._lock:
            if not any(batch and batch.letters for batch in (self._open, *self._put_off)):
                self.dead_letters = count
        if replays:
            self._replays_wanted = True
            self._wake()

    def close(self) -> None:
        try:
            if self._loaded:
                self._write_last()
        except (JournalUnavailable, JournalTaken) as error:
            logger(watcher=self._name).warning("the last events handled may come again", error=str(error))
        finally:
            self._closed = True
            self._database.release(self._name)
            self._shared.leave(self)

    def _write_last(self) -> None:
        with self._database.transaction():
            self._closed, self._wanted_horizon = True, 0
            self._write_rows(self._all_put_off())
            if not self._used and not self.dead_letters:
                # A first start that failed leaves nothing behind.
                self._database.erase(self._id, ("bodies", "objects", "events"))
                self._database.query("DELETE FROM watcher_names WHERE id = ?", self._id)

    def _insist(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except JournalUnavailable:
            policy = retrying(
                self._stop, lambda e: isinstance(e, JournalUnavailable), self._report, _LONGEST_PAUSE
            )
            result = policy(call)
            self._recovered()
            return result

    def _report(self, error: BaseException, delay: float) -> None:
        if self.error != str(error):
            logger(watcher=self._name).warning("paused until the journal works again", error=str(error))
        self.error = str(error)

    def _recovered(self) -> None:
        if self.error:
            self.error = None
            logger(watcher=self._name).info("the journal works again")

    def _all_put_off(self) -> list[Batch]:
        with self._lock:
            if self._open:
                self._put_off.append(self._open)
                self._open = None
            return list(self._put_off)

    def _write(self, batch: Batch) -> None:
        with self._database.exclusively():
            if self._closed:
                return
            earlier = self._all_put_off()
            with self._database.transaction():
                horizon = self._write_rows([*earlier, batch])
            self._horizon = horizon
            with self._lock:
                del self._put_off[: len(earlier)]
                self.dead_letters = max(0, self.dead_letters - len(batch.revived))
        self._used |= batch.progress is not None and batch.progress.started
        if earlier or batch.progress:
            self._recovered()

    def _fence(self, assignments: str, *values: Any) -> None:
        sql = f"UPDATE watcher_names SET {assignments} WHERE id = ? AND epoch = ? RETURNING id"
        if not self._database.query(sql, *values, self._id, self._epoch):
            self._taken = True
            self._wake()
            raise self._lost()

    def _lost(self) -> JournalTaken:
        return JournalTaken(
            f"another process has taken {self._name} over in the journal {self._database.label}"
        )

    def _write_rows(self, batches: list[Batch]) -> int:
        horizon = self._wanted_horizon
        progress = batches[-1].progress if batches else None
        encoded = msgspec.json.encode(progress).decode() if progress else None
        self._fence("horizon = ?, progress = coalesce(?, progress)", horizon, encoded)
        for batch in batches:
            self._rows.write(batch)
        return horizon
