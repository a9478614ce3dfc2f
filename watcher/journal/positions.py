"""Where each of a watcher's streams has got to.

A stream's id is its namespace, or no text for all, behind the same resource as its keys. The positions of the
bare kind are part of `Progress`. The others have a row each, so a commit costs the same with a hundred kinds.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from watcher.journal.records import Commit, Progress, Subject
from watcher.model.events import split_resource


class Positions:
    """A stream has no position until its first list is complete, and None during a later list."""

    def __init__(self, progress: Progress, rows: dict[str, str | None]) -> None:
        self.progress = progress
        self.rows = rows
        self.changed = False
        """Whether the next commit must carry the progress, even if no stream has moved."""
        self._unwritten: set[str] = set()

    def __contains__(self, stream: str) -> bool:
        return stream in self.rows or stream in self.progress.positions

    @property
    def started(self) -> bool:
        return self.progress.started

    def get(self, stream: str) -> str | None:
        return self.progress.positions.get(stream) or self.rows.get(stream)

    def streams(self) -> list[str]:
        return [*self.progress.positions, *self.rows.copy()]

    def moving(self, stream: str, position: str | None) -> Commit:
        """Return a commit that moves a stream. It takes effect with `committed`."""
        if "//" in stream:
            return Commit(progress=self.progress, positions={stream: position})
        positions = {**self.progress.positions, stream: position}
        return Commit(progress=replace(self.progress, positions=positions))

    def complete(self, commit: Commit) -> None:
        """Add what has changed in memory alone to a commit that is about to be committed."""
        commit.progress = commit.progress or self.progress
        for stream in self._unwritten - commit.positions.keys():
            if stream in self.rows:
                commit.positions[stream] = self.rows[stream]
            else:
                commit.dropped_streams.append(stream)

    def committed(self, commit: Commit) -> None:
        self.progress = commit.progress or self.progress
        self.rows.update(commit.positions)
        if self.changed:
            self.changed, self._unwritten = False, set()

    # What follows is written with the next commit, so a start that fails before then changes nothing.

    def rewound(self) -> None:
        self.progress = replace(self.progress, rewinds=self.progress.rewinds + 1)

    def relist(self) -> None:
        for stream in self.streams():
            self._put(stream, None)

    def adopt(self, subject: Subject) -> None:
        was, progress = self.progress.subject, self.progress
        self._update(subject=subject, bare=progress.bare_kind, previous=progress.before(subject))
        if set(was.differences(subject)) - {"kind", "namespaces"}:
            self.rewound()
            self.relist()
        if was.namespaces != subject.namespaces:
            self._update(unswept=tuple(stream for stream in self.streams() if not split_resource(stream)[1]))

    def arrange(self, prefix: str, streams: Collection[str]) -> list[tuple[str, str]]:
        """Let these be the streams of one kind. A new one goes on from the only old one that overlaps it.

        Return those pairs, with the old stream first.
        """
        handed_on = []
        old = [stream for stream in self.streams() if split_resource(stream)[0] == prefix]
        stale = [stream for stream in old if stream not in streams]
        for stream in streams if stale else ():
            overlap = len(old) == 1 and not (split_resource(stream)[1] and split_resource(old[0])[1])
            if overlap and stream not in self:
                self._put(stream, self.get(old[0]))
                self._update(unswept=(*self.progress.unswept, stream))
                handed_on.append((old[0], stream))
        self.drop(stale)
        return handed_on

    def drop(self, streams: Iterable[str]) -> None:
        for stream in streams:
            self.swept(stream)
            self._update(positions={id: at for id, at in self.progress.positions.items() if id != stream})
            if stream in self.rows:
                del self.rows[stream]
                self._unwritten.add(stream)

    def swept(self, stream: str) -> None:
        if stream in self.progress.unswept:
            self._update(unswept=tuple(other for other in self.progress.unswept if other != stream))

    def _put(self, stream: str, position: str | None) -> None:
        commit = self.moving(stream, position)
        self.progress, self.changed = commit.progress or self.progress, True
        self.rows.update(commit.positions)
        self._unwritten.update(commit.positions)

    def _update(self, **fields: object) -> None:
        self.progress, self.changed = replace(self.progress, **fields), True
