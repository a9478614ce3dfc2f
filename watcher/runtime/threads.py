"""Starting a thread, in a process that may have thousands."""

import sys
import threading
from collections.abc import Callable

from watcher.model.errors import WatcherError

# Each thread that waits for the GIL wakes once in every switch interval. A thousand of them at the default
# 5 ms leave no CPU for the thread that has it, so the process stalls for minutes after one burst of events.
_SWITCH_INTERVAL_PER_THREAD = 50e-6
# How soon to try again when a thread could not be started.
THREAD_RETRY = 0.2

_owns_process = False


def own_process() -> None:
    """Let the switch interval follow the number of threads. Not for a library: it is the whole process's."""
    global _owns_process
    _owns_process = True


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    if _owns_process:
        interval = threading.active_count() * _SWITCH_INTERVAL_PER_THREAD
        if interval > sys.getswitchinterval():
            sys.setswitchinterval(interval)
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise WatcherError(
            f"cannot start the thread {name!r}: {error}. Raise the limit on processes or on memory."
        ) from error
    return thread
