"""Loggers that follow the program's structlog configuration, and need none."""

import logging
import sys
import traceback
from typing import Any, cast

import structlog
from structlog.typing import FilteringBoundLogger as Logger

from watcher.model.errors import WatcherError
from watcher.model.secrets import hide_urls

__all__ = ["Logger", "describe", "format_traceback", "logger", "printable"]

_UNCONFIGURED = structlog.make_filtering_bound_logger(logging.INFO)


class _StandardError:
    """Writes to whatever sys.stderr is now. Unconfigured, structlog would use the program's output."""

    def __getattr__(self, level: str) -> Any:
        return lambda line: sys.stderr.write(f"{line}\n")


_PLAIN: list[structlog.typing.Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    # The plain formatter, since the others print local variables.
    structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
]


def logger(**context: Any) -> Logger:
    if structlog.is_configured():
        return cast(Logger, structlog.get_logger("watcher").bind(**context))
    return _UNCONFIGURED(_StandardError(), _PLAIN, context)  # type: ignore[call-arg]


def describe(error: BaseException) -> str:
    """One line for a log or a status."""
    if isinstance(error, WatcherError) and str(error):
        return str(error)
    # A SyntaxError has indented lines before its message, and notes come after any.
    lines = traceback.format_exception_only(error)
    return hide_urls(next(line for line in lines if not line.startswith(" ")).strip())


def printable(text: str) -> str:
    """Put a space for each character that could steer a terminal, or that a database would refuse."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_traceback(error: BaseException) -> str:
    """The traceback as text, so that no log processor can reach the frames' variables."""
    return hide_urls("".join(traceback.format_exception(error)).rstrip())
