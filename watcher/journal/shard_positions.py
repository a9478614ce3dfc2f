"""Where each of a replica's shards has got to, when they come from several earlier holders. Pure.

A stream's position is the lowest of its shards'. The watch resumes there, and a shard that is ahead ignores
what it has already passed. A shard that has no position is listed alone first, which puts it ahead.
`Progress.apart` has the shards that differ from the stream, so it is empty once all have caught up.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from watcher.journal.positions import Positions
from watcher.journal.records import Commit, Progress
from watcher.model.events import Origin
from watcher.model.observations import Observation
from watcher.model.shards import Shards

NEVER_LISTED = ""

ByShard = dict[int, str | None]
"""Each shard's position, None if that is lost, or NEVER_LISTED."""


class Unlisted(NamedTuple):
    """Shards that need a list of their own, and what kind of list it is for them."""

    shards: Shards
    origin: Origin


class ShardPositions(Positions):
    def __init__(self, progress: Progress, rows: dict[str, str | None], shards: Shards) -> None:
        super().__init__(progress, rows)
        self.shards = shards
        self._has_rewound = False

    @property
    def started(self) -> bool:
        return self.progress.started and not self.shards.held.issubset(self.progress.fresh)

    def by_shard(self, stream: str) -> ByShard:
        common, apart = self.get(stream) if stream in self else NEVER_LISTED, self._apart(stream)
        return {shard: apart.get(shard, common) for shard in self.shards.held}

    def by_position(self, stream: str) -> dict[str, Shards]:
        """Return the shards at each position, the lowest first."""
        each = self.by_shard(stream)
        found = sorted(set(filter(None, each.values())), key=in_order)
        return {at: self._only(shard for shard in each if each[shard] == at) for at in found}

    def next_unlisted(self, stream: str) -> Unlisted | None:
        apart, fresh = self._apart(stream), self.progress.fresh
        origins: dict[int, Origin] = {
            shard: "initial" if shard in fresh else "relist" if at is None else "scope"
            for shard, at in apart.items()
            if not at
        }
        if not origins:
            return None
        origin = min(origins.values())
        return Unlisted(self._only(shard for shard in origins if origins[shard] == origin), origin)

    def news(self, stream: str, observations: Iterable[Observation]) -> list[Observation]:
        """Return the changes to our shards that those have not passed yet."""
        shards, apart, news = self.shards, self._apart(stream), []
        for seen in observations:
            shard = shards.of(seen.key)
            if shard in shards.held and not ((at := apart.get(shard)) and int(seen.version) <= int(at)):
                news.append(seen)
        return news

    def moving(self, stream: str, position: str | None) -> Commit:
        batch = super().moving(stream, position)
        if apart := self._apart(stream):
            left = {
                shard: at
                for shard, at in apart.items()
                if at == NEVER_LISTED or (position and (at is None or int(at) > int(position)))
            }
            batch.progress = _with_apart(batch.progress or self.progress, stream, left)
        return batch

    def moving_some(self, stream: str, shards: Shards, position: str) -> Commit:
        common, apart = _split(self.by_shard(stream) | dict.fromkeys(shards.held, position))
        batch = super().moving(stream, common)
        batch.progress = _with_apart(batch.progress or self.progress, stream, apart)
        return batch

    # What follows is written with the next commit.

    def give_up_lowest(self, stream: str) -> None:
        """The server cannot go on from the stream's position. Shards that are ahead may still resume."""
        each, lowest = self.by_shard(stream), self.get(stream)
        lost = [shard for shard, at in each.items() if at and (at == lowest or self._has_rewound)]
        self.put_each(stream, each | dict.fromkeys(lost))

    def rewound(self) -> None:
        super().rewound()
        self._has_rewound = True

    def arrange(self, prefix: str, streams: Collection[str]) -> list[tuple[str, str]]:
        apart = self.progress.apart
        handed_on = super().arrange(prefix, streams)
        for old, new in handed_on:
            self.progress = _with_apart(self.progress, new, apart.get(old, {}))
        return handed_on

    def drop(self, streams: Iterable[str]) -> None:
        for stream in streams:
            super().drop([stream])
            self.progress = _with_apart(self.progress, stream, {})

    def put_each(self, stream: str, each: ByShard) -> None:
        common, apart = _split(each)
        if common != NEVER_LISTED:
            self._put(stream, common)
            self.progress = _with_apart(self.progress, stream, apart)

    def _apart(self, stream: str) -> ByShard:
        return self.progress.apart.get(stream, {})

    def _only(self, shards: Iterable[int]) -> Shards:
        return Shards(self.shards.count, frozenset(shards))


def merge(shards: Shards, parts: Sequence[ShardPositions], begun: Progress | None) -> ShardPositions | None:
    """Return the positions of shards that are taken over together, or None if the watcher has never started.

    `parts` are what their last holders left, the latest holder first. `begun` is what a shard begins with.
    """
    parts = [part for part in parts if part.started]
    newest = max((part.progress for part in parts), key=lambda each: each.rewinds, default=begun)
    if newest is None:
        return None
    for part in parts:
        if part.progress.subject != newest.subject:
            part.adopt(newest.subject)
        if part.progress.rewinds < newest.rewinds:
            # Its positions may be from before a restore that its holder never noticed.
            part.relist()
    started = {shard for part in parts for shard in part.shards.held.difference(part.progress.fresh)}
    unswept = tuple(sorted({stream for part in parts for stream in part.progress.unswept}))
    fresh = tuple(sorted(shards.held - started))
    merged = ShardPositions(replace(newest, positions={}, apart={}, unswept=unswept, fresh=fresh), {}, shards)
    for stream in sorted({stream for part in parts for stream in part.streams()}):
        each = {shard: at for part in parts for shard, at in part.by_shard(stream).items()}
        merged.put_each(stream, each | dict.fromkeys(fresh, NEVER_LISTED))
    return merged


def multiplied(progress: Progress, old: int, new: int) -> Progress:
    """Return the same progress for a multiple of the number of shards."""
    apart = {
        stream: {shard: each[shard % old] for shard in range(new) if shard % old in each}
        for stream, each in progress.apart.items()
    }
    return replace(progress, apart=apart, fresh=tuple(n for n in range(new) if n % old in progress.fresh))


def in_order(position: str) -> tuple[int, str]:
    """Sorts whole numbers by value, and does not fail on other text."""
    return len(position), position


def _split(each: Mapping[int, str | None]) -> tuple[str | None, ByShard]:
    """Return the stream's position, and the shards that differ from it."""
    found = set(filter(None, each.values()))
    if len(found) > 1 and not all(position.isdecimal() for position in found):
        # An aggregated API's versions may have no order.
        return _split({shard: None if at else at for shard, at in each.items()})
    without = None if None in each.values() else NEVER_LISTED
    common = min(found, key=in_order, default=without)
    return common, {shard: at for shard, at in each.items() if at != common}


def _with_apart(progress: Progress, stream: str, apart: ByShard) -> Progress:
    others = {other: each for other, each in progress.apart.items() if other != stream}
    return replace(progress, apart=others | {stream: apart} if apart else others)
