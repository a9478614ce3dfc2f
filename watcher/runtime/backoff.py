"""The policy for trying a server or a disk again."""

import random
import threading
from collections.abc import Callable

import tenacity

from watcher.model.errors import Interrupted
from watcher.runtime.clock import LONGEST_DELAY

LONGEST_RETRY_AFTER = 300.0


def delay_after(failures: int, error: BaseException | None, longest: float = LONGEST_DELAY) -> float:
    """Return a delay that doubles, with jitter, or the longer one that the server has asked for."""
    growing = random.uniform(0.4, min(longest, 1.6 * 2 ** min(failures - 1, 16)))
    return max(growing, min(getattr(error, "retry_after", None) or 0.0, LONGEST_RETRY_AFTER))


def retrying(
    stop: threading.Event,
    should_retry: Callable[[BaseException], bool],
    on_failure: Callable[[BaseException, float], None],
    longest: float = LONGEST_DELAY,
) -> tenacity.Retrying:
    """Return a caller that tries until it succeeds, and raises Interrupted once `stop` is set.

    `on_failure` gets each error that will be retried, and the seconds until the next try.
    """

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        delay = delay_after(state.attempt_number, error, longest)
        if error is not None and not stop.is_set():
            on_failure(error, delay)
        return delay

    def sleep(seconds: float) -> None:
        if stop.wait(seconds):
            raise Interrupted("the watcher is stopping")

    return tenacity.Retrying(retry=tenacity.retry_if_exception(should_retry), wait=wait, sleep=sleep)


def parse_retry_after(header: str | None, now: float) -> float | None:
    """Read a Retry-After header, in seconds or as a date. Anything else counts as absent."""
    if not header:
        return None
    if header.isascii() and header.isdigit():
        return float(header)
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - now)
    except (ValueError, OverflowError):
        return None
