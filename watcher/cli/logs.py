"""The log of a process that we own: on standard error, and never with local variables."""

import io
import logging
import sys

import structlog

from watcher.runtime.logs import console_processors


def configure_logs(level: str, format: str | None) -> None:
    if (own := sys.__stdout__) and own is sys.stdout and isinstance(own.buffer, io.FileIO):
        # Under PYTHONUNBUFFERED, the rest of a short write is dropped without an error, as on a full disk.
        whole = io.BufferedWriter(io.FileIO(own.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(whole, own.encoding, own.errors)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # In a pipe, what a hook prints would otherwise wait in a buffer, and be lost at a kill.
        sys.stdout.reconfigure(line_buffering=True)
    terminal = sys.stderr.isatty()
    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
    ]
    if format == "console" or (format is None and terminal):
        processors += [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            *console_processors(colors=terminal, sort_keys=False),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
