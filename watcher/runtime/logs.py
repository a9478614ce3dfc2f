"""Loggers that follow the program's structlog configuration, and need none. Logging never raises."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, cast

import structlog
from structlog.typing import EventDict, Processor
from structlog.typing import FilteringBoundLogger as Logger

from watcher.model.redactor import HIDDEN
from watcher.model.secrets import hide_urls, looks_secret
from watcher.model.text import Hide, describe, format_traceback, printable, printable_lines, safe_str

__all__ = ["Logger", "console_processors", "hiding_logger", "logger"]

_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"} - {"exc_info", "stack_info"}
_UNCONFIGURED = structlog.make_filtering_bound_logger(logging.INFO)


class _StandardError:
    """Writes to whatever sys.stderr is now. Unconfigured, structlog would use the program's output."""

    def __getattr__(self, level: str) -> Any:
        return lambda line: sys.stderr.write(f"{line}\n")


def console_processors(colors: bool, sort_keys: bool) -> list[Processor]:
    """The end of a chain that writes for a terminal, which no text in the line can then steer."""
    return [
        structlog.processors.format_exc_info,
        _only_printable,
        # The plain formatter, since the others print local variables.
        structlog.dev.ConsoleRenderer(
            colors=colors, sort_keys=sort_keys, exception_formatter=structlog.dev.plain_traceback
        ),
    ]


def _only_printable(logger: object, level: str, line: EventDict) -> EventDict:
    def shown(name: str, value: object) -> object:
        if isinstance(value, str):
            return printable_lines(value) if name in ("exception", "stack") else printable(value)
        text = str(value) if name == "event" else repr(value)
        return value if text.isprintable() else printable(text)

    return {printable(name): shown(name, value) for name, value in line.items()}


def _avoid_record_attributes(logger: object, level: str, line: EventDict) -> EventDict:
    """`logging` refuses an `extra` that has one of its own attributes, so `name` becomes `name_`."""
    return {f"{name}_" if name in _RECORD_ATTRIBUTES else name: value for name, value in line.items()}


def _configured_processors() -> list[Processor]:
    """The program's own list and no copy where that can be, since `capture_logs` changes it in place."""
    configured: list[Processor] = structlog.get_config()["processors"]
    *earlier, last = configured or [structlog.processors.KeyValueRenderer()]
    if getattr(last, "__name__", "") in ("render_to_log_kwargs", "render_to_log_args_and_kwargs"):
        return [*earlier, _avoid_record_attributes, last]
    return configured


_PLAIN: list[Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    *console_processors(colors=False, sort_keys=True),
]


class _Hiding:
    """A chain of processors that begins by hiding Secrets' values. `bind` hands it on to the next logger."""

    def __init__(self, hider: Callable[[], Hide | None], ours: EventDict, rest: Iterable[Processor]) -> None:
        self.hider, self._ours, self._rest = hider, dict(ours), rest

    def __iter__(self) -> Iterator[Processor]:
        yield lambda logger, level, line: self.hidden(line)
        yield from self._rest

    def hidden(self, line: EventDict) -> EventDict:
        if (hide := self.hider()) is None:
            return line
        line = {
            k: v if k == "exc_info" or self._ours.get(k) is v else _hidden(v, hide) for k, v in line.items()
        }
        if error := line.get("exc_info"):
            error = error[1] if isinstance(error, tuple) else sys.exception() if error is True else error
            if isinstance(error, BaseException) and (trace := format_traceback(error, hide)).count(HIDDEN):
                del line["exc_info"]
                line["exception"] = trace
        return line


def _hidden(value: Any, hide: Hide) -> Any:
    """A value that gives nothing away keeps its type, for the processors that follow."""
    if isinstance(value, str):
        return hide(value)
    if isinstance(value, bool | None):
        return value
    if isinstance(value, dict | list | tuple):
        with contextlib.suppress(RecursionError):
            if isinstance(value, dict):
                parts: Any = {_hidden(name, hide): _hidden(item, hide) for name, item in value.items()}
            else:
                parts = (tuple if isinstance(value, tuple) else list)(_hidden(item, hide) for item in value)
            return value if parts == value else parts
    for convert in (repr, str):
        if (shown := hide(text := safe_str(value, convert))) != text:
            return shown
    return value


def logger(**context: Any) -> Logger:
    """A structlog logger. A line that it cannot process or write goes to standard error, as plain text."""
    return _logger(context, lambda processors: processors)


def hiding_logger(hider: Callable[[], Hide | None], /, **context: Any) -> Logger:
    """As `logger`. For each line, `hider()` gives what hides Secrets' values, or None if none is known."""
    return _logger(context, functools.partial(_Hiding, hider, context))


def _logger(context: dict[str, Any], chain: Callable[[list[Processor]], Iterable[Processor]]) -> Logger:
    if structlog.is_configured():
        try:
            wrapper = _guarded(structlog.get_config()["wrapper_class"])
            lazy = structlog.wrap_logger(
                None, chain(_configured_processors()), wrapper_class=wrapper, logger_factory_args=("watcher",)
            )
            return cast(Logger, lazy.bind(**context))
        except Exception as error:
            _write_plain(error, ("warning", "the configured logger cannot be made"), context)
    return cast(Logger, _guarded(_UNCONFIGURED)(_StandardError(), chain(_PLAIN), context))


@functools.cache
def _guarded(wrapper: Any) -> Any:
    """Subclass a structlog wrapper class at the one method that all its lines pass through."""
    if not hasattr(wrapper, "_proxy_to_logger"):
        return wrapper

    def proxy(self: Any, /, *words: Any, **fields: Any) -> Any:
        try:
            return wrapper._proxy_to_logger(self, *words, **fields)
        except Exception as error:
            failure = error
        # Outside the except block, so that exc_info=True still means the caller's exception.
        hide = self._processors.hider() if isinstance(self._processors, _Hiding) else None
        return _write_plain(failure, words, {**structlog.get_context(self), **fields}, hide or str)

    # structlog takes as the call site the first frame whose module's name does not start with "structlog".
    scope = {**globals(), "__name__": "structlog_guard"}
    unseen = FunctionType(proxy.__code__, scope, closure=proxy.__closure__)
    return type(wrapper.__name__, (wrapper,), {"_proxy_to_logger": unseen})


def _write_plain(
    failure: Exception, words: tuple[Any, ...], fields: dict[str, Any], hide: Hide = str
) -> None:
    shown = [safe_str(word) for word in words]
    for name, value in fields.items():
        if name == "exc_info" and value is True:
            value = sys.exception()
        # The processors that were skipped may include one that masks credentials.
        shown.append(f"{name}={HIDDEN if looks_secret(name, '') else safe_str(value, repr)}")
    line = printable(hide_urls(hide(f"{' '.join(shown)} (logging failed: {describe(failure)})")))
    for stream in filter(None, (sys.stderr, sys.__stderr__)):
        with contextlib.suppress(Exception):
            stream.write(f"{line}\n")
            return
