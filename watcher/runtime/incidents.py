"""What is logged and kept when a hook fails. No text from here holds a Secret's values or a URL's secrets."""

import contextlib
from typing import TYPE_CHECKING

from watcher.journal.records import Entry, Letter
from watcher.model.events import decode
from watcher.model.logs import Logger, describe, format_traceback, logger, printable
from watcher.model.outcomes import Retry
from watcher.model.secrets import hide_urls, hide_values
from watcher.runtime.instance import about

if TYPE_CHECKING:
    from watcher.runtime.dispatcher import Dispatcher

_LONGEST_REASON = 1000


class Incidents:
    def __init__(self, host: "Dispatcher") -> None:
        self._host = host

    def crash(self, error: BaseException, hook: str, entry: Entry | None = None) -> str:
        """Log a crash, and return it in one line."""
        summary, trace = describe(error), format_traceback(error)
        # The hook may have been reading any Secret of the cache.
        for secret in self._host.cache if self._host.kind == "Secret" else ():
            summary, trace = hide_values(summary, secret), hide_values(trace, secret)
        summary, trace = self._line(summary, entry), self._hide(trace, entry)
        attempt = {"change": entry.type.value, "attempt": entry.attempts} if entry else {}
        self._log(entry).error(f"{hook} crashed", **attempt, error=summary, exception=trace)
        return summary

    def retry(self, entry: Entry, retry: Retry) -> None:
        log = self._log(entry)
        # A long outage of what the hook calls would otherwise fill the log.
        write = log.info if retry.counted and entry.attempts == 1 else log.debug
        write("the event will come again", attempt=entry.attempts, why=self._line(retry.why, entry) or None)

    def dead_letter(self, entry: Entry, reason: str) -> Letter:
        letter = self._host.journal.letter(entry, self._line(reason, entry))
        kept = self._host.journal.store.durable
        self._log(entry).error(
            "dead letter", change=letter.type, id=letter.id, reason=letter.reason, kept=kept
        )
        return letter

    def _log(self, entry: Entry | None) -> Logger:
        return logger(watcher=self._host.name, **(about(entry, self._host.kind) if entry else {}))

    def _line(self, text: str, entry: Entry | None) -> str:
        return printable(hide_urls(self._hide(text, entry))[:_LONGEST_REASON])

    def _hide(self, text: str, entry: Entry | None) -> str:
        if entry and text and self._host.kind == "Secret":
            for raw in filter(None, self._host.journal.bodies(entry)):
                with contextlib.suppress(RecursionError, ValueError):
                    text = hide_values(text, decode(raw))
        return text
