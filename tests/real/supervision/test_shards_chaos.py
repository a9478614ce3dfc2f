"""Replicas that share a watcher, under faults. `make soak` runs the same for longer, with any seed."""

from tests.support.shard_chaos import ShardChaos


def test_from_one_replica_to_four_to_two_nothing_is_lost_or_out_of_order(cluster, postgres):
    with ShardChaos(cluster, postgres, seed=1) as chaos:
        chaos.run()
        counts = chaos.finish()
    print(counts, dict(chaos.seconds))
    assert counts["events"] == counts["writes"] > 0
