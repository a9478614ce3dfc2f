import itertools
import random
from collections import Counter

import pytest

from watcher import ConfigError, Lease
from watcher.cluster.lease.placement import place
from watcher.model.shards import shard_of


def holders_of(placed):
    return {shard: member for member, shards in placed.items() for shard in shards}


def moves(before, after):
    return sum(before.get(shard) != member for shard, member in after.items())


def is_even(holders, members):
    sizes = [list(holders.values()).count(member) for member in members]
    return max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("members", ["a", "ab", "abc", "abcdef"])
def test_no_even_placement_has_fewer_moves(members):
    chance, count = random.Random(members), 5
    everything = (dict(enumerate(each)) for each in itertools.product(members, repeat=count))
    even = [holders for holders in everything if is_even(holders, members)]
    for _ in range(40):
        before = {shard: chance.choice(f"{members}aax") for shard in range(count) if chance.random() < 0.9}
        after = holders_of(place(count, members, before))
        assert after in even
        assert moves(before, after) == min(moves(before, other) for other in even)


@pytest.mark.parametrize("seed", range(20))
def test_replicas_that_act_one_by_one_move_no_shard_twice(seed):
    chance, count = random.Random(seed), 16
    members = chance.sample("abcdefg", chance.randint(1, 7))
    holders = {shard: chance.choice("abcz") for shard in range(count)}
    needed, claims = moves(holders, holders_of(place(count, members, holders))), 0
    while holders != (target := holders_of(place(count, members, holders))):
        shard = chance.choice([shard for shard in target if holders.get(shard) != target[shard]])
        if holders.get(shard) in members:
            del holders[shard]
        else:
            holders[shard], claims = target[shard], claims + 1
    assert claims == needed


def test_more_replicas_than_shards_leaves_the_holders_be():
    assert place(2, "abcd", {0: "d", 1: "c"}) == {"a": set(), "b": set(), "c": {1}, "d": {0}}


def test_the_hash_never_changes_and_ignores_the_kind():
    assert [shard_of(key, 16) for key in ("default/web", "pods//default/web", "node-1")] == [9, 9, 6]


def test_similar_names_are_spread_evenly():
    sizes = Counter(shard_of(f"team/tenant-{n:04}", 8) for n in range(4000)).values()
    assert 440 < min(sizes) <= max(sizes) < 560


@pytest.mark.parametrize("count", [0, -1, 257, 2.0, "4", True])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ConfigError, match="whole number from 1 to 256"):
        Lease("w", shards=count)
