"""How a call to a hook went, and what each exception means. Pure."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from watcher.model.backoff import LONGEST_RETRY_AFTER
from watcher.model.durations import seconds
from watcher.model.errors import ApiError, Interrupted, Unreachable, WatcherError
from watcher.model.logs import describe
from watcher.model.outcomes import HeldBack, Reject, Retry

_OUTAGE_STATUSES = frozenset({429, 502, 503, 504})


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


def outcome_of(error: BaseException, *, in_event: bool, stopping: bool) -> Outcome:
    """A group of exceptions, as from a TaskGroup, means what the gravest of them means."""
    errors = [
        leaf for leaf in _leaves(error) if not (stopping and isinstance(leaf, Interrupted | HookCancelled))
    ]
    if not errors:
        return CutShort()
    if not in_event:
        return Crashed(error, all(map(_is_outage, errors)))
    retries = [retry for retry in map(_retry_for, errors) if retry]
    rejections = [leaf for leaf in errors if isinstance(leaf, Reject)]
    if len(retries) + len(rejections) < len(errors):
        return Crashed(error)
    if not retries:
        return Rejected(rejections[0].why)
    return Retried(
        max((retry.after for retry in retries if retry.after is not None), default=None),
        "; ".join(dict.fromkeys(str(retry.why) for retry in retries if retry.why)),
        any(retry.counted for retry in retries),
        any(retry.outage for retry in retries),
        all(retry.held_back for retry in retries),
    )


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, ApiError):
        return error.status in _OUTAGE_STATUSES
    return isinstance(error, Unreachable | HookCancelled)


def _retry_for(error: BaseException) -> Retried | None:
    if isinstance(error, Retry):
        return Retried(_delay(error), error.why, error.counted, held_back=isinstance(error, HeldBack))
    outage = _is_outage(error)
    if outage or (isinstance(error, ApiError) and error.status >= 500):
        asked = error.retry_after if isinstance(error, ApiError) else None
        after = min(asked, LONGEST_RETRY_AFTER) if asked else None
        return Retried(after, describe(error), counted=not outage, outage=outage)
    return None


def _delay(retry: Retry) -> float | None:
    # A subclass may have set `after` itself, to anything.
    try:
        return None if retry.after is None else seconds(retry.after)
    except ValueError:
        return None
