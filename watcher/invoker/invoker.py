"""`FunctionInvoker`: turns each change into a request, and each reply into done, Retry or Reject."""

import os
import threading
import time
import weakref
from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import httpx
import msgspec

from watcher.behaviour.watcher import HookResult, S, Watcher
from watcher.invoker import request as formats
from watcher.invoker.circuit_breaker import CircuitBreaker, pause
from watcher.invoker.request import Request, function_path
from watcher.invoker.sender import Sender, checked_url
from watcher.model.backoff import parse_retry_after
from watcher.model.durations import Duration
from watcher.model.errors import ConfigError
from watcher.model.events import Event, EventType
from watcher.model.options import option, wrong_value
from watcher.model.outcomes import Reject, Retry
from watcher.model.pool import StatelessPool
from watcher.model.settings import DNS_LABEL

# A router learns of a new function late, and credentials get mended.
_PASSING = frozenset({401, 403, 404, 408, 429})
_LONGEST_RETRY_AFTER = 3600.0

# The cache is what the workers of one running watcher share, and no other watcher.
_breakers: weakref.WeakKeyDictionary[object, CircuitBreaker] = weakref.WeakKeyDictionary()
_breakers_lock = threading.Lock()


def sender_for(url: httpx.URL, options: Mapping[str, Any], secret: str | None = None) -> Sender:
    """Raise ConfigError if `timeout`, `ca_file` or `token_file` is wrong. This connects to nothing."""
    given = options["timeout"]
    timeout = given.total_seconds() if isinstance(given, timedelta) else given
    if not timeout > 0:
        raise wrong_value("timeout", "a duration longer than zero", given)
    ca_file, token_file = (
        Path(path) if path else None for path in (options["ca_file"], options["token_file"])
    )
    return Sender(url, timeout, ca_file, token_file, secret)


class FunctionInvoker(Watcher[S]):
    """POSTs each change to `url`, or to `function` through Fission's `router`.

    Override `build_request` to send something else. A subclass that overrides `init` or `terminate` should
    call the inherited one, which check the options and close the connections.
    """

    url: str | None = option(None)
    router: str | None = option(None)
    function: str | None = option(None)
    function_namespace: str = option("default")
    function_alias: str | None = option(None)
    function_version: str | None = option(None)
    format: Literal["fission", "cloudevents"] = option("fission")
    timeout: Duration = option(60)
    token_file: str | os.PathLike[str] | None = option(None)
    ca_file: str | os.PathLike[str] | None = option(None)
    hmac_secret: str | None = option(None)
    send_secret_values: bool = option(False)

    workers: int = StatelessPool(8)
    # `timeout` ends a call that hangs, and a restart would not cure the function.
    stuck_after = None

    _watcher_slow_after = 60.0
    _watcher_methods = {"build_request": ("event",), "after_call": ("status", "delivered")}

    def build_request(self, event: Event) -> Request | None:
        """Return what to send for an event, or None to send nothing. It is called for each attempt."""
        return formats.fission(event) if self.format == "fission" else formats.cloudevents(event, self.name)

    def after_call(self, status: str, delivered: bool) -> None:
        """Called after each call, with its status code or the class of its error."""

    def init(self, arg: Any, /) -> HookResult[S]:
        _ = self._sender
        return super().init(arg)

    def handle_event(self, event_type: EventType, obj: dict[str, Any], state: S, /) -> HookResult[S]:
        if not self.send_secret_values:
            self.event = self.event.redacted()
        request = self.build_request(self.event)
        if not isinstance(request, Request | None):
            raise TypeError(f"build_request must return a Request or None; got a {type(request).__name__}")
        if request is not None:
            self._deliver(request, self.event.id)
        return None

    def terminate(self, reason: Any, state: S, /) -> object:
        if "_sender" in vars(self):
            self._sender.close()
        return None

    def _deliver(self, request: Request, id: str) -> None:
        breaker = self._breaker
        if not breaker.admits(id, self.now()):
            after = pause(id, self.event.attempt)
            raise Retry(after, why=f"the function is failing: {breaker.fault}", counted=breaker.refuses(id))
        body = request.body.encode() if isinstance(request.body, str) else request.body
        body = body if isinstance(body, bytes) else msgspec.json.encode(body)
        try:
            reply = self._sender.post(request.url, {**request.headers, "X-Watcher-Event-Id": id}, body)
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            # Its text quotes the header.
            raise Reject("a header of the request holds a character that HTTP cannot carry") from None
        except httpx.TransportError as error:
            if self.stopping.is_set():
                raise Retry(why="the watcher is stopping", counted=False) from None
            reached = isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout)
            detail = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            raise self._failed(id, type(error).__name__, detail, reached, None) from None
        status = reply.status
        if status >= 500 or status in _PASSING:
            raise self._failed(id, str(status), "", True, parse_retry_after(reply.retry_after, time.time()))
        if breaker.answered(id):
            self.log.info("the function answers again")
        self._note(str(status), 200 <= status < 400)
        if not 200 <= status < 400:
            raise Reject(f"the function answered {status}: {reply.start}")

    def _failed(self, id: str, status: str, detail: str, reached: bool, after: float | None) -> Retry:
        if self._breaker.failed(id, status, reached):
            self.log.warning("the function is failing; events wait", url=self._where, error=status + detail)
        self._note(status, False)
        after = min(after, _LONGEST_RETRY_AFTER) if after else None
        return Retry(after, why=f"the call to {self._where} failed: {status}{detail}", counted=reached)

    def _note(self, status: str, delivered: bool) -> None:
        self.tally("deliveries", status=status)
        self.after_call(status, delivered)

    @property
    def _where(self) -> str:
        return f"{self._sender.url.scheme}://{self._sender.url.netloc.decode()}"

    @cached_property
    def _breaker(self) -> CircuitBreaker:
        with _breakers_lock:
            return _breakers.setdefault(self.cache, CircuitBreaker())

    @cached_property
    def _sender(self) -> Sender:
        secret = self.hmac_secret or (None if self.url else os.environ.get("FISSION_INTERNAL_AUTH_SECRET"))
        sender = sender_for(self._destination(), vars(self), secret)
        self.at_stop(sender.abort_soon)
        return sender

    def _destination(self) -> httpx.URL:
        router = self.router or os.environ.get("ROUTER_INTERNAL_URL")
        if self.url and not (self.router or self.function):
            return checked_url("option 'url'", self.url)
        if self.url or not (router and self.function):
            raise ConfigError(
                f"{type(self).__name__} needs either the option 'url', or both 'router' and 'function'.\n"
                "Set them in the class, or use --set url=... or WATCHER_SET_URL."
            )
        if self.function_alias and self.function_version:
            raise ConfigError("set either option 'function_alias' or 'function_version', and not both.")
        for name in ("function", "function_namespace", "function_alias", "function_version"):
            if (value := getattr(self, name)) is not None and not DNS_LABEL.fullmatch(value):
                raise wrong_value(name, "a DNS label: lower-case letters, digits and '-'", value)
        base = checked_url("option 'router'", router)
        path = function_path(
            self.function_namespace, self.function, self.function_alias or self.function_version
        )
        return base.copy_with(path=base.path.rstrip("/") + path)
