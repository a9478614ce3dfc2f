"""What a reply means for its event, and how much of the reply may be shown. Pure."""

import re
from collections.abc import Collection
from typing import NamedTuple

import httpx

from watcher.cluster.http.proxy import ProxyRefused
from watcher.invoker.circuit_breaker import Blame
from watcher.model.redactor import Redactor
from watcher.model.secrets import hide_urls

# These come from what stands before a function: a router learns of a new function late, and credentials
# and proxies get mended.
_PASSING = frozenset({401, 403, 404, 407, 408, 421, 425, 426, 429})
# What Go's server and nginx say, with a 400, before any function has seen the request.
_WANTS_TLS = re.compile(rb"HTTP request (to an HTTPS server|was sent to HTTPS port)")
_LONGEST_QUOTE = 300


class Reply(NamedTuple):
    status: int
    url: httpx.URL
    """Where the reply came from."""
    location: httpx.URL | None = None
    retry_after: str | None = None
    body: bytes = b""
    credentials: Collection[str] = ()
    """The parts of the request that must not be quoted."""


class Failure(NamedTuple):
    """The event must come again."""

    blame: Blame
    advice: str = ""


def is_accepted(reply: Reply, accept: Collection[int], through_router: bool) -> bool:
    status = reply.status
    if 200 <= status < 300 or status == 303 or status in accept:
        return True
    return through_router and 300 <= status < 400 and not _moves_the_route(reply)


def _moves_the_route(reply: Reply) -> bool:
    """Whether the same path is offered at another address, as by a gateway that insists on HTTPS."""
    there, here = reply.location, reply.url
    return there is not None and there != here and there.path.rstrip("/") == here.path.rstrip("/")


def failure_in(reply: Reply, through_router: bool, is_cloudevent: bool) -> Failure | None:
    """For a reply that is not an acceptance. None says that the function has refused the event."""
    status = reply.status
    if status == 500 or (status == 409 and is_cloudevent):
        return Failure("event")
    if 300 <= status < 400:
        target = f" to {hide_urls(str(reply.location))}" if reply.location else ""
        return Failure(
            "destination",
            f", a redirect{target} that is not followed. Give the final address as "
            f"'{'router' if through_router else 'url'}', or return Request(..., accept=[{status}]) "
            "from build_request if this reply means success",
        )
    if status == 401 and through_router:
        return Failure(
            "destination",
            ". If the router refused it, set FISSION_INTERNAL_AUTH_SECRET to the key 'secret' of "
            "Fission's Secret fission-internal-auth, and check this machine's clock",
        )
    if status == 400 and reply.url.scheme == "http" and _WANTS_TLS.search(reply.body):
        return Failure("destination", ", since that port speaks TLS. Begin the address with https://")
    return None if 400 <= status < 500 and status not in _PASSING else Failure("destination")


def why_unanswered(error: httpx.TransportError) -> tuple[str, str]:
    """For a call that got no reply: what stands for its status, and as much of its cause as may be shown."""
    status = str(error.status) if isinstance(error, ProxyRefused) else type(error).__name__
    # The text of any other error may quote the request or the reply.
    is_ours = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
    return status, str(error) if is_ours else ""


def excerpt(text: str, values: Collection[str]) -> str:
    """Return the start of a text, without these values or any long part of one."""
    return hide_urls(Redactor(values).hide(text))[:_LONGEST_QUOTE]
