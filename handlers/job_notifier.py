"""Prints a line of JSON for each Job that completes or fails.

python -m watcher.run handlers.job_notifier

It also reports the Jobs that finish while it is down.
"""

import json
import sys
from typing import Any

from watcher import EventType, Retry, Stop, Watcher

OUTCOMES = {"Complete": "completed", "Failed": "failed"}


class JobNotifier(Watcher[None]):
    kind = "jobs.batch"
    fields = ["status.conditions"]

    def handle_event(self, event_type: EventType, job: dict[str, Any], state: None) -> None:
        end = final_condition(job)
        if end and not final_condition(self.event.old or {}) and self.once("reported"):
            report = {
                "namespace": job["metadata"]["namespace"],
                "name": job["metadata"]["name"],
                "outcome": OUTCOMES[end["type"]],
                "reason": end.get("reason"),
                "message": end.get("message"),
                "time": end.get("lastTransitionTime"),
            }
            self.write(json.dumps(report))

    def write(self, line: str) -> None:
        try:
            sys.stdout.write(f"{line}\n")
            sys.stdout.flush()
        except OSError as error:
            # Returning Stop here would mark the event done.
            if isinstance(error, BrokenPipeError):
                self.send("the reader has gone")
            else:
                self.log.warning("cannot write; events wait", error=error.strerror)
            raise Retry(why=error.strerror, counted=False) from None

    def handle_info(self, message: object, state: None) -> Stop[None] | None:
        return Stop("normal", state) if message == "the reader has gone" else None


def final_condition(job: dict[str, Any]) -> dict[str, Any] | None:
    conditions = job.get("status", {}).get("conditions") or []
    return next((c for c in conditions if c["type"] in OUTCOMES and c["status"] == "True"), None)
