"""What a Lease's shards mean for each child of its supervisor."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from watcher.behaviour.spec import ChildSpec
from watcher.journal.records import Entry
from watcher.journal.shared import is_url
from watcher.model.errors import ConfigError
from watcher.model.shards import Shards
from watcher.supervision.status import ShardStatus


class Sharing(Enum):
    """How replicas share a watcher. A class names any but the first as `_watcher_sharing`."""

    BY_OBJECT = auto()
    BY_OBJECT_IN_MEMORY = auto()
    """It has no journal, and lists its objects anew for each set of shards."""
    BY_NAME = auto()
    """It runs whole, on the replica that has the shard of its name."""
    BY_STARTER = auto()
    """It runs whole, on the replica that starts it."""


def _sharing(spec: ChildSpec) -> Sharing:
    return getattr(spec.cls, "_watcher_sharing", Sharing.BY_OBJECT)


def check_journal(journal: str | None, who: str) -> None:
    if not is_url(journal or ""):
        has = "a SQLite journal" if journal else "no journal"
        raise ConfigError(
            f"shards move between replicas through PostgreSQL, and {who} has {has}.\n"
            "Pass --journal postgresql://USER:PASSWORD@HOST/DATABASE, or leave the shards out."
        )


def check_can_be_shared(spec: ChildSpec) -> None:
    if _sharing(spec) is not Sharing.BY_OBJECT_IN_MEMORY:
        check_journal(spec.settings.journal, spec.name)


def runs_here(spec: ChildSpec, held: Shards | None) -> bool:
    return held is None or _sharing(spec) is not Sharing.BY_NAME or held.has(spec.name)


def shards_of(spec: ChildSpec, held: Shards | None) -> Shards | None:
    """Return the shards whose objects a run handles, or None for all objects."""
    return None if _sharing(spec) in (Sharing.BY_NAME, Sharing.BY_STARTER) else held


def backlog_by_shard(shards: Shards, pending: Iterable[Entry], now: float) -> dict[int, ShardStatus]:
    counts: Counter[int] = Counter()
    ages: dict[int, float] = {}
    for entry in pending:
        counts[shard := shards.of(entry.key)] += 1
        ages[shard] = max(ages.get(shard, 0.0), now - entry.arrived)
    return {shard: ShardStatus(counts[shard], ages.get(shard)) for shard in sorted(shards.held)}
