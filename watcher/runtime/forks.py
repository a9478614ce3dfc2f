"""Making an object fit for use in the child of a `fork()`.

The child has copies of the parent's sockets and locks, but none of the threads that were using them.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_owners: weakref.WeakValueDictionary[tuple[int, Callable[[Any], None]], Any] = weakref.WeakValueDictionary()


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each forked child, for as long as the owner lives. It must take no lock."""
    _owners[id(owner), reset] = owner


def _reset_all() -> None:
    for (_, reset), owner in list(_owners.items()):
        reset(owner)


os.register_at_fork(after_in_child=_reset_all)
