"""When a watcher restarts, and when it is given up. Pure."""

from collections import Counter, deque

from watcher.behaviour.spec import Restart

_EVENTS = -1


def restarts_after(restart: Restart, clean: bool) -> bool:
    """Whether fresh instances follow a hook's `Stop`."""
    return restart == "permanent" or (restart == "transient" and not clean)


class FailureBudget:
    """What has gone wrong since a hook last succeeded.

    An event that succeeds clears all of it. A message clears only what other hooks than `handle_event` did,
    since a timer that ticks says nothing about the events.
    """

    def __init__(self, limit: int) -> None:
        self.latest: str | None = None
        self.stops = 0
        self._limit = limit
        self._latest_of_event: str | None = None
        self._by_worker: Counter[int] = Counter()
        self._crashing: set[str] = set()
        self._lost: set[str] = set()

    def succeeded(self, in_event: bool) -> None:
        if in_event:
            self._latest_of_event = None
            self._crashing.clear()
            self._lost.clear()
        of_events = 0 if in_event else self._by_worker[_EVENTS]
        self._by_worker = +Counter({_EVENTS: of_events})
        self.latest, self.stops = self._latest_of_event, 0

    def failed(self, worker: int, summary: str, in_event: bool = False, counts: bool = True) -> None:
        """Note a crash outside an event, or an unclean `Stop`."""
        self._by_worker += Counter({_EVENTS if in_event else worker: counts})
        self.latest = summary
        if in_event:
            self._latest_of_event = summary

    def event_crashed(self, uid: str, summary: str, first: bool, given_up: bool) -> None:
        """An object counts only if no event has succeeded since its first crash."""
        self.latest = self._latest_of_event = summary
        if first:
            self._crashing.add(uid)
        if given_up and uid in self._crashing:
            self._lost.add(uid)

    @property
    def count(self) -> int:
        # One message reaches every worker, and is one failure however many it crashes.
        return max(self._by_worker.values(), default=0) + len(self._lost)

    @property
    def is_spent(self) -> bool:
        one_bad_object = not self._by_worker and len(self._lost) <= 1
        return self.count >= self._limit and not one_bad_object


class RestartRate:
    """Finds a loop of restarts that looks like progress."""

    def __init__(self, workers: int) -> None:
        self._times: deque[float] = deque(maxlen=20 * workers)

    def is_racing(self, now: float) -> bool:
        """Note a restart, and return whether there have been 20 for each worker within a second."""
        self._times.append(now)
        return len(self._times) == self._times.maxlen and now - self._times[0] < 1
