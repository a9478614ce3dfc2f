"""A trigger's conditions, from what is known of its invoker. Pure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from watcher.model.secrets import hide_urls
from watcher.model.text import printable

_FAILING = "FunctionFailing"
_LONGEST_MESSAGE = 1000


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str
    provisional: bool = False
    """It gives way to a stored failure of the function."""


def _message(error: str) -> str:
    """Tenants read it, and kubectl prints it."""
    return " ".join(printable(hide_urls(error)).split())[:_LONGEST_MESSAGE]


def not_watching(why: str) -> dict[str, Verdict]:
    failed = Verdict(False, "WatchStartFailed", _message(why))
    idle = Verdict(False, "NotSubscribed", "the watch has not started")
    return {"Subscribed": failed, "Ready": failed, "Delivering": idle}


def watching(
    stream_error: str | None, call_error: str | None, unanswered_for: float | None = None
) -> dict[str, Verdict]:
    subscribed = ready = Verdict(True, "Subscribed", "the watch has started")
    if stream_error:
        ready = Verdict(False, "WatchFailing", _message(stream_error))
    delivering = Verdict(True, "Delivering", "the function is not failing")
    if unanswered_for is not None:
        delivering = Verdict(False, _FAILING, f"a call has had no answer for {unanswered_for:g}s")
    elif call_error:
        delivering = Verdict(False, _FAILING, f"the last call failed: {call_error}")
    return {"Subscribed": subscribed, "Ready": ready, "Delivering": delivering}


def updated(
    stored: Sequence[Mapping[str, Any]], verdicts: Mapping[str, Verdict], generation: int, now: str
) -> list[dict[str, Any]] | None:
    """Return our conditions, or None if the stored ones say the same."""
    before = {condition.get("type"): condition for condition in stored}
    conditions = []
    for type, verdict in verdicts.items():
        status, old = str(verdict.holds), before.get(type, {})
        if verdict.provisional and (old.get("reason"), old.get("observedGeneration")) == (
            _FAILING,
            generation,
        ):
            conditions.append(dict(old))
            continue
        since = old.get("lastTransitionTime", now) if old.get("status") == status else now
        said = {"type": type, "status": status, "reason": verdict.reason, "message": verdict.message}
        conditions.append({**said, "observedGeneration": generation, "lastTransitionTime": since})
    return None if all(condition == before.get(condition["type"]) for condition in conditions) else conditions
