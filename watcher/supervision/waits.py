"""Which watcher waits for which to end, so that a hook never waits for itself."""

import contextlib
import contextvars
import threading
from collections.abc import Collection, Iterator

# A context variable, since asyncio.to_thread() carries it along.
_owner = contextvars.ContextVar[object]("watcher_owner", default=None)
_inside = contextvars.ContextVar("watcher_inside", default=False)
_lock = threading.Lock()
_waits: list[tuple[object, Collection[object]]] = []


@contextlib.contextmanager
def working_for(owner: object) -> Iterator[None]:
    """Say that `owner` cannot end before this thread does."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


@contextlib.contextmanager
def holding_a_watcher() -> Iterator[None]:
    """Say that this thread may hold a watcher's lock, for a signal handler that runs on top of it."""
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


def interrupted() -> bool:
    """Whether the caller is such a signal handler. It can neither take that lock nor wait."""
    return _inside.get()


@contextlib.contextmanager
def waiting_for(others: Collection[object]) -> Iterator[bool]:
    """Yield whether this thread can wait for them: False if one is its owner, or waits for its owner."""
    me = _owner.get()
    if me is None or interrupted():
        yield not interrupted()
        return
    wait = (me, others)
    with _lock:
        reached, edge = set(), set(others)
        while edge:
            reached |= edge
            edge = {other for waiter, awaited in _waits if waiter in edge for other in awaited} - reached
        if possible := me not in reached:
            _waits.append(wait)
    try:
        yield possible
    finally:
        if possible:
            with _lock:
                _waits.remove(wait)
