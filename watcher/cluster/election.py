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


def _stamp(wall: float) -> str:
    return datetime.fromtimestamp(wall, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
