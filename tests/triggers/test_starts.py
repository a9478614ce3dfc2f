"""How many triggers may start at once."""

from watcher.triggers.starts import MOST_AT_ONCE, PATIENCE, Starts


def admitted(starts, now, is_starting=lambda: True):
    return sum(starts.admit(is_starting, now) for _ in range(1000))


def test_a_start_that_has_ended_makes_room_for_one_more():
    starts, first = Starts(), ["starting"]
    assert starts.admit(lambda: bool(first), 0)
    assert admitted(starts, 0) == MOST_AT_ONCE - 1
    assert admitted(starts, 0.25) == 0
    first.clear()
    assert admitted(starts, 0.5) == 1


def test_starts_that_hang_do_not_keep_the_rest_waiting():
    starts = Starts()
    assert [admitted(starts, turn * PATIENCE) for turn in range(3)] == [MOST_AT_ONCE] * 3
