"""The log of a process that we own: on standard error, and never with local variables."""

import io
import logging
import sys
import threading
import warnings
from typing import Any

import structlog

from watcher.behaviour.used_secrets import process_hider
from watcher.model.redactor import HIDDEN
from watcher.model.text import describe, format_traceback, safe_str
from watcher.runtime.logs import console_processors, logger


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


def hide_secrets_in_pythons_output() -> None:
    """Cover `logging` with whatever handlers, warnings, and the exceptions that nobody catches."""
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def thread_crashed(crash: threading.ExceptHookArgs) -> None:
        if crash.exc_type is not SystemExit:
            _log_uncaught("a thread crashed", crash.exc_value)

    def hidden_warning(*arguments: Any, **options: Any) -> str:
        return (process_hider() or str)(format_warning(*arguments, **options))

    logging.setLogRecordFactory(lambda *arguments, **options: _hidden(make_record(*arguments, **options)))
    warnings.formatwarning = hidden_warning
    # The user's module may have set hooks of its own, as an error tracker does.
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = thread_crashed
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = lambda ignored: _log_uncaught("Python ignored an exception", ignored.exc_value)


def _hidden(record: logging.LogRecord) -> logging.LogRecord:
    if (hide := process_hider()) is None:
        return record
    try:
        text = record.getMessage()
    except Exception:
        # `logging` would print the arguments that do not fit.
        text = f"{safe_str(record.msg)} {safe_str(record.args, repr)}"
    if (shown := hide(text)) != text:
        record.msg, record.args = shown, ()
    if (
        record.exc_info
        and (error := record.exc_info[1])
        and HIDDEN in (trace := format_traceback(error, hide))
    ):
        record.exc_info, record.exc_text = None, trace
    return record


def _log_uncaught(what: str, error: BaseException | None) -> None:
    if error is not None:
        hide = process_hider() or str
        logger(thread=threading.current_thread().name).error(
            what, error=describe(error, hide), exception=format_traceback(error, hide)
        )
