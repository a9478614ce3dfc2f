"""The thread that gives an idle run a thread again."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from watcher.model.errors import WatcherError
from watcher.runtime.threads import THREAD_RETRY, start_thread


class Waker:
    """A run is woken under a lock or in a signal handler, where no thread can be started."""

    def __init__(self) -> None:
        self._attempts = queue.SimpleQueue[Callable[[], bool] | None]()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> bool:
        """Start its thread unless that has been done, and return whether it runs."""
        with self._lock, contextlib.suppress(WatcherError):
            self._thread = self._thread or start_thread("watcher waker", self._run)
        return self._thread is not None

    def call(self, attempt: Callable[[], bool]) -> None:
        """Have `attempt` called until it returns True. This takes no lock."""
        self._attempts.put(attempt)

    def stop(self) -> None:
        self._attempts.put(None)
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        while attempt := self._attempts.get():
            if not attempt():
                self._attempts.put(attempt)
                time.sleep(THREAD_RETRY / max(1, self._attempts.qsize()))
