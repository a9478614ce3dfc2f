"""What a journal asks of the place where it is kept, and that place in memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from watcher.journal.records import Body, Commit, Entry, Finished, Letter, Position, Progress, Saved, Subject
from watcher.journal.waiting import PendingAction
from watcher.model.settings import MEMORY


class Store(Protocol):
    """Safe from any thread. A call waits out a fault of the store, or raises Interrupted at a stop."""

    durable: bool
    label: str
    """Where it is, without any password."""
    dead_letters: int

    @property
    def error(self) -> str | None: ...

    def progress(self) -> Progress | None:
        """Return what the store was written for, if it was ever used. This changes nothing."""

    def load(self, subject: Subject) -> Saved:
        """Take the store over from its last owner, to write for this subject. Return what that one left."""

    def keep(self, raw: bytes, commit: Commit) -> Body:
        """Return the handle by which `raw` can be read once the commit is made."""

    def read(self, body: Body) -> bytes | None:
        """Return None for a body that has been released."""

    def prefetch(self, entry: Entry, upcoming: Callable[[int], Iterable[Entry]]) -> None:
        """Get ready to `read` the entry's bodies. If that takes a query, it also covers `upcoming(n)`."""

    def commit(self, commit: Commit) -> None:
        """Write the commit, after all that was put off. It survives a power cut once this returns."""

    def move(self, stream: str, position: Position) -> None:
        """Note a position that nothing else came with, as from a bookmark. It is put off for a second."""

    def begin(self, entries: Sequence[Entry], upcoming: Callable[[int], Iterable[Entry]]) -> None:
        """See to it that, if the process dies now, these entries are among the next one's suspects.

        If that takes a commit, the commit also covers `upcoming(n)`: up to n entries that will probably
        begin next. It is called with no lock of the store held.
        """

    def postpone(self, entry: Entry) -> None:
        """Like `update`, for an entry that is no longer running: it waits for a retry or was handed back."""

    def update(self, entry: Entry, absorbed: int | None = None, released: Sequence[Body] = ()) -> None:
        """Note an entry's changed fields. Like `finish`, this is put off for a moment."""

    def finish(self, finished: Sequence[Finished]) -> None:
        """Note that these entries are done. One commit will have all of that, or none."""

    def wait_for_disk(self, size: int) -> None:
        """Return once so many bytes of new events leave room for finishing the others."""

    def has_room_for_letter(self, size: int) -> bool:
        """Whether a dead letter of so many bytes does."""

    def asks(self) -> dict[int, PendingAction]:
        """Return the retries and skips that were asked for, by event number. Call it before `replays`."""

    def replays(self) -> list[tuple[Letter, bool]]:
        """Return dead letters whose replay was asked for, and whether each is current or was forced.

        Call it after each wake. It raises what has gone wrong on the journal's own thread.
        """

    def close(self) -> None: ...


class MemoryStore:
    """A body is its own handle, so the journal's index and entries are all that there is."""

    durable = False
    label = MEMORY

    def __init__(self) -> None:
        self.error: str | None = None
        self.dead_letters = 0
        self.saved = Saved()
        """What one run leaves for the next."""

    def progress(self) -> Progress | None:
        return None

    def load(self, subject: Subject) -> Saved:
        saved, self.saved = self.saved, Saved()
        return saved

    def keep(self, raw: bytes, commit: Commit) -> Body:
        return raw

    def read(self, body: Body) -> bytes | None:
        return body if isinstance(body, bytes) else None

    def prefetch(self, entry: Entry, upcoming: Callable[[int], Iterable[Entry]]) -> None:
        pass

    def commit(self, commit: Commit) -> None:
        pass

    def move(self, stream: str, position: Position) -> None:
        pass

    def begin(self, entries: Sequence[Entry], upcoming: Callable[[int], Iterable[Entry]]) -> None:
        pass

    def postpone(self, entry: Entry) -> None:
        pass

    def update(self, entry: Entry, absorbed: int | None = None, released: Sequence[Body] = ()) -> None:
        pass

    def finish(self, finished: Sequence[Finished]) -> None:
        for done in finished:
            self.dead_letters += done.letter is not None
            for to in done.outgoing:
                to.outbox.put([to.item])

    def wait_for_disk(self, size: int) -> None:
        pass

    def has_room_for_letter(self, size: int) -> bool:
        return True

    def asks(self) -> dict[int, PendingAction]:
        return {}

    def replays(self) -> list[tuple[Letter, bool]]:
        return []

    def close(self) -> None:
        pass
