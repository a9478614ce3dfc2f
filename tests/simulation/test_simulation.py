from collections import Counter

from tests.simulation.world import simulate

SEEDS = 48
FAULTS = (
    "crash",
    "retry",
    "reject",
    "hang",
    "killed",
    "poison",
    "disconnect",
    "relist",
    "Deposed",
    "Dismissed",
    "adopted",
    "shards met",
    "relabel",
    "fenced",
)
EFFECTS = (
    "dead letter",
    "merged",
    "debounced",
    "waited beside a call",
    "halved",
    "repeated",
    "received",
    "scope created",
    "scope deleted",
)


def test_the_contract_holds_through_every_kind_of_fault():
    happened = sum(map(simulate, range(SEEDS)), Counter())
    assert [what for what in FAULTS + EFFECTS if not happened[what]] == []
    # Or lists and changes of scope would excuse nearly any loss.
    assert happened["owed"] > happened["written"] / 4


def test_a_seed_gives_the_same_run_each_time():
    assert simulate(9, rounds=15) == simulate(9, rounds=15) != simulate(10, rounds=15)
