"""A function for senders to call: an HTTP/1.1 server that notes each path and name, and answers 200.

SIGUSR1 makes it answer 503 and note nothing, until SIGUSR2.
"""

import argparse
import asyncio
import re
import signal
import socket

import orjson

from tests.bench.probe import Probe, in_background

CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"


def delivery(path, name):
    return f"{path} {name}"


class Connection(asyncio.Protocol):
    is_down = False

    def __init__(self, see, delay):
        self._see = see
        self._delay = delay
        self._buffer = b""

    def connection_made(self, transport):
        self._transport = transport
        # asyncio does this by itself only for listeners that it made.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data):
        self._buffer += data
        head, separator, body = self._buffer.partition(b"\r\n\r\n")
        if not separator or len(body) < int(CONTENT_LENGTH.search(head)[1]):
            return
        self._buffer = b""
        call = delivery(head.split(b" ", 2)[1].decode(), orjson.loads(body)["metadata"]["name"])
        if self.is_down:
            self._transport.write(UNAVAILABLE)
        elif self._delay:
            asyncio.get_running_loop().call_later(self._delay, self._answer, call)
        else:
            self._answer(call)

    def _answer(self, call):
        self._transport.write(REPLY)
        self._see(call)


async def listen(listener, see, delay):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(see, delay), sock=listener, backlog=1024)
    await server.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0, help="seconds that the function takes")
    delay = parser.parse_args().delay
    probe = Probe(linger=0.1)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: setattr(Connection, "is_down", number == signal.SIGUSR1))
    listener = socket.create_server(("127.0.0.1", 0))
    in_background(lambda: asyncio.run(listen(listener, probe.see, delay)))
    probe.serve(greeting=f"http://127.0.0.1:{listener.getsockname()[1]}")


if __name__ == "__main__":
    main()
