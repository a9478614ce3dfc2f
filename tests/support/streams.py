"""Watching with a Recorder, and checking the exact sequence of what it is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from tests.support.recorder import Record, Recorder
from tests.support.waiting import wait_for
from watcher import Cluster, Event, WatcherRef
from watcher.runtime.backoff import delay_after
from watcher.watch import reader


class Watch:
    def __init__(self, record: Record, ref: WatcherRef) -> None:
        self.record = record
        self.ref = ref
        self._taken = 0

    def expect(self, *expected: str, origin: str = "watch") -> list[Event]:
        """Check and return the next events, each written as "created NAME"."""
        __tracebackhide__ = True
        start, end = self._taken, self._taken + len(expected)
        wait_for(lambda: len(self.record.events) >= end, lambda: (self.record.seen[start:], self.ref.status))
        assert self.record.seen[start:end] == [(*line.split(), origin) for line in expected]
        self._taken = end
        return self.record.events[start:end]

    def wait_for_error(self, text: str = "") -> None:
        wait_for(lambda: (error := self.ref.status.stream_error) and text in error, lambda: self.ref.status)


@contextmanager
def watching(cluster: Cluster, cls: type[Recorder] = Recorder, **options: Any) -> Iterator[Watch]:
    """Run a watcher whose backoff stays short, however long a fault lasts."""
    record = Record()
    with (
        mock.patch.object(reader, "delay_after", partial(delay_after, longest=0.4)),
        cls.start_link(record, cluster=cluster, **options) as ref,
    ):
        yield Watch(record, ref)
