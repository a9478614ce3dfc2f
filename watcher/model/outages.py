"""Which exceptions say that a service is unreachable or busy. Pure.

Libraries' classes are known by name, so that none has to be imported or even installed.
"""

import errno
from collections.abc import Iterator
from typing import Any

from watcher.model.text import safe_str

BUSY_STATUSES = (429, 502, 503, 504)

_UNREACHABLE = {
    "builtins.ConnectionAbortedError",
    "builtins.ConnectionRefusedError",
    "builtins.ConnectionResetError",
    "builtins.TimeoutError",
    "http.CannotSendRequest",
    "http.IncompleteRead",
    "httpx.NetworkError",
    "httpx.RemoteProtocolError",
    "httpx.TimeoutException",
    "requests.ChunkedEncodingError",
    "requests.ConnectionError",
    "requests.RetryError",
    "requests.Timeout",
    "smtplib.SMTPServerDisconnected",
    "socket.gaierror",
    "ssl.SSLEOFError",
    "urllib3.ProtocolError",
    "urllib3.TimeoutError",
    "watcher.Unreachable",
}
_NO_ROUTE = (errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)
# A broken connection, too many connections, and a server that is stopping or starting.
_POSTGRES_STATES = ("08", "53300", "57P01", "57P02", "57P03", "57P05")
# libpq gives no code for a connection that the server has refused.
_POSTGRES_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba.conf")
# Many libraries wrap a socket's error with no `from`, but in a class of their own. These are slips.
_SLIPS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)


def outage_behind(error: BaseException) -> BaseException | None:
    """Return the exception that tells of an outage: this one, or one that has led to it."""
    chain = list(_chain(error))
    if any("ssl.SSLCertVerificationError" in _names(each) for each in chain):
        return None
    return next(filter(_is_outage, chain), None)


def is_dead_connection(outage: BaseException) -> bool:
    """Whether it comes from a connection that never reconnects, so that every later call fails too."""
    names, text = _names(outage), safe_str(outage)
    if "psycopg.OperationalError" in names:
        return "the connection is closed" in text or "the connection is lost" in text
    # After a failed request, an HTTPConnection waits for the reply for ever.
    return bool(names & {"smtplib.SMTPServerDisconnected", "http.CannotSendRequest"})


def retry_after_header(outage: BaseException) -> str | None:
    headers = getattr(_reply(outage), "headers", None)
    value = headers.get("Retry-After") if headers else None
    return value if isinstance(value, str) else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """What a traceback shows, from the last exception to the first, or to a slip in an `except` block."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        is_cut = error.__suppress_context__ or isinstance(error, _SLIPS)
        error = error.__cause__ if is_cut else error.__context__


def _is_outage(error: BaseException) -> bool:
    names = _names(error)
    if names & _UNREACHABLE or type(error) is ConnectionError:
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_outage, error.exceptions))
    if "psycopg.OperationalError" in names:
        if state := getattr(error, "sqlstate", None):
            return str(state).startswith(_POSTGRES_STATES)
        return not any(refusal in safe_str(error) for refusal in _POSTGRES_REFUSALS)
    # asyncio sums up the failures at a name's several addresses in one plain OSError.
    if type(error) is OSError:
        return error.errno in _NO_ROUTE or safe_str(error).startswith("Multiple exceptions: ")
    reply = _reply(error)
    return any(getattr(reply, name, None) in BUSY_STATUSES for name in ("status", "status_code"))


def _reply(error: BaseException) -> Any:
    """httpx and requests attach the reply. The errors of urllib, aiohttp and kubernetes stand for it."""
    response = getattr(error, "response", None)
    return error if response is None else response


def _names(error: BaseException) -> set[str]:
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(error).__mro__}
