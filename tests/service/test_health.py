"""Liveness and readiness, as functions of status."""

from dataclasses import replace

import pytest

from watcher import Status, SupervisorStatus
from watcher.service.health import liveness, readiness, shard_report
from watcher.supervision.status import ShardStatus

WELL = Status("a", "running", synced=True)


@pytest.mark.parametrize(
    ("changes", "dead", "unready"),
    [
        ({}, [], []),
        ({"phase": "restarting", "error": "a crash", "dead_letters": 3}, [], []),
        ({"synced": False}, [], ["a: not synced yet"]),
        ({"stream_error": "refused"}, [], ["a: refused"]),
        ({"phase": "stopping"}, [], ["a: stopping"]),
        ({"stuck": True}, ["a: a hook is stuck"], []),
        ({"temporary": True, "synced": False, "stream_error": "403"}, [], []),
    ],
)
def test_watcher_fails_only_the_check_that_its_trouble_concerns(changes, dead, unready):
    status = SupervisorStatus("running", (replace(WELL, name="b"), replace(WELL, **changes)), None, None)

    assert (liveness(status), readiness(status)) == (dead, unready)


@pytest.mark.parametrize(
    ("phase", "error", "dead", "unready"),
    [
        ("starting", None, [], ["the supervisor is starting"]),
        ("standby", None, [], []),
        ("standby", "refused", [], ["cannot read the Lease: refused"]),
        ("stopping", None, [], ["the supervisor is stopping"]),
        ("failed", "why", ["the supervisor is dead: why"], ["the supervisor is failed: why"]),
    ],
)
def test_only_a_failed_supervisor_is_dead(phase, error, dead, unready):
    status = SupervisorStatus(phase, (), False, error)

    assert (liveness(status), readiness(status)) == (dead, unready)


def test_a_replica_says_which_shards_are_behind_and_is_ready_without_what_runs_elsewhere():
    split = Status("a", "running", synced=True, shards={1: ShardStatus(3, 2.5), 5: ShardStatus(0, None)})
    status = SupervisorStatus("running", (Status("elsewhere", "standby"), split), True, None, (1, 5))

    assert readiness(status) == []
    assert shard_report(status) == ["shards held: 1, 5", "a: shard 1 has 3 pending, the oldest for 2.5s"]
