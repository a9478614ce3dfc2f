"""A port on loopback that is as far from another as a server across a network."""

import asyncio
import sys
import time
from contextlib import contextmanager, suppress

from tests.bench.processes import Python
from watcher.testing.server import LOOPBACK


@contextmanager
def distant(port, round_trip):
    """Yield a port that leads to `port`. The process is its own, so that writers cannot slow it down."""
    with Python("the delaying proxy", "-m", __name__, port, round_trip) as proxy:
        if not (line := proxy.process.stdout.readline()):
            raise proxy.broken("did not start")
        yield int(line)


async def carry(source, sink, delay):
    """Delay each piece by itself, so that this adds latency and does not limit the bandwidth."""
    under_way = asyncio.Queue()

    async def deliver():
        while (piece := await under_way.get())[1]:
            await asyncio.sleep(piece[0] - time.monotonic())
            sink.write(piece[1])
        sink.close()

    delivery = asyncio.create_task(deliver())
    with suppress(OSError):
        while data := await source.read(1 << 20):
            under_way.put_nowait((time.monotonic() + delay, data))
    under_way.put_nowait((0, b""))
    await delivery


async def serve(port, round_trip):
    async def link(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(LOOPBACK, port)
        delay = round_trip / 2
        await asyncio.gather(carry(from_client, to_server, delay), carry(from_server, to_client, delay))

    server = await asyncio.start_server(link, LOOPBACK, 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    # It ends with the benchmark, however that ends.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
