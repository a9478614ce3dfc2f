"""Runs one of the loop's tasks on the caller's thread."""

import select
import time

from watcher.runtime.loop import Wait

_LOOK_AGAIN = 0.005


class Driver:
    def __init__(self):
        self._is_woken = False

    def wake(self):
        self._is_woken = True

    def run(self, steps):
        assert not list(self.items(steps))

    def items(self, steps):
        """Sit out each wait that the generator yields, and yield the rest."""
        try:
            for item in steps:
                if not isinstance(item, Wait):
                    yield item
                    continue
                sockets = [] if item.socket is None else [item.socket]
                while not self._is_woken and time.monotonic() < item.until:
                    if select.select(sockets, [], [], _LOOK_AGAIN)[0]:
                        break
                self._is_woken = False
        finally:
            steps.close()
