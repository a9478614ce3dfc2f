"""Holds what hooks see against what the server did, clause by clause, as in docs/delivery.md.

It imports nothing of the package. A breach is noted and not raised, since a worker would catch it.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.simulation.scenario import Scenario
from tests.simulation.scheduler import Scheduler
from tests.simulation.server import Server

# From the limits in the docs.
RECORDED_WITHIN = 0.05
SUSPECT_RUNS_ALONE = 2.0
ROUNDING = 1e-4


class Mark(NamedTuple):
    """Which change an event is. The marks of one key sort in the server's order."""

    key: str
    uid: int
    version: int
    gone: bool


@dataclass(frozen=True)
class Seen:
    """An event, as a hook or a dead letter has it."""

    id: str
    mark: Mark
    type: str
    origin: str
    old: int | None


class Waiting(NamedTuple):
    """An event in the backlog."""

    key: str
    origin: str
    arrived: float


class Contract:
    def __init__(self, scenario: Scenario, server: Server, clock: Scheduler) -> None:
        self.breaches: list[str] = []
        self.trace: deque[str] = deque(maxlen=60)
        self.happened: Counter[str] = Counter()
        self.running: dict[str, str] = {}
        """The keys that are in a hook, and their workers."""
        self._scenario = scenario
        self._server = server
        self._clock = clock
        self._started = self._after_kill = False
        self._positions: dict[str, int] = {}
        self._in_gaps: set[int] = set()
        self._listed: set[int] = set()
        self._ids: dict[Mark, str] = {}
        self._marks: dict[str, Mark] = {}
        self._done: dict[str, list[tuple[Mark, float]]] = defaultdict(list)
        """Without those that a kill may bring back."""
        self._ever_done: dict[int, set[Mark]] = defaultdict(set)
        self._letters: dict[str, float] = {}
        self._failed: dict[str, tuple[Mark, str, float]] = {}
        """Each key's last call if it failed, how, and the time before which it must not come again."""
        self._failures: Counter[tuple[Mark, str]] = Counter()
        self._crashes: Counter[Mark] = Counter()
        self._retried: set[str] = set()
        self._due: dict[str, float] = defaultdict(float)
        self._homes: dict[str, str] = {}
        self._last_began = 0.0

    def note(self, what: str, about: object = "") -> None:
        self.happened[what] += 1
        self.trace.append(f"{self._clock.now():9.3f} {what} {about}")

    def require(self, holds: object, clause: str, about: object) -> None:
        if not holds:
            self.breaches.append(f"{clause}: {about}")

    # The stream.

    def list_began(self, namespace: str, version: int) -> None:
        position = self._positions.get(namespace)
        self.note("list" if position is None else "relist", f"{namespace} at {version}")
        expired = position is None or position < self._server.compacted
        self.require(expired, "no gaps", f"listed again, though the server has the history after {position}")
        skipped = self._server.changes[position or 0 : version]
        self._in_gaps.update(change.version for change in skipped if change.is_in(namespace))

    def list_taken(self, namespace: str, version: int) -> None:
        self._listed.update(change.version for change in self._server.snapshot(namespace, version))

    def position_taken(self, namespace: str, version: int) -> None:
        self._positions[namespace] = version

    def watch_committed(self, backlog: Sequence[Waiting]) -> None:
        # Each reader may take all the room, and a waiting object's first and newest event take none.
        scenario = self._scenario
        most = scenario.max_pending * max(1, len(scenario.namespaces)) + 2 * len(scenario.keys)
        read = sum(waiting.origin == "watch" for waiting in backlog)
        self.require(read <= most, "bounded", f"{read} events were read ahead")

    # The process.

    def started(self) -> None:
        self._started = True
        self.note("started")

    def run_ended(self, killed: bool) -> None:
        self.note("killed" if killed else "stopped")
        self.require(killed or not self.running, "a stop waits for hooks", self.running)
        self.running.clear()
        self._after_kill |= killed
        # A new run tries the events that were waiting at once.
        self._failed = {key: (mark, how, 0.0) for key, (mark, how, _) in self._failed.items()}
        if not self._started:
            self._positions.clear()
            self._listed.clear()
        if killed:
            safe = self._clock.now() - RECORDED_WITHIN - ROUNDING
            for done in self._done.values():
                done[:] = [(mark, at) for mark, at in done if at < safe]
            self._letters = {id: at for id, at in self._letters.items() if at < safe}
            self._failed.clear()
            self._crashes.clear()

    # Hooks.

    def began(self, seen: Seen, worker: str) -> None:
        key, now = seen.mark.key, self._clock.now()
        self.note("began", f"{seen} on {worker}")
        self.require(key not in self.running, "one hook for each key", seen)
        if not self._scenario.pooled:
            self.require(self._homes.setdefault(key, worker) == worker, "a key keeps its worker", seen)
        self.running[key], self._last_began = worker, now
        self._check(seen)
        if failed := self._failed.pop(key, None):
            mark, how, not_before = failed
            if mark == seen.mark:
                self.require(how != "reject", "a rejected event is a dead letter", seen)
                self.require(now >= not_before - ROUNDING, "a Retry waits", seen)
            else:
                # With debounce, a newer event replaces one that waits.
                self.require(
                    how != "reject" and self._scenario.debounce, "at least once", f"{mark} was skipped"
                )
        self.require(self._crashes[seen.mark] < self._scenario.max_attempts, "max_attempts", seen)

    def ended(self, seen: Seen, how: str, after: float = 0.0, stopping: bool = False) -> None:
        mark, now = seen.mark, self._clock.now()
        self.note(how, mark)
        self.running.pop(mark.key, None)
        if how == "return":
            self._finish(mark)
            return
        self._failures[mark, how] += 1
        self._crashes[mark] += how == "crash" and not stopping
        self._failed[mark.key] = (mark, how, now if self._scenario.retry_for else now + after)
        if how == "retry":
            self._retried.add(mark.key)
        elif how == "crash":
            after = 0.5 * 2 ** (self._scenario.max_attempts - 2)
        self._due[mark.key] = max(self._due[mark.key], now + after)

    def dead_letter(self, seen: Seen) -> None:
        mark, scenario = seen.mark, self._scenario
        self.note("dead letter", mark)
        self._check(seen)
        earned = (
            self._failures[mark, "reject"]
            or (self._failures[mark, "retry"] and scenario.retry_for)
            or self._failures[mark, "crash"] + self.happened["killed"] >= scenario.max_attempts
        )
        self.require(earned, "at least once", f"{mark} was given up too soon")
        self._failed.pop(mark.key, None)
        self._letters[seen.id] = self._clock.now()
        self._finish(mark)

    def _finish(self, mark: Mark) -> None:
        self._done[mark.key].append((mark, self._clock.now()))
        self._ever_done[mark.uid].add(mark)

    def _check(self, seen: Seen) -> None:
        mark, done = seen.mark, self._done[seen.mark.key]
        same_id = self._ids.setdefault(mark, seen.id) == seen.id
        self.require(
            same_id and self._marks.setdefault(seen.id, mark) == mark, "one id for each change", seen
        )
        if done:
            last = done[-1][0]
            self.require(mark != last, "repeated only after a failure", seen)
            self.require(mark >= last, "order", f"{seen} after {last}")
            if last.uid != mark.uid:
                deleted = any(earlier.gone for earlier in self._ever_done[last.uid])
                self.require(deleted, "order", f"{seen} before the deletion of {last}")
        self.require((seen.type == "created") == (seen.old is None), "order", seen)
        if seen.old is None:
            self.require(not done or done[-1][0].uid != mark.uid, "order", f"{seen} is not the first")
        else:
            before = mark._replace(version=seen.old, gone=False)
            self.require(before in self._ever_done[mark.uid], "order", f"{seen} before its old state")
        if mark.gone:
            alive = self._server.objects.get(mark.key)
            self.require(not alive or alive.uid != mark.uid, "repair", f"{seen}, but it exists")
        if seen.origin == "watch":
            self.require(self._server.changes[mark.version - 1].gone == mark.gone, "repair", seen)
        else:
            self.require(mark.gone or mark.version in self._in_gaps, "repair", f"{seen} was in no gap")

    # Progress.

    def at_rest(self, until: float, backlog: Sequence[Waiting], room_unused: bool) -> None:
        """Nothing will run before `until`, so no event may be due by then that has a free worker."""
        scenario, busy = self._scenario, self.running.values()
        held_until = self._last_began + SUSPECT_RUNS_ALONE if self._after_kill else 0.0
        if not busy and until > held_until + ROUNDING:
            self.require(not room_unused, "no stall", "a reader waits though there is room")
        for key, first in {waiting.key: waiting for waiting in reversed(backlog)}.items():
            if scenario.pooled:
                free = len(busy) < scenario.workers
            else:
                free = self._homes[key] not in busy if key in self._homes else not busy
            if free and key not in self.running:
                due = max(self._due[key], first.arrived + (scenario.debounce_max or 0), held_until)
                clause = "a slow call holds up no other object" if busy else "no stall"
                self.require(until <= due + ROUNDING, clause, f"{key} is due at {due:.3f}, not {until:.3f}")
                self.happened["waited beside a call"] += bool(busy)

    def at_end(self, kept: Collection[str] | None, merged: int, logged: Counter[str], counted: int) -> None:
        """The faults have ended, and the backlog is empty. `kept` has the ids in a journal on disk."""
        newest = {uid: max(marks) for uid, marks in self._ever_done.items() if marks}
        view = {mark.uid: mark.version for mark in newest.values() if not mark.gone}
        truth = {change.uid: change.version for change in self._server.objects.values()}
        self.require(view == truth, "repair", f"hooks saw {view}, and the server has {truth}")
        missing = [
            change
            for change in self._server.changes
            if change.version not in self._in_gaps or change.version in self._listed
            if Mark(change.key, change.uid, change.version, change.gone) not in self._ever_done[change.uid]
        ]
        for change in missing:
            modified = change.version != change.uid and not change.gone
            may_merge = self._scenario.debounce or change.key in self._retried
            self.require(modified and may_merge, "no gaps", f"{change} never came")
        most = math.inf if self._scenario.debounce else merged
        self.require(len(missing) <= most, "merges are counted", f"{merged} for {missing}")
        self.happened["merged"] += merged
        self.happened["debounced"] += len(missing) if self._scenario.debounce else 0
        letters = self.happened["dead letter"]
        self.require(logged["dead letter"] >= letters, "dead letters are logged", f"{logged} for {letters}")
        self.require(counted >= len(self._letters), "dead letters are counted", counted)
        if kept is not None:
            self.require(self._letters.keys() <= set(kept), "dead letters are kept", self._letters)
