"""Letting an idle worker read a watch, so that an event wakes one thread and not two.

Waking a thread costs more than handling an event does. So whenever the watch is `Idle`, the reader's thread
parks, and puts down the turn: the right to resume the reader. A worker with nothing to do picks the turn up,
waits on the socket itself, commits what arrives, and puts the turn down again before it runs a hook.

While nobody has the turn, the socket is in the parked thread's epoll set, so a slow hook never stops the
reading. Anything but a plain batch is left to the parked thread too, so a worker never waits for a server.
"""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from watcher.model.observations import StreamItem, Watched
from watcher.runtime.bell import Bell
from watcher.watch.reader import Idle

# Each takes two more descriptors, which a program with hundreds of watchers may not have to spare.
# It is not a Semaphore, whose lock a forked child could inherit while it is held.
_places = list(range(32 if hasattr(select, "epoll") else 0))
_LONGEST_WAIT = 3600


class SharedWatch:
    """One watcher's. `share` belongs to a reader's thread, `wait` to workers, and `wake` to any thread.

    `take(worker, batch)` commits a batch if that needs no waiting, and says whether it did.
    """

    def __init__(self, take: Callable[[int, Watched], bool]) -> None:
        self._take = take
        self._in_use = threading.Lock()
        self._turn = threading.Lock()
        self._turn.acquire()
        self._is_recalled = False
        self._left: StreamItem | Idle | Exception | None = None
        """What a worker has left for the reader's thread."""
        self._waiter: Bell | None = None
        self._latecomer: Bell | None = None
        """The bell of an idle worker that found the turn taken."""
        # It is re-entrant for a signal handler that sends a message.
        self._alarm_lock = threading.RLock()
        self._alarm: int | None = None

    @contextmanager
    def place(self, is_wanted: bool) -> Iterator[bool]:
        """Say whether the caller may `share`. Only one of a watcher's streams may."""
        with ExitStack() as undo:
            yield is_wanted and self._open(undo)

    def _open(self, undo: ExitStack) -> bool:
        if not self._in_use.acquire(blocking=False):
            return False
        undo.callback(self._in_use.release)
        try:
            undo.callback(_places.append, _places.pop())
            self._parking = undo.enter_context(select.epoll())
            self._alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        except (IndexError, OSError):
            # With no place or no descriptor left, the reader's thread does all the reading.
            return False
        undo.callback(self._close_alarm, self._alarm)
        self._alarm_alone = _poll_for(self._alarm)
        return True

    def _close_alarm(self, alarm: int) -> None:
        with self._alarm_lock:
            self._alarm = None
            os.close(alarm)

    def share(self, items: Iterator[StreamItem | Idle]) -> Iterator[StreamItem]:
        """Yield the items that no worker has taken."""
        for item in items:
            left = self._park(item, items) if isinstance(item, Idle) else item
            if isinstance(left, Exception):
                raise left
            if isinstance(left, Idle):
                left.let_gather()
            else:
                yield left
            # Or a page of a list would stay in memory while the next is read.
            del item, left

    def _park(self, idle: Idle, items: Iterator[StreamItem | Idle]) -> StreamItem | Idle | Exception:
        socket, timeout = idle.body.socket, idle.until - time.monotonic()
        if socket is None or timeout <= 0:
            return idle
        assert self._alarm is not None
        self._items, self._idle, self._socket = items, idle, socket
        self._left, self._is_recalled = None, False
        self._either = _poll_for(socket, self._alarm)
        self._parking.register(socket, select.EPOLLIN)
        self._turn.release()
        if latecomer := self._latecomer:
            # Or it would sleep until the next event, be done with that before we park, and be late again.
            latecomer.ring()
        self._parking.poll(timeout, 1)
        if not self._turn.acquire(blocking=False):
            self._is_recalled = True
            self._ring()
            self._turn.acquire()
        self._parking.unregister(socket)
        return self._idle if self._left is None else self._left

    def wait(self, worker: int, bell: Bell, timeout: float | None) -> None:
        """Wait as `bell.wait` does, but return as well after reading from the watch."""
        self._latecomer = bell
        if not (has_turn := self._pick_up_turn()):
            bell.wait(timeout)
        self._latecomer = None
        if not has_turn:
            return
        try:
            self._parking.unregister(self._socket)
            # A server sends a long line in pieces. Without a time limit, there is no need to return between.
            while self._is_readable(bell, timeout) and not self._read(worker) and timeout is None:
                pass
            if self._left is not None:
                self._is_recalled = True
            # A socket that is only read from always has room to write, which wakes the parked thread at once.
            self._parking.register(self._socket, select.EPOLLIN if self._left is None else select.EPOLLOUT)
        finally:
            self._turn.release()
        if bell.rung:
            bell.wait(0)

    def wake(self, bell: Bell) -> None:
        """Call it after ringing a bell that may have been given to `wait`."""
        if self._waiter is bell:
            self._ring()

    def _pick_up_turn(self) -> bool:
        if not self._turn.acquire(blocking=False):
            return False
        # Asked with the turn in hand: another worker may just have left a batch, which a read would lose.
        if is_recalled := self._is_recalled:
            self._turn.release()
        return not is_recalled

    def _ring(self) -> None:
        with self._alarm_lock:
            if self._alarm is not None:
                os.eventfd_write(self._alarm, 1)

    def _is_readable(self, bell: Bell, timeout: float | None) -> bool:
        if self._idle.read_at and (pause := self._idle.read_at - time.monotonic()) > 0:
            if timeout is not None and timeout <= pause:
                self._poll(self._alarm_alone, bell, timeout)
                return False
            if self._poll(self._alarm_alone, bell, pause) == self._alarm:
                return False
            timeout = timeout and timeout - pause
        return self._poll(self._either, bell, timeout) == self._socket

    def _poll(self, poll: "select.poll", bell: Bell, timeout: float | None) -> int | None:
        """Return the descriptor that is ready, the alarm first. A bell that has rung counts as the alarm."""
        self._waiter = bell
        if bell.rung:
            self._waiter = None
            return self._alarm
        ready = poll.poll(None if timeout is None else min(max(timeout, 0), _LONGEST_WAIT) * 1000)
        self._waiter = None
        for descriptor, _ in ready:
            if descriptor == self._alarm:
                os.eventfd_read(descriptor)
                return descriptor
        return self._socket if ready else None

    def _read(self, worker: int) -> bool:
        """Return whether anything came of it."""
        body, has_taken = self._idle.body, False
        body.may_wait = False
        item: StreamItem | Idle | Exception
        try:
            item = next(self._items)
            if isinstance(item, Watched) and (has_taken := self._take(worker, item)):
                item = next(self._items)
        except Exception as error:
            item = error
        body.may_wait = True
        if isinstance(item, Idle) and body.socket is not None:
            self._idle = item
            return has_taken
        self._left = item
        return True


def _poll_for(*descriptors: int) -> "select.poll":
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return poll
