"""Drives the stream machine for one namespace: makes its requests, and backs off when they fail."""

import contextlib
import random
import threading
import time
from collections.abc import Callable
from typing import Protocol

from watcher.model.backoff import retrying
from watcher.model.clock import Clock
from watcher.model.errors import (
    ApiError,
    ConfigError,
    Interrupted,
    JournalTaken,
    Unreachable,
    Unreadable,
    WatcherError,
)
from watcher.model.logs import describe, logger
from watcher.model.observations import Observation
from watcher.stream import machine
from watcher.stream.machine import Checking, Confirmed, Failed, Listing, Lost, Moved, Paged, Watching
from watcher.stream.pace import Pace
from watcher.stream.source import GRACE, Source, bad_start, in_the_future, position_lost

# The seconds that a watch lasts. They vary, so that many watchers do not reconnect together.
WINDOW = (70, 90)
# A watch that ends sooner with nothing to show has failed. Watches start at least half of this apart.
SHORTEST_WATCH = 1.0


class Sink(Protocol):
    """Where observations go. Each call returns once they are committed."""

    def wait_for_room(self) -> int: ...
    def listed(self, namespace: str, page: list[Observation], first: bool, version: str | None) -> None: ...
    def watched(self, namespace: str, batch: list[Observation], position: str) -> None: ...
    def rewound(self) -> None: ...


class Reader:
    """`run` and all that it calls belong to one thread. Others read the public attributes."""

    def __init__(
        self, name: str, source: Source, sink: Sink, state: machine.State, stop: threading.Event, clock: Clock
    ) -> None:
        self.source = source
        self.opened = False
        """Whether a watch has been accepted yet."""
        self.error: str | None = None
        self.heard: float | None = None
        self.reconnects = 0
        self.repairs = 0
        self._name = name
        self._sink = sink
        self._state = state
        self._stop = stop
        self._clock = clock
        self._pace = Pace()

    def run(self, strict: bool, on_open: Callable[[], None]) -> None:
        """Read until `stop` is set. If `strict`, raise what a person must fix before the first watch."""
        self._on_open = on_open

        def should_retry(error: BaseException) -> bool:
            fatal = isinstance(error, ConfigError) and strict and not self.opened
            return (
                isinstance(error, Exception)
                and not fatal
                and not isinstance(error, Interrupted | JournalTaken)
            )

        with contextlib.suppress(Interrupted), contextlib.closing(self.source.session):
            while not self._stop.is_set():
                retrying(self._stop, should_retry, self._report)(self._until_a_good_watch)

    def _until_a_good_watch(self) -> None:
        """Return after a watch that worked, which ends the backoff. Raise on any other end."""
        has_listed = False
        while True:
            state = self._state
            has_listed |= isinstance(state, Listing)
            try:
                if isinstance(state, Listing):
                    self._list(state)
                elif isinstance(state, Checking):
                    self.source.check(state.position)
                    self._advance(Confirmed())
                else:
                    return self._watch(state)
            except (Interrupted, JournalTaken):
                raise
            except Exception as error:
                self._recover(error)
                if has_listed or not position_lost(error):
                    raise self.source.explain(error) from None

    def _list(self, state: Listing) -> None:
        first = state.token is None
        if first and self.opened:
            self._sink.wait_for_room()
        if first and state.exact:
            self.source.check_start(state.exact)
        page = self.source.page(state.token, state.exact)
        self._sink.listed(
            self.source.namespace, page.observations, first, None if page.token else page.version
        )
        self._advance(Paged(page.version, page.token))

    def _watch(self, state: Watching) -> None:
        window = random.randint(*WINDOW)
        began = self._clock.now()
        accepted = False

        def on_open() -> None:
            nonlocal accepted
            if self.error:
                logger(watcher=self._name).info("watching again", namespace=self.source.namespace or None)
            self.heard, self.error = self._clock.now(), None
            accepted = True
            if not self.opened:
                self.opened = True
                self._on_open()

        def worked() -> bool:
            return self._state is not state or (accepted and self._clock.now() - began >= SHORTEST_WATCH)

        try:
            self.source.watch(state.position, window, on_open, self._take, self._idle)
        except (ApiError, Unreachable, Unreadable) as error:
            if not worked():
                raise
            self._recover(error)
            if not position_lost(error):
                self._report(self.source.explain(error), 0)
        else:
            if not worked():
                raise Unreachable("the server ended the watch at once")
            self.heard = self._clock.now()
            self._advance(Confirmed() if abs(self.heard - began - window) < GRACE else Failed())
        if self._stop.wait(began + SHORTEST_WATCH / 2 - self._clock.now()):
            raise Interrupted

    def _take(self, batch: list[Observation], position: str) -> None:
        self._pace.arrived(len(batch))
        while True:
            room = self._sink.wait_for_room() if batch else 0
            part, batch = batch[:room], batch[room:]
            reached = part[-1].version if batch else position
            self._sink.watched(self.source.namespace, part, reached)
            self._advance(Moved(reached))
            if not batch:
                return

    def _idle(self) -> None:
        if pause := self._pace.pause(self._clock.now()):
            time.sleep(pause)

    def _advance(self, outcome: machine.Outcome) -> None:
        before, self._state = self._state, machine.step(self._state, outcome)
        if isinstance(outcome, Paged | Moved):
            self.heard = self._clock.now()
        if isinstance(self._state, Listing) and not isinstance(before, Listing):
            self.repairs += 1
            logger(watcher=self._name).warning(
                "cannot resume the watch; listing again to deliver the difference",
                namespace=self.source.namespace or None,
                position=before.position,
            )

    def _recover(self, error: Exception) -> None:
        state = self._state
        if self._stop.is_set():
            raise Interrupted
        if isinstance(state, Listing) and state.exact and position_lost(error):
            raise bad_start(state.exact, error) from None
        if in_the_future(error):
            self._sink.rewound()
        if isinstance(error, ApiError) and error.status == 404:
            with contextlib.suppress(WatcherError):
                self.source.rediscover()
        self._advance(Lost() if position_lost(error) else Failed(isinstance(error, Unreadable)))

    def _report(self, error: BaseException, delay: float) -> None:
        self.error = describe(error)
        self.reconnects += 1
        logger(watcher=self._name).warning(
            "the stream failed",
            namespace=self.source.namespace or None,
            error=self.error,
            retry_in=round(delay, 1),
        )
