"""What users write, for mypy. An ignore comment marks a mistake that it must find: unused ones fail."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, assert_type

from watcher import (
    SYNCED,
    Cluster,
    Continue,
    Duration,
    Event,
    EventType,
    FunctionInvoker,
    NoReply,
    Request,
    Result,
    Retry,
    Stop,
    Supervisor,
    Watcher,
    connect,
    option,
)
from watcher.testing import Harness


@dataclass
class Count:
    seen: int = 0


class Counter(Watcher[Count]):
    kind = "Pod"
    namespace = ["a", "b"]
    label_selector = {"app": "web"}
    events = [EventType.CREATED, "modified"]
    fields = ["spec"]
    debounce = timedelta(seconds=1)
    resync = 300
    retry_for = None
    journal = Path("journal.db")
    url: str = option()
    cooldown: Duration = option(60)

    def init(self, start: int) -> Continue[Count]:
        return Continue("load", Count(start))

    def handle_event(self, event_type: EventType, pod: dict[str, Any], count: Count) -> Result[Count]:
        assert_type(self.url, str)
        self.log.info("changed", paths=[change.path for change in self.event.changes])
        if self.cache.get("a") is None or not self.once("key", within=self.cooldown):
            raise Retry(after=5)
        return Stop("normal", count) if count.seen else NoReply(count, timeout=1)

    def handle_info(self, message: object, count: Count) -> None:
        if message is SYNCED and not self.stopping.is_set():
            self.send_after(1, "tick").cancel()

    def handle_continue(self, step: str, count: Count) -> Count:
        return count

    def terminate(self, reason: object, count: Count) -> None:
        self.tally("ends", clean="yes")


class Async(Watcher[list[str]]):
    kind = "Pod"

    async def init(self, arg: None) -> list[str]:
        return []

    async def handle_event(self, event_type: str, obj: dict[str, Any], names: list[str]) -> Result[list[str]]:
        await asyncio.to_thread(self.cluster.get, "Node", "a")
        return NoReply([*names, obj["metadata"]["name"]])

    async def terminate(self, reason: Any, names: list[str]) -> None:
        pass


class AnyState(Watcher):
    def handle_event(self, event_type: EventType, obj: dict[str, Any], state: int) -> int:
        return state + 1


class Notifier(FunctionInvoker):
    kind = "Pod"
    url = "https://example.com"
    format = "cloudevents"
    channel: str = option("#alerts")

    def build_request(self, event: Event) -> Request | None:
        return Request({"channel": self.channel}) if event.old is None else super().build_request(event)


class Mistaken(Watcher[Count]):
    workers = "many"  # type: ignore[assignment]

    def init(self, arg: Any) -> NoReply[str]:  # type: ignore[override]
        return NoReply("not a Count")

    def handle_info(self, message: Any, state: str) -> None:  # type: ignore[override]
        pass


def use() -> None:
    assert_type(Harness(Counter, 0, url="u").state, Count)
    with Counter.start_link(0, cluster=Cluster(context="test"), url="u") as ref:
        assert_type(ref.status.pending, int)
    with Supervisor([Async.child_spec(restart="permanent"), Notifier.child_spec()]) as supervisor:
        supervisor.wait(timeout=timedelta(seconds=1))
    with connect("Pod", "default", existing=True) as events:
        assert_type(next(events), Event)
