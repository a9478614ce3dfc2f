"""Logging the hooks that have been running for too long."""

import sys
import threading
import traceback
from collections.abc import Mapping

from watcher.behaviour.dependencies import Dependencies
from watcher.behaviour.event_loops import suspended_at
from watcher.behaviour.instance import Instance
from watcher.delivery.worker import Worker


class Watchdog:
    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies = dependencies
        spec = dependencies.spec
        limits = ((spec.cls._watcher_slow_after, self._slow), (spec.settings.stuck_after, self._stuck))
        self._limits = [(limit, report) for limit, report in limits if limit is not None]
        self._reported: dict[tuple[int, object], float] = {}

    def check(self, threads: Mapping[Worker, threading.Thread]) -> float | None:
        """Return when the next hook can have run for too long."""
        now = self._dependencies.clock.now()
        deadlines = [now + limit for limit, _ in self._limits if threads]
        for worker, thread in threads.items():
            if (instance := worker.instance) is None or (since := instance.busy_since) is None:
                continue
            for limit, report in self._limits:
                if now - since < limit:
                    deadlines.append(since + limit)
                elif self._reported.get((worker.index, report)) != since:
                    self._reported[worker.index, report] = since
                    report(instance, thread, round(now - since, 1))
        return min(deadlines, default=None)

    def _slow(self, instance: Instance, thread: threading.Thread, seconds: float) -> None:
        if entry := instance.entry:
            log = self._dependencies.log(entry)
            log.warning("a call is still running; this object's later events wait", seconds=seconds)

    def _stuck(self, instance: Instance, thread: threading.Thread, seconds: float) -> None:
        if frame := sys._current_frames().get(thread.ident or 0):
            stack = "".join(traceback.format_stack(frame)) + suspended_at(instance.awaiting)
            self._dependencies.log(instance.entry).error(
                "a hook is stuck", seconds=seconds, stack=stack.rstrip()
            )
