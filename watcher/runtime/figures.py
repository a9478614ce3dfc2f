"""The counters behind a watcher's status."""

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping

from watcher.runtime.status import HOOK_BUCKETS, Labels

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*")


class Figures:
    """Its owner holds the lock."""

    def __init__(self) -> None:
        self.events: Counter[tuple[str, str]] = Counter()
        self.tallies: Counter[tuple[str, Labels]] = Counter()
        self.restarts = 0
        self.hook_seconds = 0.0
        self._calls = [0] * (len(HOOK_BUCKETS) + 1)

    def count_call(self, seconds: float) -> None:
        self.hook_seconds += seconds
        self._calls[bisect.bisect_left(HOOK_BUCKETS, seconds)] += 1

    def hook_calls(self) -> dict[float, int]:
        return dict(zip((*HOOK_BUCKETS, math.inf), itertools.accumulate(self._calls), strict=True))

    def tally(self, name: str, labels: Mapping[str, str]) -> None:
        key = (name, tuple(sorted((label, str(value)) for label, value in labels.items())))
        if key not in self.tallies and (
            "watcher" in labels or not all(map(_NAME.fullmatch, (name, *labels)))
        ):
            raise ValueError("a tally's name and labels are letters, digits and _, and no label is 'watcher'")
        self.tallies[key] += 1
