"""Runs one of the loop's tasks on the caller's thread."""

import time

from watcher.runtime.bell import Bell


class Driver:
    def __init__(self):
        self._bell = Bell()
        self.wake = self._bell.ring

    def run(self, steps):
        for wait in steps:
            self._bell.wait(min(wait.until - time.monotonic(), 3600))
