"""Which replica should hold which shard. Pure, so replicas that read the same Leases agree."""

from collections.abc import Collection, Mapping


def place(count: int, members: Collection[str], holders: Mapping[int, str]) -> dict[str, frozenset[int]]:
    """Return each member's shards: counts that differ by at most one, reached with the fewest moves.

    `holders` says who has each shard now. The answer stays the same while the members work towards it.
    """
    if not members:
        return {}
    held: dict[str, list[int]] = {member: [] for member in sorted(members)}
    for shard in range(count):
        if holders.get(shard) in held:
            held[holders[shard]].append(shard)
    base, extra = divmod(count, len(held))
    # A larger share saves a move only for a member that already has that many.
    ranked = sorted(held, key=lambda member: len(held[member]) <= base)
    quota = {member: base + (rank < extra) for rank, member in enumerate(ranked)}
    placed = {member: shards[: quota[member]] for member, shards in held.items()}
    free = iter(sorted(set(range(count)).difference(*placed.values())))
    for member, shards in placed.items():
        shards += [next(free) for _ in range(quota[member] - len(shards))]
    return {member: frozenset(shards) for member, shards in placed.items()}
