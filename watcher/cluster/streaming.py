"""The body of a long reply, read straight from the connection.

httpx yields a body chunk by chunk, through several layers, and does not say whether another chunk has already
arrived. A watch needs all that has arrived in one piece, and must not wait for more.
"""

import re
from collections.abc import Callable, Generator, Iterator
from functools import partial

import httpcore
import httpx

from watcher.cluster.transport import Stream

# The line break that ends a chunk counts as the start of the next, so that no data waits for it.
_chunk_head = re.compile(rb"\r\n([0-9A-Fa-f]{1,16})[ \t]*(?:;[^\r\n]*)?\r\n").match
_LONGEST_CHUNK_HEAD = 4096
_CUT_SHORT = "the connection closed in the middle of the reply"


def arrivals(response: httpx.Response, most: int, timeout: Callable[[], float]) -> Iterator[bytes]:
    """Yield all that has arrived of a body, about `most` bytes at most, each time that something has.

    The request must have had `leave_body_unread`. `timeout` gives the seconds that the next read may wait.
    """
    stream: Stream = response.extensions["network_stream"]
    read = partial(_read, stream, most, timeout)
    # h11 has refused any other transfer coding, and any length that is not a number.
    if "Transfer-Encoding" in response.headers:
        stream.unread((yield from _chunks(read)))
        # To httpx the body is now an empty one. Once it has read that, it can use the connection again.
        response.read()
    elif "Content-Length" in response.headers:
        left = int(response.headers["Content-Length"])
        while left:
            if not (data := read()[:left]):
                raise httpx.RemoteProtocolError(_CUT_SHORT)
            left -= len(data)
            yield data
    else:
        yield from iter(read, b"")


def _read(stream: Stream, most: int, timeout: Callable[[], float]) -> bytes:
    try:
        return stream.read(most, timeout())
    except (httpcore.TimeoutException, httpcore.NetworkError) as error:
        raise httpx.ReadError(str(error)) from None


def _chunks(read: Callable[[], bytes]) -> Generator[bytes, None, bytes]:
    """Yield the data of a chunked body, and return the bytes from its last, empty chunk on."""
    rest, left = b"\r\n", 0
    while received := read():
        data, at = rest + received, 0
        pieces = []
        while True:
            if left:
                piece = data[at : at + left]
                pieces.append(piece)
                at += len(piece)
                left -= len(piece)
            head = _chunk_head(data, at)
            if not head or not (left := int(head[1], 16)):
                break
            at = head.end()
        if pieces:
            yield b"".join(pieces)
        rest = data[at:]
        if head:
            return rest[2:]
        if rest.find(b"\n", 2) >= 0 or len(rest) > _LONGEST_CHUNK_HEAD:
            raise httpx.RemoteProtocolError("a chunk of the reply has no valid length")
    raise httpx.RemoteProtocolError(_CUT_SHORT)
