"""The way in: each change is committed to the journal, and its events then join the backlog."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Protocol

from watcher.journal.journal import Journal
from watcher.journal.positions import Unlisted
from watcher.journal.records import Entry
from watcher.model.errors import Interrupted
from watcher.model.observations import Listed, Observation, Watched
from watcher.model.origins import Origin
from watcher.runtime.loop import MAY_BLOCK, Steps, Wait

Wake = Callable[[], None]


class Backlog(Protocol):
    """Where committed events go."""

    def add(self, entries: Sequence[Entry]) -> None: ...

    def room(self, wake: Wake | None = None) -> int:
        """How many more events may be read. If none may, `wake` is called once that may have changed."""


class Intake:
    """Safe from any thread. It starts no thread and calls no hook, so the test harness runs it as it is."""

    def __init__(self, journal: Journal, backlog: Backlog) -> None:
        self.journal = journal
        self._backlog = backlog
        # Held across a commit, so that events enter the backlog in the journal's order.
        self._lock = threading.Lock()
        self._restores = 0

    @property
    def has_room(self) -> bool:
        return self._backlog.room() > 0

    def commit(self, change: Callable[[], Sequence[Entry] | None]) -> None:
        """Call one of the journal's methods that return new entries, whether or not there is room."""
        with self._lock:
            if entries := change():
                self._backlog.add(entries)

    def show_again(self, keys: Iterable[str], origin: Origin) -> None:
        """Deliver these objects once more, as they are now."""
        self.commit(partial(self.journal.show_again, keys, origin))

    def listed(self, page: Listed, only: Unlisted | None = None) -> None:
        """A list that has begun is read to its end, whether or not there is room."""
        self._wait_for_disk(page.observations)
        self.commit(
            partial(self.journal.listed, page.stream, page.observations, page.first, page.version, only)
        )

    def watched(self, batch: Watched, stop: threading.Event, wake: Wake) -> Steps:
        """Commit as much at a time as there is room for. `wake` is the caller's task's."""
        rest = batch.observations
        if self._lock.locked():
            yield MAY_BLOCK
        while True:
            room = (self._backlog.room() or (yield from self.wait_for_room(stop, wake))) if rest else 0
            part, rest = rest[:room], rest[room:]
            self._wait_for_disk(part)
            self.commit(
                partial(
                    self.journal.watched, batch.stream, part, part[-1].version if rest else batch.position
                )
            )
            if not rest:
                return

    def wait_for_room(self, stop: threading.Event, wake: Wake) -> Generator[Wait, None, int]:
        while not stop.is_set():
            if room := self._backlog.room(wake):
                return room
            yield Wait()
        raise Interrupted("the watcher is stopping")

    def restored(self, stream: str, count: int) -> None:
        """Take a stream's word that the cluster has gone back in time, for the `count`th time."""
        with self._lock:
            if count > self._restores:
                self._restores = count
                self.journal.positions.rewound()
            # It may have moved again since another stream gave that word.
            self.journal.positions.relist([stream])

    def _wait_for_disk(self, observations: Sequence[Observation]) -> None:
        if observations and self.journal.store.durable:
            self.journal.store.wait_for_disk(sum(len(seen.raw) for seen in observations))
