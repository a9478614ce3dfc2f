"""What becomes of an event, given how its hook went. Pure."""

from collections.abc import Callable

from msgspec import Struct

from watcher.behaviour.outcome import Crashed, Rejected, Retried, Returned, Stopped
from watcher.journal.records import Entry
from watcher.model.text import describe

# A wait that was cut to fit `retry_for` must use it up, however the sum is rounded.
_ROUNDING = 1e-6


class Limits(Struct, frozen=True):
    max_attempts: int
    retry_for: float | None
    backoff: Callable[[int], float]
    """The delay after so many failures in a row."""


class Done(Struct, frozen=True):
    pass


class RetryAt(Struct, frozen=True):
    at: float
    why: str
    held: float
    """The seconds of `retry_for` that the object has used by now."""
    counted: bool = False
    """Whether the wait that begins now counts towards `retry_for`."""
    crashed: bool = False


class DeadLetter(Struct, frozen=True):
    why: str
    held: float


Decision = Done | RetryAt | DeadLetter
DONE = Done()


def decide(
    outcome: Returned | Stopped | Retried | Rejected | Crashed, entry: Entry, limits: Limits, now: float
) -> Decision:
    """`entry` has counted this attempt, but not yet its crash."""
    if isinstance(outcome, Returned | Stopped):
        return DONE
    if isinstance(outcome, Retried):
        return _after_retry(outcome, entry, limits, now)
    # A wait that ends in another kind of failure counts all the same.
    held = entry.held + (0.0 if entry.retried_at is None else entry.due - entry.retried_at)
    if isinstance(outcome, Rejected):
        return DeadLetter(outcome.why, held)
    crashes = entry.crashes + 1
    if crashes >= limits.max_attempts:
        return DeadLetter(describe(outcome.error), held)
    return RetryAt(now + limits.backoff(crashes), describe(outcome.error), held, crashed=True)


def _after_retry(retry: Retried, entry: Entry, limits: Limits, now: float) -> RetryAt | DeadLetter:
    delay = limits.backoff(entry.attempts - entry.crashes) if retry.after is None else retry.after
    if not retry.counted or limits.retry_for is None:
        return RetryAt(now + delay, retry.why, entry.held)
    held = entry.held + (0.0 if entry.retried_at is None else now - entry.retried_at)
    left = limits.retry_for - held
    if left < _ROUNDING and retry.held_back:
        return RetryAt(now + delay, retry.why, held, counted=True)
    if left < _ROUNDING:
        return DeadLetter(f"retry_for has run out{f': {retry.why}' if retry.why else ''}", held)
    return RetryAt(now + min(delay, left), retry.why, held, counted=True)
