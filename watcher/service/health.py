"""Whether a process should be restarted, and whether it works. Each returns the reasons why not."""

from watcher.cluster.lease.elector import ABSTAINING
from watcher.supervision.journal_check import UNFIT
from watcher.supervision.status import Status, SupervisorStatus


def liveness(status: SupervisorStatus) -> list[str]:
    """Only what a restart cures. One would not bring a server or a database back."""
    dead = [f"the supervisor is dead: {status.error}"] if status.phase == "failed" else []
    return dead + [f"{watcher.name}: a hook is stuck" for watcher in status.watchers if watcher.stuck]


def readiness(status: SupervisorStatus) -> list[str]:
    if status.phase == "standby":
        if status.error and status.error.startswith((ABSTAINING, UNFIT)):
            return [status.error]
        return [f"cannot read the Lease: {status.error}"] if status.error else []
    # A temporary child is one of many, such as a trigger, and its trouble is its own.
    reasons = [
        f"{watcher.name}: {reason}"
        for watcher in status.watchers
        if not watcher.temporary and (reason := _unready(watcher))
        # One that runs whole may be another replica's.
        if not (status.shards and watcher.phase == "standby")
    ]
    if status.phase != "running" and not reasons:
        reasons.append(f"the supervisor is {status.phase}" + (f": {status.error}" if status.error else ""))
    return reasons


def shard_report(status: SupervisorStatus) -> list[str]:
    """Which shards the replica holds, and which of them are behind."""
    if status.shards is None:
        return []
    return [f"shards held: {', '.join(map(str, status.shards)) or 'none'}"] + [
        f"{watcher.name}: shard {shard} has {its.pending} pending, the oldest for {its.oldest_pending:.1f}s"
        for watcher in status.watchers
        for shard, its in watcher.shards.items()
        if its.pending
    ]


def _unready(watcher: Status) -> str | None:
    if watcher.stream_error:
        return watcher.stream_error
    if watcher.phase in ("stopping", "stopped", "failed"):
        return watcher.phase
    return None if watcher.synced else "not synced yet"
