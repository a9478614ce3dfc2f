"""A transport for short calls, which speaks HTTP through `http.client` over the same sockets.

Most of a reconciler's CPU goes into its requests, and httpcore and h11 take more for each. Proxies
and watches still need those two.
"""

import contextlib
import http.client
import io
import ssl
import time
from collections.abc import Iterator
from typing import Any, cast

import httpcore
import httpx

from watcher.cluster.transport import KEEP_ALIVE, Network, Stream

_PIECE = 65536
_FAULTS = (httpcore.TimeoutException, httpcore.NetworkError, http.client.HTTPException)


class CallTransport(httpx.BaseTransport):
    """One kept-alive connection to one origin, for one request at a time."""

    def __init__(self, tls: ssl.SSLContext | None, tls_name: str | None) -> None:
        self.network = Network(tls, tls_name)
        self._stream: Stream | None = None
        self._idle_since = 0.0

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        limits = request.extensions["timeout"]
        connection = http.client.HTTPConnection("")
        try:
            target = request.extensions.get("target") or request.url.raw_path
            connection.putrequest(request.method, target.decode(), skip_host=True, skip_accept_encoding=True)
            for name, value in request.headers.raw:
                connection.putheader(cast(str, name), value)
        except (ValueError, http.client.InvalidURL):
            raise httpx.LocalProtocolError("the request holds a character that HTTP cannot carry") from None
        try:
            connection.sock = _Socket(self._connected(request.url, limits["connect"]), limits["read"])
            connection.endheaders(request.read())
            reply = connection.getresponse()
        except BaseException as error:
            self.close()
            raise _as_httpx(error) from None
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply.getheaders()]
        return httpx.Response(reply.status, headers=headers, stream=_Body(self, reply))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    def keep_alive(self) -> None:
        self._idle_since = time.monotonic()

    def _connected(self, url: httpx.URL, timeout: float) -> Stream:
        # An idle connection has something to read only if the server has closed it.
        if self._stream and (
            time.monotonic() > self._idle_since + KEEP_ALIVE or self._stream.get_extra_info("is_readable")
        ):
            self.close()
        if self._stream is None:
            host, is_secure = url.raw_host.decode(), url.scheme == "https"
            stream = self.network.connect_tcp(host, url.port or (443 if is_secure else 80), timeout)
            if is_secure:
                assert self.network.tls, "the credentials of an https server have a context"
                stream = stream.start_tls(self.network.tls, host, timeout)
            self._stream = cast(Stream, stream)
        return self._stream


class _Body(httpx.SyncByteStream):
    def __init__(self, transport: CallTransport, reply: http.client.HTTPResponse) -> None:
        self._transport = transport
        self._reply = reply
        self._is_whole = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            while piece := self._reply.read1(_PIECE):
                yield piece
        except _FAULTS as error:
            raise _as_httpx(error) from None
        if self._reply.length:
            raise httpx.RemoteProtocolError("the connection closed in the middle of the reply")
        self._is_whole = True

    def close(self) -> None:
        if self._is_whole and not self._reply.will_close:
            self._transport.keep_alive()
        else:
            self._transport.close()


class _Socket(io.RawIOBase):
    """What `http.client` uses of a socket. The transport, and not this, closes the connection."""

    def __init__(self, stream: Stream, timeout: float) -> None:
        self._stream = stream
        self._timeout = timeout

    def sendall(self, data: bytes) -> None:
        # A server may have answered and closed without reading it all.
        with contextlib.suppress(httpcore.WriteError):
            self._stream.write(data, self._timeout)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, _PIECE)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(room := len(buffer), self._timeout)
        self._stream.unread(data[room:])
        buffer[: min(room, len(data))] = data[:room]
        return min(room, len(data))

    def close(self) -> None:
        pass


def _as_httpx(error: BaseException) -> BaseException:
    if isinstance(error, http.client.RemoteDisconnected):
        return httpx.RemoteProtocolError("the server closed it without a reply")
    if isinstance(error, http.client.HTTPException):
        # Its text quotes what the peer has sent.
        return httpx.RemoteProtocolError("the reply is cut short, or is not HTTP")
    if isinstance(error, _FAULTS):
        same: type[Exception] = getattr(httpx, type(error).__name__)
        return same(str(error))
    return error
