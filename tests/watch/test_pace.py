"""When the reader lets events pile up."""

from watcher.watch.pace import GATHER, Pace


def pauses(arrivals, gap):
    """Return the pause after each read, given how many events each brought."""
    pace, now, taken = Pace(), 100.0, []
    for events in arrivals:
        pace.arrived(events, now)
        taken.append(pace.pause(now))
        now += gap + taken[-1]
    return taken


def test_quiet_stream_is_never_delayed():
    assert not any(pauses([3] * 50, gap=0.05))


def test_busy_stream_is_gathered_until_the_burst_ends():
    taken = pauses([1] * 5 + [20] * 50 + [1] * 5, gap=0.001)
    assert taken == [0] * 4 + [GATHER] * (51 + 3) + [0] * 2


def test_writer_that_waits_for_the_hook_is_seldom_delayed():
    assert sum(map(bool, pauses([1] * 1000, gap=0.001))) <= 5


def test_one_stall_of_the_server_does_not_end_the_gathering_for_long():
    assert pauses([1] * 11, gap=0.001)[4:] == [GATHER] + [0] * 4 + [GATHER, 0]


def test_stalls_in_a_busy_stream_do_not_end_the_gathering():
    assert all(pauses([1] * 5 + [5, 5, 1, 1] * 20, gap=0.001)[4:])


def test_lulls_in_a_busy_stream_end_the_gathering_only_briefly():
    taken = pauses([1] + [1, 1, 1, 1, 5, 1, 1] * 10, gap=0.001)
    assert taken[1:] == ([0] * 3 + [GATHER] * 3 + [0]) * 10
