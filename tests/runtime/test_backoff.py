import threading

import pytest

from watcher import ApiError
from watcher.model.errors import Interrupted
from watcher.runtime.backoff import parse_retry_after, retrying
from watcher.runtime.clock import Clock


def test_delay_doubles_from_half_a_second_and_is_spread_at_its_limit():
    assert [Clock().delay(failures) for failures in range(1, 7)] == [0.5, 1, 2, 4, 8, 16]
    longest = {Clock().delay(10**6) for _ in range(20)}
    assert len(longest) > 1
    assert all(15 <= delay <= 30 for delay in longest)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("Thu, 01 Jan 1970 00:02:00 GMT", 20),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0),
        *((header, None) for header in (None, "", "-1", "soon", "\N{SUPERSCRIPT TWO}")),
    ],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert parse_retry_after(header, now=100) == seconds


@pytest.mark.parametrize(("asked", "waited"), [(60, 60), (10**9, 300)])
def test_retry_after_is_honoured_up_to_a_limit_and_a_stop_ends_the_wait(asked, waited):
    stop, delays = threading.Event(), []

    def refuse():
        raise ApiError(429, "busy", retry_after=asked)

    def note(error, delay):
        delays.append(delay)
        stop.set()

    with pytest.raises(Interrupted):
        retrying(stop, lambda error: True, note)(refuse)
    assert delays == [waited]
