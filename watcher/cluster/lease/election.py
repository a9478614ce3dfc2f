"""The rule of leader election, as client-go has it. Pure: a Lease's spec and the time give the next spec."""

import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from watcher.model.shards import Shards

Spec = Mapping[str, Any]


class Term:
    """One unbroken spell as the leader. Once it has been seen to be over, nothing extends it."""

    def __init__(self, deadline: float, shards: Shards | None = None) -> None:
        self.deadline = deadline
        self.shards = shards
        self.by_shard: Mapping[int, Term] = {}
        """The spell as the holder of each shard, which goes on when only other shards come or go."""
        self._over = False

    def valid(self) -> bool:
        if not self._over and time.monotonic() >= self.deadline:
            self._over = True
        return not self._over

    def end(self) -> None:
        self._over = True


class Candidate:
    """Never compares the holder's timestamps with a clock: it times how long they have stood still."""

    def __init__(self, identity: str, duration: float) -> None:
        self.identity = identity
        self._duration = duration
        self._seen: Spec | None = None
        self._seen_at = 0.0

    def free_in(self, spec: Spec, now: float) -> float:
        """Return the seconds until the Lease may be taken, which are 0 if it is free or ours."""
        if spec != self._seen:
            self._seen, self._seen_at = spec, now
        if spec.get("holderIdentity") in (None, "", self.identity):
            return 0.0
        duration: float = spec.get("leaseDurationSeconds") or self._duration
        return max(0.0, self._seen_at + duration - now)

    def claim(self, spec: Spec, wall: float) -> Spec:
        stamp = _stamp(wall)
        held = {"holderIdentity": self.identity, "leaseDurationSeconds": math.ceil(self._duration)}
        if spec.get("holderIdentity") == self.identity:
            return {**spec, **held, "renewTime": stamp}
        transitions = spec.get("leaseTransitions", 0) + 1 if spec else 0
        return {**spec, **held, "acquireTime": stamp, "renewTime": stamp, "leaseTransitions": transitions}

    def release(self, spec: Spec, wall: float) -> Spec:
        stamp = _stamp(wall)
        return {
            **spec,
            "holderIdentity": "",
            "leaseDurationSeconds": 1,
            "acquireTime": stamp,
            "renewTime": stamp,
        }


class Members:
    """Times the Leases of the other replicas that share some shards.

    After `longest_gap` seconds without a look, the timing starts again. An outage that kept us from the
    server may have kept them too, and the first replica to come back must not take all others for dead.
    """

    def __init__(self, duration: float, longest_gap: float) -> None:
        self._duration = duration
        self._longest_gap = longest_gap
        self._looked_at = -math.inf
        self._timers: dict[str, Candidate] = {}

    def expire_in(self, specs: Mapping[str, Spec], now: float) -> dict[str, float]:
        """Return the seconds until each member counts as dead, which are 0 if it does."""
        kept = self._timers if now - self._looked_at <= self._longest_gap else {}
        self._looked_at = now
        self._timers = {name: kept.get(name) or Candidate("", self._duration) for name in specs}
        return {name: timer.free_in(specs[name], now) for name, timer in self._timers.items()}


def _stamp(wall: float) -> str:
    return datetime.fromtimestamp(wall, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
