"""The watcher that runs the rules of one kind, and commits their states and notifications with each event."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from watcher.behaviour.watcher import Watcher
from watcher.delivery.intake import Intake
from watcher.model.errors import ApiError, ConfigError, WatcherError
from watcher.model.events import Event, EventType
from watcher.model.outbox import Outbox, Outgoing
from watcher.rules.definitions import Rule, Watch
from watcher.rules.evaluation import Evaluation, Verdict, is_change
from watcher.rules.expressions import ExpressionError
from watcher.rules.state import Alert
from watcher.runtime.loop import Steps
from watcher.sources.source import Delivery, Host, NeedsSource, Source

_LOG_INTERVAL = 60.0


@dataclass(frozen=True)
class Assignment:
    watch: Watch
    outboxes: Mapping[str, Outbox]
    """By the names in `Rule.to`."""


class _LookAgain(Source):
    """Shows the rules every known object at a start, in case of an edit."""

    def __init__(self, host: Host, delivery: Delivery) -> None:
        self._watch: Watch = delivery.dependencies.spec.arg.watch

    def start(self, intake: Intake) -> Steps:
        journal = intake.journal
        if journal.started and (
            journal.memos.by_uid or any(rule.events is None for rule in self._watch.rules)
        ):
            intake.show_again(journal.keys(), "resync")
        yield from ()


class Evaluator(Watcher[None]):
    """An object's memo has `alerts`, the state of each rule, and `due`, the time of its revisit."""

    existing = True
    # An edit changes what is watched, and must not cost the rules their states.
    adopt_journal = True

    _watcher_edits = NeedsSource(_LookAgain)
    _watcher_shows_existing_once = False

    def init(self, assignment: Assignment) -> None:
        self._watch, self._outboxes = assignment.watch, assignment.outboxes
        self._dependencies = self._watcher_instance.dependencies
        self._context = self.name.removeprefix(self._dependencies.spec._base_name)
        self._cluster_name = self._dependencies.spec.cluster.name
        self._logged_at: dict[tuple[str, str], float] = {}
        self._check_field_selectors()

    def handle_event(self, event_type: EventType, obj: dict[str, Any], state: None) -> None:
        event, now = self.event.redacted(), self._dependencies.clock.wall()
        memo = event.memo
        before = {name: Alert(*saved) for name, saved in memo.get("alerts", {}).items()}
        evaluation = Evaluation(self._watch, event, now, self._cluster_name, is_narrowed=True)
        verdict = evaluation.run(before, is_change(event, self._dependencies.journal.adopted_from))
        if verdict.alerts != before:
            memo["alerts"] = verdict.alerts
        self._time_revisit(event, verdict, now)
        if not verdict.alerts:
            memo.clear()
        for rule, note in (*verdict.notifications, *verdict.still_firing):
            item, outboxes = note.item(is_state=rule.events is None), map(self._outboxes.__getitem__, rule.to)
            event._open_notes().outgoing += (
                Outgoing(box, box.name + self._context, item) for box in outboxes
            )
        for rule, note in verdict.notifications:
            self.tally("rule_notifications", rule=rule.name, status=note.status)
        for failure in verdict.failures:
            self._report(*failure)

    def _time_revisit(self, event: Event, verdict: Verdict, now: float) -> None:
        memo, due = event.memo, verdict.due
        timed = math.inf if event.origin == "revisit" else memo.get("due", math.inf)
        if due < timed:
            event.revisit(max(0.0, due - now))
            memo["due"] = due
            if not any(now in (alert.since, alert.ended) for alert in verdict.alerts.values()) or due <= now:
                # An edit has brought it forward, so the stream may have had no time to catch up.
                event._open_notes().unconfirmed.add(event.obj["metadata"]["uid"])
        elif due == math.inf and memo.pop("due", None) is not None:
            event.revisit(None)

    def _report(self, rule: Rule, key: str, error: ExpressionError) -> None:
        self.tally("rule_errors", rule=rule.name)
        if self.now() >= self._logged_at.get((rule.name, key), -math.inf) + _LOG_INTERVAL:
            self._logged_at[rule.name, key] = self.now()
            effect = "it neither fires nor resolves" if key == "when" else "its text has a gap"
            self.log.warning(f"a rule's `{key}` has failed, so {effect}", rule=rule.name, error=str(error))

    def _check_field_selectors(self) -> None:
        """The watch has no selector that the rules disagree on, so a slip in one would go unnoticed."""
        watch, names = self._watch, self._watch.namespaces
        for rule in () if watch.field_selector else watch.rules:
            try:
                if rule.field_selector and not rule.kinds.patterns:
                    selector = f"{rule.field_selector},metadata.name=none"
                    self.cluster.list(watch.kind, names[0] if names else None, field_selector=selector)
            except WatcherError as error:
                if isinstance(error, ApiError) and error.status == 400:
                    raise ConfigError(
                        f"rule `{rule.name}`: the server refuses its `field_selector`: {error}.\n"
                        "Use a field that this kind offers, or move the test into `when`."
                    ) from None
                # Any other fault is the watch's to report.
                return
