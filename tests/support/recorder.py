"""A watcher that writes down what its hooks are given."""

import threading
from typing import Any, NamedTuple

from tests.support.waiting import wait_for
from watcher import SYNCED, Event, Watcher


class Seen(NamedTuple):
    type: str
    name: str
    origin: str


class Record:
    """The argument of a Recorder. It outlasts the instances."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.messages: list[Any] = []
        self.reasons: list[Any] = []
        self.synced = threading.Event()

    @property
    def seen(self) -> list[Seen]:
        return [Seen(event.type, event.obj["metadata"]["name"], event.origin) for event in self.events]

    def wait_for(self, count: int) -> list[Seen]:
        wait_for(lambda: len(self.events) >= count)
        return self.seen


class Recorder(Watcher[Record]):
    """Start it as `Recorder.start_link(Record(), cluster=..., namespace=...)`."""

    kind = "ConfigMap"

    def handle_event(self, event_type, obj, record):
        record.events.append(self.event)

    def handle_info(self, message, record):
        record.messages.append(message)
        if message is SYNCED:
            record.synced.set()

    def terminate(self, reason, record):
        record.reasons.append(reason)
