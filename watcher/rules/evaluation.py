"""What the rules of one watch make of one event. Pure: it takes the states and the time."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from watcher.journal.records import Subject
from watcher.model.events import CREATED, DELETED, MODIFIED, Event, EventType
from watcher.model.selectors import LabelSelector
from watcher.rules.definitions import Rule, Watch
from watcher.rules.expressions import ExpressionError, Template, Variables
from watcher.rules.field_selector import FieldSelector
from watcher.rules.notification import Notification, Reference, Status, notification_id
from watcher.rules.state import Alert, Seen, step

_NUL = b"\\u0000"


@dataclass
class Verdict:
    notifications: list[tuple[Rule, Notification]] = field(default_factory=list)
    still_firing: list[tuple[Rule, Notification]] = field(default_factory=list)
    """At a start, so that a destination which is new to the rule hears of it. The others know it already."""
    failures: list[tuple[Rule, str, ExpressionError]] = field(default_factory=list)
    """Each with the key whose expression has failed."""
    alerts: dict[str, Alert] = field(default_factory=dict)
    due: float = math.inf
    """When the first pending rule is to fire, or one that is kept firing is to resolve."""


class Evaluation:
    """`is_narrowed` says that the server has applied the watch's field selector."""

    def __init__(
        self, watch: Watch, event: Event, now: float, cluster: str | None, is_narrowed: bool
    ) -> None:
        self._watch = watch
        self._event = event
        self._now = now
        self._cluster = cluster
        self._verdict = Verdict()
        # A relist also reports as deleted what an edited selector has put out of view.
        self._by_field = not (is_narrowed and watch.field_selector) or (
            event.type is DELETED and event.origin != "watch"
        )

    def run(self, alerts: dict[str, Alert], is_change: bool) -> Verdict:
        for rule in self._watch.rules:
            if rule.events is None:
                self._state(rule, alerts.get(rule.name))
            elif is_change and self._change(rule) in rule.events and self._holds(rule):
                self._verdict.notifications.append(self.notification(rule, "firing", self._token))
        return self._verdict

    def notification(self, rule: Rule, status: Status, token: str) -> tuple[Rule, Notification]:
        reference = Reference.to(self._event.obj)
        if status == "firing":
            text = self._render(rule, "message", rule.message) or f"{rule.name}: {reference}"
        else:
            text = self._render(rule, "resolved", rule.resolved)
        about = (notification_id(rule.name, status, token), rule.name, status, text, self._cluster, reference)
        return rule, Notification(*about, self._now, self._watch.kind, rule.resolved is not None)

    def _state(self, rule: Rule, before: Alert | None) -> None:
        event, verdict = self._event, self._verdict
        inside = event.type is not DELETED and rule.selects(event.obj, self._by_field)
        holds = inside and self._holds(rule)
        if not (holds or before):
            return
        keep = rule.keep if inside else 0.0
        after = step(before, Seen(holds, event.origin, self._now), rule.wait, self._token, keep)
        if after:
            verdict.alerts[rule.name] = after
        was, is_ = before and before.token, after and after.token
        if is_ and not was:
            verdict.notifications.append(self.notification(rule, "firing", is_))
        elif was and not is_:
            verdict.notifications.append(self.notification(rule, "resolved", was))
        elif is_ and event.origin == "resync":
            verdict.still_firing.append(self.notification(rule, "firing", is_))
        elif after and not is_:
            verdict.due = min(verdict.due, after.since + rule.wait)
        if after and after.ended is not None:
            verdict.due = min(verdict.due, after.ended + keep)

    def _change(self, rule: Rule) -> EventType | None:
        """The change as a watch with this rule's selectors would show it."""
        event = self._event
        inside = rule.selects(event.obj, self._by_field)
        if event.type is CREATED or event.old is None:
            return event.type if inside else None
        was_inside = rule.selects(event.old, self._by_field)
        if event.type is DELETED:
            return DELETED if inside or was_inside else None
        return (MODIFIED if was_inside else CREATED) if inside else DELETED if was_inside else None

    def _holds(self, rule: Rule) -> bool | None:
        try:
            return rule.when is None or rule.when.holds(self._variables(rule))
        except ExpressionError as error:
            self._verdict.failures.append((rule, "when", error))
            return None

    def _render(self, rule: Rule, key: str, template: Template | None) -> str:
        if template is None:
            return ""
        failures = self._verdict.failures
        return template.render(self._variables(rule), lambda error: failures.append((rule, key, error)))

    def _variables(self, rule: Rule) -> Variables:
        return self._with_old if rule.events and self._event.old is not None else self._without_old

    @cached_property
    def _token(self) -> str:
        return self._event.id

    @cached_property
    def _without_old(self) -> Variables:
        return Variables(self._object)

    @cached_property
    def _with_old(self) -> Variables:
        event = self._event
        return Variables(
            self._object, _without_nul(event.old) if _NUL in (event._old_raw or b"") else event.old
        )

    @cached_property
    def _object(self) -> Any:
        return _without_nul(self._event.obj) if _NUL in self._event.raw else self._event.obj


def is_change(event: Event, before: Subject | None) -> bool:
    """Whether an event shows something that has happened in the cluster, and not just come into our view.

    `before` is what was watched until an edit of the file, if this run began with one.
    """
    if before is None or event.type is not CREATED or event.origin not in ("relist", "scope"):
        return event.origin in ("watch", "relist", "replay")
    metadata = event.obj["metadata"]
    try:
        in_view = LabelSelector(before.label_selector).matches(metadata.get("labels"))
        in_view &= FieldSelector(before.field_selector).matches(event.obj)
    except ValueError:
        # The server takes a few spellings that we do not, and a flag may have had one.
        in_view = True
    return in_view and (event.origin == "relist" or metadata.get("namespace") in before.namespaces)


def _without_nul(value: Any) -> Any:
    """The CEL library would end a string at its first NUL."""
    if isinstance(value, dict):
        return {key: _without_nul(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value
