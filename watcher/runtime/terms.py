"""The terms on which a supervisor runs a child once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Terms:
    max_restarts: int
    strict: bool
    """It has never started, so what a person must fix ends it."""
    hurried: bool
    """Somebody waits for this start, so `start_timeout` applies."""
    leased: bool
    may_run: Callable[[], bool]
    siblings: Collection[str]
