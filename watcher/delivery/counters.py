"""The counters behind a watcher's status."""

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

Labels = tuple[tuple[str, str], ...]

HOOK_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0)
_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*")


class Counts(TypedDict):
    """The fields of Status that delivery knows."""

    pending: int
    oldest_pending: float | None
    oldest_failing: float | None
    paused: bool
    events: dict[tuple[str, str], int]
    hook_seconds: float
    hook_calls: dict[float, int]
    tallies: dict[tuple[str, Labels], int]


class Counters:
    """Its owner holds the lock."""

    def __init__(self) -> None:
        self.events: Counter[tuple[str, str]] = Counter()
        self._tallies: Counter[tuple[str, Labels]] = Counter()
        self._hook_seconds = 0.0
        self._calls = [0] * (len(HOOK_BUCKETS) + 1)

    def count_call(self, seconds: float) -> None:
        self._hook_seconds += seconds
        self._calls[bisect.bisect_left(HOOK_BUCKETS, seconds)] += 1

    def tally(self, name: str, labels: Mapping[str, str]) -> None:
        key = (name, tuple(sorted((label, str(value)) for label, value in labels.items())))
        if key not in self._tallies and (
            "watcher" in labels or not all(map(_NAME.fullmatch, (name, *labels)))
        ):
            raise ValueError("a tally's name and labels are letters, digits and _, and no label is 'watcher'")
        self._tallies[key] += 1

    def snapshot(
        self, pending: int, oldest_pending: float | None, oldest_failing: float | None, paused: bool
    ) -> Counts:
        return Counts(
            pending=pending,
            oldest_pending=oldest_pending,
            oldest_failing=oldest_failing,
            paused=paused,
            events={(str(type), outcome): n for (type, outcome), n in self.events.items()},
            hook_seconds=self._hook_seconds,
            hook_calls=dict(zip((*HOOK_BUCKETS, math.inf), itertools.accumulate(self._calls), strict=True)),
            tallies=dict(self._tallies),
        )
