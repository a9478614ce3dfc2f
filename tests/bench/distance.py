"""A port on loopback that is as far from another as a server across a network."""

import socket
import sys
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Thread

from tests.bench.probe import in_background
from tests.bench.processes import Python
from watcher.testing.server import LOOPBACK


@contextmanager
def distant(port, round_trip):
    """Yield a port that leads to `port`. The process is its own, so that writers cannot slow it down."""
    with Python("the delaying proxy", "-m", __name__, port, round_trip) as proxy:
        if not (line := proxy.process.stdout.readline()):
            raise proxy.broken("did not start")
        yield int(line)


def receive(source, under_way, delay):
    """Each piece is delayed by itself, which adds latency and does not limit the bandwidth."""
    with suppress(OSError):
        while data := source.recv(1 << 20):
            under_way.put((time.monotonic() + delay, data))
    under_way.put(None)


def deliver(under_way, sink):
    with suppress(OSError):
        for due, data in iter(under_way.get, None):
            # An event loop would round this up to whole milliseconds.
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def serve(listener, port, delay):
    while True:
        ends = (listener.accept()[0], socket.create_connection((LOOPBACK, port)))
        for source, sink in (ends, ends[::-1]):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            under_way = SimpleQueue()
            Thread(target=receive, args=(source, under_way, delay), name="receive", daemon=True).start()
            Thread(target=deliver, args=(under_way, sink), name="deliver", daemon=True).start()


def main():
    listener = socket.create_server((LOOPBACK, 0))
    in_background(lambda: serve(listener, int(sys.argv[1]), float(sys.argv[2]) / 2))
    print(listener.getsockname()[1], flush=True)
    # It ends with the benchmark, however that ends.
    sys.stdin.read()


if __name__ == "__main__":
    main()
