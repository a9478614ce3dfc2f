"""Posts to a Slack-compatible webhook when a container enters CrashLoopBackOff or is OOM-killed.

WATCHER_SET_URL=https://hooks.example.com/... python -m watcher.run handlers.crash_alerts
"""

import html
from typing import Any

from watcher import Duration, Event, FunctionInvoker, Request, option


class CrashAlerts(FunctionInvoker[None]):
    kind = "Pod"
    events = ["created", "modified"]
    fields = ["status.containerStatuses", "status.initContainerStatuses"]
    cooldown: Duration = option(3600)

    def build_request(self, event: Event) -> Request | None:
        metadata, before = event.obj["metadata"], troubles(event.old or {})
        lines = [
            f"{metadata['namespace']}/{metadata['name']}: container {name} {what}"
            for (name, occurrence), what in troubles(event.obj).items()
            if (name, occurrence) not in before and self.once(name, within=self.cooldown)
        ]
        if not lines:
            return None
        # Escaped and with markup off, nothing from the cluster can become a mention or a link.
        text = html.escape("\n".join(lines), quote=False)
        return Request({"text": text, "mrkdwn": False, "unfurl_links": False})


def troubles(pod: dict[str, Any]) -> dict[tuple[str, str], str]:
    """Say what is wrong, by container and occurrence."""
    found = {}
    status = pod.get("status", {})
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        name, state = container["name"], container.get("state", {})
        # A container that restarts at once shows its death only as its last state.
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
        if ended.get("reason") == "OOMKilled":
            found[name, f"killed {ended.get('containerID')} {ended.get('finishedAt')}"] = "was OOM-killed"
        if state.get("waiting", {}).get("reason") == "CrashLoopBackOff":
            restarts = container.get("restartCount", 0)
            found[name, f"looping {restarts}"] = f"is in CrashLoopBackOff after {restarts} restarts"
    return found
