"""What a hook returns or raises to steer its watcher, and the messages that the framework sends."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from watcher.model.durations import Duration, seconds
from watcher.model.errors import WatcherError
from watcher.model.text import safe_str

S_co = TypeVar("S_co", covariant=True)


class Signal(Enum):
    TIMEOUT = "timeout"
    SYNCED = "synced"

    def __repr__(self) -> str:
        return self.name


TIMEOUT = Signal.TIMEOUT
"""The message that `handle_info` gets when nothing came within the `timeout` of a `NoReply`."""
SYNCED = Signal.SYNCED
"""The message that `handle_info` gets after every `init`, and again when `self.cache.kinds` grows."""


def checked_seconds(name: str, value: Duration) -> float:
    try:
        return seconds(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}; got {value!r}") from None


@dataclass(frozen=True)
class NoReply(Generic[S_co]):
    """The new state. With `timeout`, TIMEOUT follows unless an event or a message comes first."""

    state: S_co
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checked_seconds("timeout", self.timeout)


@dataclass(frozen=True)
class Continue(Generic[S_co]):
    """The new state, then `handle_continue(arg, state)` before anything else."""

    arg: Any
    state: S_co


@dataclass(frozen=True)
class Stop(Generic[S_co]):
    """End the watcher. The event in hand counts as done."""

    reason: Any
    state: S_co


def is_clean(reason: Any) -> bool:
    if isinstance(reason, tuple) and len(reason) == 2:
        return isinstance(reason[0], str) and reason[0] == "shutdown"
    return isinstance(reason, str) and reason in ("normal", "shutdown")


class _Explained(WatcherError):
    """`why` reads as text, whatever a subclass has put there, and whether or not it ran `__init__`."""

    why: str = ""

    # A type checker that saw this method would accept any attribute name.
    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return _reason(value) if name == "why" else value


def _reason(why: object) -> str:
    return "" if why is None else safe_str(why)


class Retry(_Explained):
    """Deliver this event or message again, after `after` or a growing delay. Other objects go on.

    `why` goes into the log, and into the dead letter if `retry_for` runs out. With `counted=False`, the
    waits before and after this try do not count towards `retry_for`, and it cannot be the last.
    """

    after: float | None = None
    counted: bool = True

    def __init__(self, after: Duration | None = None, *, why: object = "", counted: bool = True) -> None:
        self.why = _reason(why)
        super().__init__(self.why)
        if isinstance(after, str) and not after[:1].isdigit():
            raise ValueError(f"after must be a duration. For a reason, write Retry(why={after!r})")
        self.after = None if after is None else checked_seconds("after", after)
        self.counted = counted


class HeldBack(Retry):
    """The event was not tried. The wait may count towards `retry_for`, but only a real try is the last."""


class Reject(_Explained):
    """Make this event a dead letter now."""

    why: str = "rejected"

    def __init__(self, why: object = "rejected") -> None:
        super().__init__(why)
        self.why = _reason(why)
