"""Holding a fair part of a Lease's shards, together with other replicas.

Each replica has a member Lease, and that is all it renews. A shard's Lease names its holder, and counts for
as long as the holder's member Lease exists. A member Lease that has stood still for its duration is deleted,
on condition that it still has not changed. So its owner either renews in time, or finds it gone and joins
again under a new identity.
"""

import contextlib
import math
import time
from collections.abc import Callable, Collection
from typing import Any

from watcher.cluster.client import Cluster
from watcher.cluster.http.session import Session
from watcher.cluster.lease.election import Candidate, Members, Spec, Term
from watcher.cluster.lease.elector import GROUP, RELEASE_TIMEOUT, Elector, Lease, new_identity
from watcher.cluster.lease.placement import place
from watcher.model.durations import seconds
from watcher.model.errors import ApiError, Interrupted
from watcher.model.shards import Shards

VERBS = ("list", "create", "update", "delete")
_LEASE_LABEL, _COUNT_LABEL, _SHARD_LABEL = (f"k8s-watcher/{name}" for name in ("lease", "shards", "shard"))
_BUSY_POLL = 0.02

Record = dict[str, Any]


class ShardElector(Elector):
    """A term is a spell with one set of shards. `is_busy()` says whether watchers are still stopping."""

    _verbs = VERBS

    def __init__(
        self,
        lease: Lease,
        cluster: Cluster,
        patience: float | None,
        changed: Callable[[], None],
        is_busy: Callable[[], bool],
    ) -> None:
        super().__init__(lease, cluster, patience, changed)
        assert lease.shards
        self._count = lease.shards
        self._is_busy = is_busy
        self._duration = seconds(lease.duration)
        self._members = Members(self._duration, self._renew_deadline)
        self._by_shard: dict[int, Term] = {}
        self._gaining_since = math.inf
        self._is_spare = False

    @property
    def shards(self) -> tuple[int, ...]:
        term = self.term
        return tuple(sorted(term.shards.held)) if term and term.shards and term.valid() else ()

    @property
    def _knows_its_role(self) -> bool:
        # A new replica is not ready while the others still have its shards.
        return self._is_spare or self.term is not None

    def _try(self) -> float:
        session = self._session = self._session or Session(self._info.credentials)
        if self._stop.is_set():
            raise Interrupted
        began, timeout = time.monotonic(), self._renew_deadline / 3
        members, shards = self._list(session, timeout)
        if not self._renew(session, members, timeout):
            return self._period / 4
        self._extend(began + self._renew_deadline)
        expiry = self._remove_the_dead(session, members, timeout)
        me, holders = self._candidate.identity, {shard: _holder(its) for shard, its in shards.items()}
        target = place(self._count, {me, *members}, holders)[me]
        held = {shard for shard, holder in holders.items() if holder == me}
        for shard in sorted(target - held):
            # With many shards and a slow server, the rest wait until after the next renewal.
            if holders.get(shard) not in members and time.monotonic() < began + timeout:
                spec = self._candidate.claim(shards.get(shard, {}).get("spec") or {}, time.time())
                if self._save(session, shards.get(shard) or self._new(shard), spec, timeout):
                    held.add(shard)
        if surplus := held - target:
            self._end_term(keep=target & held)
            self._wait_for_hooks()
            self._free(session, [shards[shard] for shard in sorted(surplus)], timeout, timeout)
        self._work_on(target & held, target, began + self._renew_deadline)
        return min(expiry, self._period if held == target else self._period / 2)

    def _renew(self, session: Session, members: dict[str, Record], timeout: float) -> bool:
        record = members.pop(self._candidate.identity, None)
        if record is None and self._may_hold:
            # Others may be taking the shards that still name us.
            self._end_term()
            self._log().warning("this replica was taken for dead; joining again")
            self._candidate = Candidate(new_identity(), self._duration)
        self._may_hold = True
        spec = self._candidate.claim((record or {}).get("spec") or {}, time.time())
        return self._save(session, record or self._new(None), spec, timeout)

    def _extend(self, deadline: float) -> None:
        self._notice_loss()
        for term in filter(None, (self.term, *self._by_shard.values())):
            if term.valid():
                term.deadline = deadline
        if not all(term.valid() for term in self._by_shard.values()):
            self._end_term()

    def _abstain(self, obstacle: str) -> float:
        for term in self._by_shard.values():
            term.end()
        return super()._abstain(obstacle)

    def _remove_the_dead(self, session: Session, members: dict[str, Record], timeout: float) -> float:
        """Delete the member Leases that have expired, and return the seconds until the next may."""
        specs, soonest = {name: record["spec"] for name, record in members.items()}, math.inf
        for name, left in self._members.expire_in(specs, time.monotonic()).items():
            if left:
                soonest = min(soonest, left)
            elif self._delete(session, members[name], timeout):
                self._log().warning("a replica has stopped renewing; its shards are free", replica=name)
                del members[name]
        return soonest

    def _work_on(self, ours: frozenset[int], target: frozenset[int], deadline: float) -> None:
        present = self.term.shards.held if self.term and self.term.shards else frozenset()
        if not target and not self._is_spare:
            self._log().info("standing by; there are more replicas than shards")
        self._is_spare = not target
        if not self._by_shard.keys() <= ours:
            self._end_term(keep=ours)
        elif ours == present:
            self._gaining_since = math.inf
            return
        elif ours != target:
            # Each new set restarts the watchers, and the other holders are about to let the rest go.
            self._gaining_since = min(self._gaining_since, time.monotonic())
            if time.monotonic() < self._gaining_since + self._period:
                return
        self._end_term(keep=ours)
        self._gaining_since = math.inf
        if ours and time.monotonic() < deadline:
            self._by_shard = {shard: self._by_shard.get(shard) or Term(deadline) for shard in ours}
            term = Term(deadline, Shards(self._count, ours))
            term.by_shard, self.term = dict(self._by_shard), term
            self._log().info("holding shards", shards=sorted(ours), of=self._count)

    def _end_term(self, keep: Collection[int] = ()) -> None:
        """End the term, and the spells with all shards but these."""
        if self.term:
            self.term.end()
            self.term = None
        for shard in self._by_shard.keys() - keep:
            self._by_shard.pop(shard).end()
        self._changed()

    def _wait_for_hooks(self) -> None:
        """They get as long as when a renewal fails. After that, the journal refuses what they did."""
        until = time.monotonic() + min(self._duration - self._renew_deadline, self._renew_deadline / 2)
        while self._is_busy() and time.monotonic() < until:
            if self._stop.wait(_BUSY_POLL):
                raise Interrupted

    def _release(self) -> None:
        me = self._candidate.identity
        with contextlib.closing(Session(self._info.credentials)) as session:
            members, shards = self._list(session, RELEASE_TIMEOUT)
            # This frees all of our shards at once. Their own Leases go only so that they mislead nobody.
            if me in members:
                self._delete(session, members[me], RELEASE_TIMEOUT, "uid")
            self._candidate = Candidate(new_identity(), self._duration)
            ours = [record for record in shards.values() if _holder(record) == me]
            self._free(session, ours, RELEASE_TIMEOUT, RELEASE_TIMEOUT)

    def _free(self, session: Session, records: Collection[Record], timeout: float, allowed: float) -> None:
        until = time.monotonic() + allowed
        for record in records:
            if time.monotonic() < until:
                self._delete(session, record, timeout)

    # Requests. Those that return False have found that a rival wrote first.

    def _path(self, name: str = "") -> str:
        return f"/apis/{GROUP}/v1/namespaces/{self._place()[0]}/leases/{name}".rstrip("/")

    def _labels(self) -> dict[str, str]:
        return {_LEASE_LABEL: self._place()[1], _COUNT_LABEL: str(self._count)}

    def _new(self, shard: int | None) -> Record:
        """Return the first record of a shard's Lease, or of our member Lease."""
        labels, role = self._labels(), f"member-{self._candidate.identity.rpartition('_')[2]}"
        if shard is not None:
            labels[_SHARD_LABEL], role = str(shard), f"shard-{shard}"
        return {"metadata": {"name": f"{self._place()[1]}-{self._count}-{role}", "labels": labels}}

    def _list(self, session: Session, timeout: float) -> tuple[dict[str, Record], dict[int, Record]]:
        """Return the member Leases by identity, and the shards' by number."""
        selector = ",".join(f"{label}={value}" for label, value in self._labels().items())
        reply = session.json("GET", self._path(), params={"labelSelector": selector}, timeout=timeout)
        members, shards = {}, {}
        for record in reply.get("items") or ():
            number = record["metadata"]["labels"].get(_SHARD_LABEL, "")
            if number.isdecimal():
                shards[int(number)] = record
            elif _holder(record):
                members[_holder(record)] = record
        return members, shards

    def _save(self, session: Session, record: Record, spec: Spec, timeout: float) -> bool:
        # A PUT would make a deleted Lease anew, but for the UID in the record.
        exists, name = "uid" in record["metadata"], record["metadata"]["name"]
        body = {**record, "apiVersion": f"{GROUP}/v1", "kind": "Lease", "spec": spec}
        try:
            if exists:
                session.json("PUT", self._path(name), body=body, timeout=timeout)
            else:
                session.json("POST", self._path(), body=body, timeout=timeout)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    def _delete(
        self, session: Session, record: Record, timeout: float, same: str = "resourceVersion"
    ) -> bool:
        metadata = record["metadata"]
        body = {"preconditions": {same: metadata[same]}}
        try:
            session.json("DELETE", self._path(metadata["name"]), body=body, timeout=timeout)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return error.status == 404
        return True


def _holder(record: Record) -> str:
    return str((record.get("spec") or {}).get("holderIdentity") or "")
