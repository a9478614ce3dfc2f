"""Waking a thread."""

import queue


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
