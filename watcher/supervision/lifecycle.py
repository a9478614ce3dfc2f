"""The life of a supervisor, and of each of its children, as named states and one step function. Pure.

    Waiting ──Launched──▶ Starting ──Started──▶ Running
       ▲                      │                    │
       └──RunEnded── Yielding ◀───────Deposed──────┘

`Dismissed` leads from any of these to Stopping, or from Waiting straight to Ended. `RunEnded` leads to Ended,
unless the child only lost its turn: another process has the Lease or the journal, or the journal must be
loaded again.
"""

from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace


class Ending(Struct, frozen=True):
    """Why a watcher or a supervisor ends. Without an error, the end is clean."""

    reason: Any
    error: BaseException | None = None


SHUTDOWN = Ending("shutdown")


def failure(error: BaseException) -> Ending:
    return Ending(error, error)


class Start(Enum):
    """What kind of start the present or the next one is."""

    AWAITED = auto()
    """It is the first, and a caller waits for it, so `start_timeout` applies."""
    UNATTENDED = auto()
    """It is the first, but the caller went on while another process had the Lease."""
    REPEATED = auto()
    """It has started before, so even what a person must mend is tried again."""


class Waiting(Struct, frozen=True):
    start: Start = Start.AWAITED
    not_before: float = 0.0


class Starting(Struct, frozen=True):
    start: Start


class Running(Struct, frozen=True):
    start: Start = Start.REPEATED


class Yielding(Struct, frozen=True):
    """Its run is ending because the Lease is lost."""

    start: Start


class Stopping(Struct, frozen=True):
    start: Start
    ending: Ending


class Ended(Struct, frozen=True):
    start: Start
    ending: Ending


State = Waiting | Starting | Running | Yielding | Stopping | Ended


class Launched(Struct, frozen=True):
    pass


class Started(Struct, frozen=True):
    pass


class StoodBy(Struct, frozen=True):
    """Another process has the Lease, so nobody waits for a start any more."""


class Deposed(Struct, frozen=True):
    pass


class Dismissed(Struct, frozen=True):
    ending: Ending = SHUTDOWN


class RunEnded(Struct, frozen=True):
    ending: Ending
    retake_at: float | None = None
    """When to try again, if it ended because another process took its journal, or that was rolled back."""


Input = Launched | Started | StoodBy | Deposed | Dismissed | RunEnded


def step(state: State, input: Input) -> State:
    match state, input:
        case Waiting(start), Launched():
            return Starting(start)
        case Starting(), Started():
            return Running()
        case Yielding() | Stopping(), Started():
            return replace(state, start=Start.REPEATED)
        case Waiting() | Starting() | Yielding(), StoodBy():
            return replace(state, start=_unattended(state.start))
        case Starting(start) | Running(start), Deposed():
            return Yielding(start)
        case Waiting(start), Dismissed(ending):
            return Ended(start, ending)
        case Starting(start) | Running(start) | Yielding(start), Dismissed(ending):
            return Stopping(start, ending)
        case Stopping(start, earlier), Dismissed(ending) if ending.error and not earlier.error:
            return Stopping(start, ending)
        case Yielding(start), RunEnded(ending, retake_at) if ending is SHUTDOWN or retake_at is not None:
            return Waiting(_unattended(start))
        case Starting(start) | Running(start), RunEnded(_, retake_at) if retake_at is not None:
            # Any Lease is still ours: a former leader's late claim took the journal, or it was rolled back.
            return Waiting(_unattended(start), retake_at)
        case Starting(start) | Running(start) | Yielding(start) | Stopping(start), RunEnded(ending):
            return Ended(start, ending)
    return state


def _unattended(start: Start) -> Start:
    return Start.UNATTENDED if start is Start.AWAITED else start
