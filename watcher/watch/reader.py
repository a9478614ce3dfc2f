"""Drives the stream machine for one namespace: yields what it reads, and backs off when requests fail."""

import contextlib
import math
import threading
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from watcher.cluster.http.session import NoAnswer
from watcher.model.errors import (
    ApiError,
    ConfigError,
    Interrupted,
    Unreachable,
    Unreadable,
    WatcherError,
)
from watcher.model.observations import Listed, Opened, Relisting, Rewound, StreamItem, Watched
from watcher.model.text import describe
from watcher.runtime.backoff import delay_after
from watcher.runtime.clock import Clock
from watcher.runtime.logs import logger
from watcher.watch import machine
from watcher.watch.list_watch import GRACE, ListWatch, bad_start, in_the_future, position_lost
from watcher.watch.machine import Checking, Confirmed, Failed, Listing, Lost, Paged, Watching
from watcher.watch.pace import Pace
from watcher.watch.window import Window

if TYPE_CHECKING:
    from watcher.cluster.http.body import Body

# A watch that ends sooner with nothing to show has failed. Watches start at least half of this apart.
SHORTEST_WATCH = 1.0
# A server sends a watch's headers at once. After this many seconds, a gateway may be holding them.
HEADER_PATIENCE = 5.0
# What a gateway answers when it has given up waiting. 524 is Cloudflare's.
_GATEWAY_TIMEOUTS = (408, 502, 504, 524)


class Idle(Struct, gc=False):
    """All that has arrived on the watch is committed."""

    body: "Body"
    read_at: float
    """Until when events are to gather, on the monotonic clock, or 0."""
    until: float
    """When the server will end the watch."""

    def let_gather(self) -> None:
        if self.read_at:
            time.sleep(max(0.0, self.read_at - time.monotonic()))


class Reader:
    """`batches` and all that it calls are for one thread at a time. Others read the public attributes."""

    def __init__(
        self,
        name: str,
        source: ListWatch,
        state: machine.State,
        stop: threading.Event,
        clock: Clock,
        kind: str | None = None,
    ) -> None:
        self.source = source
        self.opened = False
        """Whether a watch has been accepted yet."""
        self.error: str | None = None
        self.heard: float | None = None
        self.resumed_at = math.inf
        """When it first watched, or last came back from an outage."""
        self.reconnects = 0
        self.repairs = 0
        self._about = {"watcher": name, **({"kind": kind} if kind else {})}
        self._state = state
        self._stop = stop
        self._clock = clock
        self._tells_idle = False
        self._pace = Pace()
        self._window = Window()

    def batches(self, strict: bool) -> Generator[StreamItem, None, None]:
        """Yield until `stop` is set. Asking for the next item says that the last one is committed.

        Faults of the server and the network are retried, and any other exception is raised. If `strict`, so
        is what a person must fix before the first watch. `source.session.abort()` wakes a read that waits.
        """
        return cast("Generator[StreamItem, None, None]", self.items(strict, tells_idle=False))

    def items(self, strict: bool, tells_idle: bool) -> Generator[StreamItem | Idle, None, None]:
        """Like `batches`. If `tells_idle`, nothing blocks after an `Idle` but a read of its body.

        That holds until the body has no socket any more. The consumer then does all the waiting.
        """
        self._tells_idle = tells_idle

        failures = 0
        # Not `retrying`, whose state belongs to the thread that began it.
        with contextlib.suppress(Interrupted), contextlib.closing(self.source.session):
            while True:
                try:
                    yield from self._until_a_good_watch()
                    failures = 0
                except WatcherError as error:
                    is_fatal = isinstance(error, ConfigError) and strict and not self.opened
                    if is_fatal or isinstance(error, Interrupted):
                        raise
                    self._check_stop()
                    failures += 1
                    self._report(error, delay := delay_after(failures, error))
                    self._stop.wait(delay)

    def _until_a_good_watch(self) -> Iterator[StreamItem | Idle]:
        """Return after a watch that worked, which ends the backoff. Raise on any other end."""
        has_listed = False
        while True:
            self._check_stop()
            state = self._state
            has_listed |= isinstance(state, Listing)
            try:
                if isinstance(state, Listing):
                    yield from self._list(state)
                elif isinstance(state, Checking):
                    self.source.check(state.position)
                    self._advance(Confirmed())
                else:
                    yield from self._watch(state)
                    return
            except Interrupted:
                raise
            except WatcherError as error:
                yield from self._recover(error)
                if has_listed or not position_lost(error):
                    raise self.source.explain(error) from None

    def _list(self, state: Listing) -> Iterator[StreamItem]:
        first = state.token is None
        if first and self.opened:
            yield Relisting()
            self._check_stop()
        if first and state.exact:
            self.source.check_start(state.exact)
        page = self.source.page(state.token, state.exact)
        yield Listed(self.source.namespace, page.observations, first, None if page.token else page.version)
        self._advance(Paged(page.version, page.token))

    def _watch(self, state: Watching) -> Iterator[StreamItem | Idle]:
        began = self._clock.now()
        in_doubt = bool(self.error) or not self.opened
        window = self._window.next(began, in_doubt)
        patience = HEADER_PATIENCE if in_doubt and not self._window.headers_are_held else None
        accepted = False

        def worked() -> bool:
            return self._state is not state or (accepted and self._clock.now() - began >= SHORTEST_WATCH)

        try:
            with self.source.watch(state.position, window, patience) as batches:
                accepted = True
                yield from self._accepted()
                yield from self._follow(batches, began + window)
        except (ApiError, Unreachable, Unreadable) as error:
            now = self._clock.now()
            if patience and not accepted and isinstance(error, NoAnswer):
                self._window.headers_are_held = True
                self._advance(Failed())
                return
            is_cut = isinstance(error, Unreachable) or getattr(error, "status", 0) in _GATEWAY_TIMEOUTS
            # If it was more than a limit on connections, the next request fails and is reported.
            is_routine = is_cut and (accepted or not in_doubt) and self._window.cut(now, now - began, window)
            if not (worked() or is_routine):
                raise
            yield from self._recover(error)
            if is_routine:
                self.reconnects += 1
            elif not position_lost(error):
                self._report(self.source.explain(error), 0)
        else:
            if not worked():
                raise Unreachable("the server ended the watch at once")
            self.heard = self._clock.now()
            age = self.heard - began
            if window * 0.95 < age < window + GRACE:
                self._advance(Confirmed())
            else:
                self._window.cut(self.heard, age, window)
                self._advance(Failed())
        if self._stop.wait(began + SHORTEST_WATCH / 2 - self._clock.now()):
            raise Interrupted

    def _follow(self, batches: Iterator[Watched | None], until: float) -> Iterator[Watched | Idle]:
        if self._tells_idle and not self.source.body.has_begun:
            yield Idle(self.source.body, 0, until)
        try:
            for batch in batches:
                if batch is not None:
                    self._pace.arrived(len(batch.observations))
                    yield batch
                    self.heard = self._clock.now()
                    self._state = Watching(batch.position)
                    self._check_stop()
                    continue
                pause = self._pace.pause(self._clock.now())
                idle = Idle(self.source.body, pause and time.monotonic() + pause, until)
                if self._tells_idle:
                    yield idle
                else:
                    idle.let_gather()
        except Exception:
            yield from self._last_idle()
            raise
        yield from self._last_idle()

    def _last_idle(self) -> Iterator[Idle]:
        if self._tells_idle:
            self.source.body.socket = None
            yield Idle(self.source.body, 0, 0)

    def _accepted(self) -> Iterator[StreamItem]:
        if self.error:
            logger(**self._about).info("watching again", namespace=self.source.namespace or None)
        if self.error or not self.opened:
            self.resumed_at = self._clock.now()
        self.heard, self.error = self._clock.now(), None
        if not self.opened:
            self.opened = True
            yield Opened()
            self._check_stop()

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise Interrupted

    def _advance(self, outcome: machine.Outcome) -> None:
        before, self._state = self._state, machine.step(self._state, outcome)
        if isinstance(outcome, Paged):
            self.heard = self._clock.now()
        if isinstance(self._state, Listing) and not isinstance(before, Listing):
            self.repairs += 1
            logger(**self._about).warning(
                "cannot resume the watch; listing again to deliver the difference",
                namespace=self.source.namespace or None,
                position=before.position,
            )

    def _recover(self, error: WatcherError) -> Iterator[StreamItem]:
        state = self._state
        self._check_stop()
        if isinstance(state, Listing) and state.exact and position_lost(error):
            raise bad_start(state.exact, error) from None
        if in_the_future(error):
            yield Rewound()
        if isinstance(error, ApiError) and error.status == 404:
            with contextlib.suppress(WatcherError):
                self.source.rediscover()
        self._advance(Lost() if position_lost(error) else Failed(isinstance(error, Unreadable)))

    def _report(self, error: BaseException, delay: float) -> None:
        self.error = describe(error)
        self.reconnects += 1
        logger(**self._about).warning(
            "the stream failed",
            namespace=self.source.namespace or None,
            error=self.error,
            retry_in=round(delay, 1),
        )
