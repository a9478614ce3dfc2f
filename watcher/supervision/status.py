"""What a watcher and a supervisor say about themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from watcher.delivery.counters import Labels
from watcher.sources.source import KindStatus

Phase = Literal["standby", "starting", "running", "restarting", "stopping", "stopped", "failed"]


@dataclass(frozen=True)
class ShardStatus:
    pending: int
    oldest_pending: float | None
    """The age of its oldest pending event, in seconds."""


@dataclass(frozen=True)
class Status:
    """One watcher at one moment. Counts run from its start, or from when it last became the leader."""

    name: str
    phase: Phase
    temporary: bool = False
    """Whether its `restart` is "temporary", so that its failure is not the supervisor's."""
    synced: bool = False
    """Whether the objects that existed, and then SYNCED, have been handled."""
    pending: int = 0
    dead_letters: int = 0
    """Those that a durable journal keeps, or else all that there have been."""
    restarts: int = 0
    """Fresh instances after a crash or a `Stop`."""
    error: str | None = None
    """Why it failed, or what is wrong now. A crash stays here until a hook succeeds."""
    stream_error: str | None = None
    """Why no changes are being read now: a fault of the server or of the journal."""
    stuck: bool = False
    """Whether a hook has been running for longer than `stuck_after`."""
    objects: int = 0
    oldest_pending: float | None = None
    """The age of the backlog's oldest event, in seconds."""
    last_heard: float | None = None
    """Seconds since the server was last heard, on the stream that has been quiet for longest."""
    reconnects: int = 0
    repairs: int = 0
    events: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """By type and outcome: handled, filtered, debounced, merged, retried, crashed or dead_letter."""
    hook_seconds: float = 0.0
    hook_calls: Mapping[float, int] = field(default_factory=dict)
    """How many events and messages took at most so many seconds. The last key is infinity."""
    tallies: Mapping[tuple[str, Labels], int] = field(default_factory=dict)
    """What hooks have counted with `tally`."""
    oldest_running: float | None = None
    """How long the hook that began first has been running, in seconds. None while no hook runs."""
    oldest_failing: float | None = None
    """The age of the oldest pending event that has failed at least once, in seconds."""
    paused: bool = False
    """Whether no changes are being read because the backlog is full."""
    max_dead_letters: int | None = None
    """How many dead letters the journal keeps before failing events stay pending. None if it keeps none."""
    kinds: Mapping[str, KindStatus] = field(default_factory=dict)
    """By resource, such as `deployments.apps`."""
    shards: Mapping[int, ShardStatus] = field(default_factory=dict)
    """The shards whose objects it handles on this replica. Empty if it is not split."""


@dataclass(frozen=True)
class SupervisorStatus:
    """A supervisor at one moment, with the `Status` of each of its watchers."""

    phase: Phase
    watchers: tuple[Status, ...]
    leader: bool | None
    """None without a Lease."""
    error: str | None
    """Why it failed, or why the Lease cannot be read or renewed now."""
    shards: tuple[int, ...] | None = None
    """The shards that this replica holds. None unless the Lease has shards."""
