"""An idle worker reads the watch, and leaves all that could keep it waiting to the reader's thread."""

import errno
import os
import queue
import select
import threading
import time
from contextlib import closing
from unittest.mock import Mock

import pytest

from tests.support.logins import serving
from tests.support.recorder import Record, Recorder
from tests.support.waiting import TIMEOUT, wait_for
from tests.watch.test_reader import changes
from watcher.cluster.client import ClusterInfo
from watcher.model.observations import Resource, Watched
from watcher.runtime.bell import Bell
from watcher.runtime.clock import Clock
from watcher.watch.list_watch import ListWatch
from watcher.watch.machine import Watching
from watcher.watch.pace import Pace
from watcher.watch.reader import Idle, Reader
from watcher.watch.shared_watch import SharedWatch

pytestmark = pytest.mark.skipif(not hasattr(select, "epoll"), reason="only Linux shares a watch")


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Rig:
    """The test's own thread is the worker."""

    def __init__(self):
        self.to_send, self.requests = queue.SimpleQueue(), []
        self.taken, self.refusal = [], None
        self.errors = []
        self.bell = Bell()
        self.shared = SharedWatch(self.take)

    def take(self, worker, batch):
        if isinstance(self.refusal, Exception):
            raise self.refusal
        if not self.refusal:
            self.taken.append((batch.position, "worker"))
        return not self.refusal

    def serve(self, request):
        self.requests.append(request.path)
        if "watch=true" in request.path:
            request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            while data := self.to_send.get(timeout=TIMEOUT):
                request.wfile.write(data)

    def read(self, reader):
        try:
            with self.shared.place(True) as is_shared, closing(reader.items(False, is_shared)) as items:
                for item in self.shared.share(items):
                    if isinstance(item, Watched):
                        self.taken.append((item.position, "reader"))
        except Exception as error:
            self.errors.append(error)

    def send_to_the_worker(self, data, timeout=TIMEOUT):
        def send():
            wait_for(lambda: self.shared._waiter)
            self.to_send.put(data)

        wait_for(lambda: not self.shared._turn.locked())
        sender = threading.Thread(target=send, name="test-sender")
        sender.start()
        self.shared.wait(0, self.bell, timeout)
        sender.join()


@pytest.fixture
def rig():
    rig, stop = Rig(), threading.Event()
    with serving(lambda request: rig.serve(request)) as url:
        nodes = Resource("", "v1", "nodes", "Node", False)
        source = ListWatch(ClusterInfo(None, None, url), Recorder.child_spec(Record()).settings, nodes, "")
        reader = Reader("nodes", source, Watching("1"), stop, Clock())
        thread = threading.Thread(target=rig.read, args=[reader], name="test-reader")
        thread.start()
        rig.to_send.put(chunk(changes("2")))
        wait_for(lambda: rig.taken.pop() if rig.taken else None)
        yield rig
        stop.set()
        source.session.abort()
        thread.join(TIMEOUT)
        for _ in rig.requests:
            rig.to_send.put(None)
        assert not thread.is_alive()
    assert rig.shared._parking.closed
    assert rig.shared._alarm is None


def test_an_idle_worker_reads_and_the_readers_thread_does_while_it_is_busy(rig):
    rig.send_to_the_worker(chunk(changes("3")))
    rig.to_send.put(chunk(changes("4")))
    wait_for(lambda: len(rig.taken) == 2)
    rig.send_to_the_worker(chunk(changes("5")))
    assert rig.taken == [("3", "worker"), ("4", "reader"), ("5", "worker")]


def test_a_second_stream_of_the_watcher_is_left_to_its_own_thread(rig):
    with rig.shared.place(True) as is_shared:
        other = rig.shared.share(iter([Watched("other", [], "8"), Watched("other", [], "9")]))
        assert (is_shared, next(other).position) == (False, "8")
        rig.send_to_the_worker(chunk(changes("3")))
        assert next(other).position == "9"
    assert rig.taken == [("3", "worker")]


@pytest.mark.parametrize("cut", [1, 20])
def test_half_a_line_does_not_keep_the_worker(rig, cut):
    data = chunk(changes("3"))
    rig.send_to_the_worker(data[:cut])
    rig.send_to_the_worker(data[cut:])
    assert rig.taken == [("3", "worker")]


@pytest.mark.parametrize("ending", [b"0\r\n\r\n", None, chunk(b"nonsense\n")], ids=["end", "cut", "nonsense"])
def test_the_readers_thread_makes_the_next_request(rig, ending, monkeypatch):
    asking = queue.SimpleQueue()
    monkeypatch.setattr(ListWatch, "check", lambda *_: asking.put(threading.current_thread().name))
    rig.send_to_the_worker(ending)
    if ending:
        # The server's handler is still waiting for more to send.
        rig.to_send.put(None)
    assert asking.get(timeout=TIMEOUT) == "test-reader"


@pytest.mark.parametrize("ending", [b"0\r\n\r\n", b"nonsense\r\n"], ids=["end", "nonsense"])
@pytest.mark.parametrize("by_worker", [True, False])
def test_an_early_end_is_noticed_though_the_connection_stays_open(rig, ending, by_worker, monkeypatch):
    asking = threading.Event()
    monkeypatch.setattr(ListWatch, "check", lambda *_: asking.set())
    (rig.send_to_the_worker if by_worker else rig.to_send.put)(chunk(changes("3")) + ending)
    # The server hangs up after TIMEOUT.
    assert asking.wait(TIMEOUT / 2)


def test_the_worker_does_not_wait_for_the_last_line_break_of_a_reply(rig):
    rig.send_to_the_worker(chunk(changes("3")) + b"0\r\n")
    assert rig.taken == [("3", "worker")]


def test_a_batch_that_has_to_wait_goes_to_the_readers_thread(rig):
    rig.refusal = "no room"
    rig.send_to_the_worker(chunk(changes("3")))
    assert wait_for(lambda: rig.taken) == [("3", "reader")]


def test_a_worker_that_found_the_turn_taken_is_told_when_it_is_free(rig, monkeypatch):
    late = threading.Thread(target=rig.shared.wait, args=[0, rig.bell, None], name="test-worker")

    def come_late(*_):
        late.start()
        wait_for(lambda: rig.shared._latecomer)
        return 0

    wait_for(lambda: not rig.shared._turn.locked())
    monkeypatch.setattr(Pace, "pause", come_late)
    rig.to_send.put(chunk(changes("3")))
    wait_for(lambda: late.ident and not late.is_alive())


def test_the_worker_lets_a_busy_stream_gather_and_still_keeps_its_timers(rig, monkeypatch):
    wait_for(lambda: not rig.shared._turn.locked())
    pauses = [3600]
    monkeypatch.setattr(Pace, "pause", lambda *_: pauses.pop() if pauses else 0)
    monkeypatch.setattr(Idle, "let_gather", lambda _: None)
    rig.send_to_the_worker(chunk(changes("3")))
    rig.send_to_the_worker(chunk(changes("4")), timeout=1)
    wait_for(lambda: len(rig.taken) == 2)
    assert rig.taken == [("3", "worker"), ("4", "reader")]


@pytest.mark.parametrize("who", ["worker", "reader"])
def test_what_has_gathered_is_read_after_the_pause(rig, monkeypatch, who):
    wait_for(lambda: not rig.shared._turn.locked())
    monkeypatch.setattr(Pace, "pause", lambda *_: 0.2)
    began = time.monotonic()
    rig.send_to_the_worker(chunk(changes("3")))
    (rig.send_to_the_worker if who == "worker" else rig.to_send.put)(chunk(changes("4")))
    wait_for(lambda: len(rig.taken) == 2)
    assert rig.taken[1] == ("4", who)
    assert time.monotonic() - began >= 0.2


def test_an_error_in_the_commit_ends_the_reading_as_it_would_on_the_readers_thread(rig):
    rig.refusal = OSError("no memory")
    rig.send_to_the_worker(chunk(changes("3")))
    assert wait_for(lambda: rig.errors) == [rig.refusal]


def test_a_message_or_a_timer_ends_the_workers_wait(rig):
    def ring():
        wait_for(lambda: rig.shared._waiter)
        rig.bell.ring()
        rig.shared.wake(rig.bell)

    wait_for(lambda: not rig.shared._turn.locked())
    rig.shared.wait(0, rig.bell, 0.01)
    ringer = threading.Thread(target=ring, name="test-ringer")
    ringer.start()
    rig.shared.wait(0, rig.bell, None)
    ringer.join()
    assert not rig.bell.rung
    assert rig.taken == []


def test_hundreds_of_watchers_do_not_use_up_the_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    places = [SharedWatch(bool).place(True) for _ in range(300)]
    shared = sum(place.__enter__() for place in places)
    used = len(os.listdir("/proc/self/fd")) - before
    for place in places:
        place.__exit__(None, None, None)
    assert shared == 32
    assert used <= 64


def test_a_watch_is_read_unshared_when_no_descriptor_is_left(monkeypatch):
    shared = SharedWatch(bool)
    with monkeypatch.context() as patch:
        patch.setattr(os, "eventfd", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
        with shared.place(True) as is_shared:
            assert not is_shared
    assert shared._parking.closed
    with shared.place(True) as is_shared:
        assert is_shared
