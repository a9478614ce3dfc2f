"""What is logged and kept when a hook fails. No text from here holds a Secret's values or a URL's secrets."""

import contextlib
import math
from collections.abc import Sequence

from watcher.behaviour.dependencies import Dependencies
from watcher.behaviour.outcome import Retried
from watcher.journal.records import Entry, Letter
from watcher.model.events import decode
from watcher.model.logs import describe, format_traceback, printable
from watcher.model.secrets import hide_urls, hide_values

_LONGEST_REASON = 1000
_OUTAGE_INTERVAL = 30.0


class FailureLog:
    """Safe from any thread."""

    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies = dependencies
        self._outage_logged_at = -math.inf

    def crash(self, error: BaseException, hook: str, entries: Sequence[Entry] = ()) -> str:
        """Log a crash, and return it in one line."""
        summary, trace = self.line(describe(error), entries), self._hide(format_traceback(error), entries)
        entry = entries[0] if len(entries) == 1 else None
        attempt: dict[str, object] = {"events": len(entries)} if entries else {}
        if entry:
            attempt = {"change": entry.type.value, "attempt": entry.attempts}
        self._dependencies.log(entry).error(f"{hook} crashed", **attempt, error=summary, exception=trace)
        return summary

    def retry(self, entry: Entry, retry: Retried, why: str) -> None:
        log, now = self._dependencies.log(entry), self._dependencies.clock.now()
        if retry.outage and now >= self._outage_logged_at + _OUTAGE_INTERVAL:
            self._outage_logged_at = now
            log.warning("a hook could not finish through no fault of its own; events wait", error=why)
        else:
            # A long outage of what the hook calls would otherwise fill the log.
            write = log.info if retry.counted and entry.attempts == 1 else log.debug
            write("the event will come again", attempt=entry.attempts, why=why or None)

    def dead_letter(self, entry: Entry, why: str) -> Letter:
        journal = self._dependencies.journal
        letter = journal.letter(entry, self.line(why, [entry]))
        self._dependencies.log(entry).error(
            "dead letter", change=letter.type, id=letter.id, reason=letter.reason, kept=journal.store.durable
        )
        return letter

    def line(self, text: str, entries: Sequence[Entry] = ()) -> str:
        return printable(hide_urls(self._hide(text, entries))[:_LONGEST_REASON])

    def _hide(self, text: str, entries: Sequence[Entry]) -> str:
        for entry in entries if text else ():
            if self._dependencies.kind_of(entry.key) != "Secret":
                continue
            # The event's own states may be older than the cache's, which is all that the redactor reads.
            for raw in filter(None, self._dependencies.journal.bodies(entry)):
                with contextlib.suppress(RecursionError, ValueError):
                    text = hide_values(text, decode(raw))
        return self._dependencies.redactor.hide(text)
