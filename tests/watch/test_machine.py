"""Which request follows which outcome."""

import pytest

from watcher.watch.machine import (
    Checking,
    Confirmed,
    Failed,
    Listing,
    Lost,
    Paged,
    Watching,
    first_state,
    step,
)

GARBLED = [Failed(unreadable=True), Confirmed()]
PATHS = {
    "a list goes page by page": (Listing(exact="3"), [Paged("3", "t")], Listing("t", "3")),
    "the last page starts the watch": (Listing("t"), [Paged("5", None)], Watching("5")),
    "a failed page is asked for again": (Listing("t"), [Failed()] * 2, Listing("t", strikes=2)),
    "a page that keeps failing restarts the list": (Listing("t", "3"), [Failed()] * 3, Listing(exact="3")),
    "each page has its own strikes": (Listing("t", strikes=2), [Paged("5", "u")], Listing("u")),
    "an expired token restarts the list": (Listing("t"), [Lost()], Listing()),
    "a whole window needs no check": (Watching("6"), [Confirmed()], Watching("6")),
    "a watch cut short is checked": (Watching("6"), [Failed()], Checking("6")),
    "an outage keeps the position": (Watching("5"), [Failed(), Failed(), Confirmed()] * 9, Watching("5")),
    "lost history is repaired": (Watching("5"), [Lost()], Listing()),
    "a position in the future is repaired": (Checking("5"), [Lost()], Listing()),
    "an unreadable line is passed by a list": (Watching("5"), (GARBLED * 3)[:-1], Listing()),
}


@pytest.mark.parametrize(("state", "outcomes", "expected"), PATHS.values(), ids=PATHS)
def test_step(state, outcomes, expected):
    for outcome in outcomes:
        state = step(state, outcome)
    assert state == expected


def test_saved_position_is_checked_and_wins_over_a_given_version():
    assert first_state("5", "3") == Checking("5")
    assert first_state(None, "3") == Listing(exact="3")
