"""Waiting for a condition."""

import inspect
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long, and a busy machine must not fail a sound one.
TIMEOUT = 30.0


def wait_for(
    condition: Callable[[], T | None], what: str | Callable[[], object] = "", *, timeout: float = TIMEOUT
) -> T:
    """Return the condition's first true value. An `AssertionError` from it counts as "not yet".

    The failure shows `what` (called at that time, if it can be), the condition's source, and the values of
    the local variables that it uses.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        try:
            if value := condition():
                return value
            last: object = value
        except AssertionError as error:
            last = error
        if time.monotonic() >= deadline:
            heading = f"gave up after {timeout:g} s: {what() if callable(what) else what}"
            raise AssertionError("\n".join([heading, *_describe(condition), f"last result: {last!r}"]))
        time.sleep(pause)
        pause = min(pause * 2, 0.05)


def _describe(condition: Callable[[], object]) -> list[str]:
    try:
        source = inspect.getsource(condition).strip()
        variables = inspect.getclosurevars(condition).nonlocals
    except (OSError, TypeError, ValueError):
        return [repr(condition)]
    return [source, *(f"  {name} = {value!r:.2000}" for name, value in variables.items())]
