"""Waking a thread."""

import contextlib
import queue
import threading


class Bell:
    """One thread waits, and any may ring. Unlike `threading.Event`, it is safe in a signal handler."""

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    @property
    def rung(self) -> bool:
        return not self._rings.empty()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, timeout: float | None) -> bool:
        """Return whether it has rung since the last wait."""
        try:
            self._rings.get(timeout=None if timeout is None else max(0.0, timeout))
        except queue.Empty:
            return False
        return True


class Flag(threading.Event):
    """An event that is never cleared. It takes a tenth of the memory, and each watcher has several."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with contextlib.suppress(RuntimeError):
            self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set and self._gate.acquire(timeout=-1 if timeout is None else max(0.0, timeout)):
            # For the next one that waits.
            self.set()
        return self._is_set

    def __repr__(self) -> str:
        return f"<Flag {'set' if self._is_set else 'unset'}>"
