"""How a call to a hook went, and what each exception means."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from watcher.model.durations import seconds
from watcher.model.errors import ApiError, Interrupted, Unreachable, WatcherError
from watcher.model.outages import BUSY_STATUSES, is_dead_connection, outage_behind, retry_after_header
from watcher.model.outcomes import HeldBack, Reject, Retry
from watcher.model.text import describe
from watcher.runtime.backoff import LONGEST_RETRY_AFTER, parse_retry_after


class HookCancelled(WatcherError):
    """The task of a hook on the caller's event loop was cancelled, and not by the hook."""


class Returned(Struct, frozen=True):
    pass


class Stopped(Struct, frozen=True):
    reason: Any


class Retried(Struct, frozen=True):
    after: float | None = None
    why: str = ""
    counted: bool = True
    """Whether the waits before and after this try count towards `retry_for`."""
    outage: bool = False
    held_back: bool = False
    """Whether nothing was tried, so that this cannot be the last attempt."""
    dead_connection: BaseException | None = None
    """It shows that the instance holds a connection which only a new `init` can replace."""


class Rejected(Struct, frozen=True):
    why: str


class Crashed(Struct, frozen=True):
    error: BaseException
    outage: bool = False
    """The hook is not at fault, so this does not count towards `max_restarts`."""


class CutShort(Struct, frozen=True):
    """A stop ended the hook. Its event is neither done nor failed."""


Outcome = Returned | Stopped | Retried | Rejected | Crashed | CutShort
RETURNED = Returned()


Call = Literal["event", "message", "lifecycle"]
"""Only an event can be rejected. `init` and `terminate` can come again only on a fresh instance."""


def outcome_of(error: BaseException, call: Call, now: float, *, stopping: bool) -> Outcome:
    """A group of exceptions, as from a TaskGroup, means what its gravest means. `now` is Unix time."""
    errors = [
        leaf for leaf in _leaves(error) if not (stopping and isinstance(leaf, Interrupted | HookCancelled))
    ]
    if not errors:
        return CutShort()
    retries = [retry for leaf in errors if (retry := _retry_for(leaf, now))]
    rejections = [leaf for leaf in errors if isinstance(leaf, Reject) and call == "event"]
    if len(retries) + len(rejections) < len(errors):
        return Crashed(error)
    if call == "lifecycle":
        return Crashed(error, outage=True)
    if not retries:
        return Rejected(rejections[0].why)
    return Retried(
        max((retry.after for retry in retries if retry.after is not None), default=None),
        "; ".join(dict.fromkeys(str(retry.why) for retry in retries if retry.why)),
        any(retry.counted for retry in retries),
        any(retry.outage for retry in retries),
        all(retry.held_back for retry in retries),
        next((retry.dead_connection for retry in retries if retry.dead_connection), None),
    )


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error


def _retry_for(error: BaseException, now: float) -> Retried | None:
    if isinstance(error, Retry):
        return Retried(_delay(error), error.why, error.counted, held_back=isinstance(error, HeldBack))
    if isinstance(error, Reject):
        return None
    if isinstance(error, HookCancelled):
        return Retried(None, describe(error), counted=False, outage=True)
    if isinstance(error, ApiError) and error.status >= 500 and error.status not in BUSY_STATUSES:
        return Retried(_bounded(error.retry_after), describe(error))
    # An exception's attributes may raise in turn, and then it is a crash like any other.
    with contextlib.suppress(Exception):
        if (outage := outage_behind(error)) is not None:
            return _wait_out(outage, describe(error), now)
    return None


def _wait_out(outage: BaseException, why: str, now: float) -> Retried:
    # While the API server is away, no event is to blame. Another service may time out on one event alone.
    counted = not isinstance(outage, ApiError | Unreachable)
    asked = parse_retry_after(retry_after_header(outage), now)
    after = _bounded(outage.retry_after if isinstance(outage, ApiError) else asked)
    dead = outage if is_dead_connection(outage) else None
    return Retried(after, why, counted, outage=True, dead_connection=dead)


def _bounded(retry_after: float | None) -> float | None:
    return min(retry_after, LONGEST_RETRY_AFTER) if retry_after else None


def _delay(retry: Retry) -> float | None:
    # A subclass may have set `after` itself, to anything.
    try:
        return None if retry.after is None else seconds(retry.after)
    except ValueError:
        return None
