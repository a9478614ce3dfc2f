"""The chaos test's judge allows what the contract allows, and nothing else."""

import pytest

from tests.support.ledger import Change, Ledger, Life

WRITES = A, B, C, D, E = [
    Change("created", "x", "uid", 0, None),
    Change("modified", "x", "uid", 1, 0),
    Change("modified", "x", "uid", 2, 1),
    Change("modified", "x", "uid", 3, 2),
    Change("deleted", "x", "uid", 3, 3),
]
B_AND_C = Change("modified", "x", "uid", 2, 0, "relist")


def life(*changes, clean=False):
    return Life([(str(change), change) for change in changes], clean)


def test_repeat_after_a_kill_and_difference_after_an_expiry_are_allowed():
    counts = Ledger(WRITES, [2]).check([life(A, B_AND_C, D), life(B_AND_C, D, E)])
    assert counts == {"writes": 5, "events": 4, "repeats": 2, "repairs": 1}


@pytest.mark.parametrize(
    ("lives", "expiries", "verdict"),
    [
        ([life(A, B_AND_C, D, E)], [], "lost, though"),
        ([life(A, B_AND_C, D, E)], [4], "lost, though"),
        ([life(A, B, C, D)], [2], "lost, though"),
        ([life(A, D, E)], [2], "lost: "),
        ([life(A, B, C, B_AND_C, D, E)], [2], "should not have come"),
        ([life(A, C, B, D, E)], [], "out of order"),
        ([life(A, B, B, C, D, E)], [], "out of order"),
        ([life(A), life(C), life(B, C, D, E)], [], "out of order"),
        ([life(A, B, clean=True), life(B, C, D, E)], [], "after a clean stop"),
        ([life(*WRITES), Life([("new", E)], False)], [], "a repeat has a new id"),
        ([Life([("same", A), ("same", B)], False)], [], "two changes share an id"),
    ],
)
def test_each_breach_of_the_contract_is_found(lives, expiries, verdict):
    with pytest.raises(AssertionError, match=verdict):
        Ledger(WRITES, expiries).check(lives)
