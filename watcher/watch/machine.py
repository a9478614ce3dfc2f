"""Which request comes next. Pure: a state and an outcome give the next state.

Listing ──last page──▶ Watching ──cut short──▶ Checking
   ▲                    │    ▲                  │   │
   │                    │    └────confirmed─────┘   │
   └───position lost────┴───────────────────────────┘
"""

from msgspec import Struct
from msgspec.structs import replace

# After this many failures at one point, that point is given up and a list starts from the top.
STRIKES = 3


class Listing(Struct, frozen=True):
    """Reading a consistent list, from its top or from the page that `token` names."""

    token: str | None = None
    exact: str | None = None
    strikes: int = 0


class Checking(Struct, frozen=True):
    """Asking whether the server has reached our position.

    One restored from a backup has not. It would accept the watch, and stay silent.
    """

    position: str
    strikes: int = 0


class Watching(Struct, frozen=True):
    """Each batch that is committed begins this state anew, at its position and with no strikes."""

    position: str
    strikes: int = 0


class Paged(Struct, frozen=True):
    version: str
    token: str | None


class Confirmed(Struct, frozen=True):
    """The server has reached our position, or has kept a watch open for its whole window."""


class Lost(Struct, frozen=True):
    """The server cannot go on from our position or page: its history is gone, or we are in its future."""


class Failed(Struct, frozen=True):
    """The request failed or ended early. `unreadable` says that the same bytes may well come again."""

    unreadable: bool = False


State = Listing | Checking | Watching
Outcome = Paged | Confirmed | Lost | Failed


def first_state(position: str | None, exact: str | None) -> State:
    return Listing(exact=exact) if position is None else Checking(position)


def step(state: State, outcome: Outcome) -> State:
    match state, outcome:
        case Listing(), Paged(version, token):
            return Listing(token, state.exact) if token else Watching(version)
        case Listing(), Failed() if state.token and state.strikes + 1 < STRIKES:
            return replace(state, strikes=state.strikes + 1)
        case Listing(), Failed() | Lost():
            return Listing(exact=state.exact)
        case ((Checking() | Watching()), Lost()):
            return Listing()
        case ((Checking(position, strikes) | Watching(position, strikes)), Confirmed()):
            return Watching(position, strikes)
        case Checking(), Failed():
            return state
        case Watching(position, strikes), Failed(unreadable):
            strikes += unreadable
            return Checking(position, strikes) if strikes < STRIKES else Listing()
    raise ValueError(f"{outcome} cannot follow {state}")
