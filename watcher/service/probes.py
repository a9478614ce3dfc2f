"""The routes behind `--listen`."""

import prometheus_client as prometheus

from watcher.model.text import printable
from watcher.service.health import liveness, readiness, shard_report
from watcher.service.listener import Handler
from watcher.service.metrics import Metrics
from watcher.supervision.clusters import Clusters
from watcher.supervision.supervisor import Supervisor

_CHECKS = {"/healthz": liveness, "/readyz": readiness}


def probes(source: Supervisor | Clusters) -> type[Handler]:
    class Probes(Handler):
        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            supervisors = source.supervisors if isinstance(source, Clusters) else [source]
            if path == "/metrics":
                registry = prometheus.CollectorRegistry()
                registry.register(Metrics(*supervisors))
                # The default registry has the process's own figures, and any that hooks define.
                body = prometheus.generate_latest(registry) + prometheus.generate_latest()
                self.reply(200, body, "text/plain; version=0.0.4; charset=utf-8")
            elif path in _CHECKS:
                statuses = [each.status for each in supervisors]
                reasons = [why for status in statuses for why in _CHECKS[path](status)]
                shards = [line for status in statuses if path == "/readyz" for line in shard_report(status)]
                lines = map(printable, [*(reasons or ["ok"]), *shards, ""])
                self.reply(503 if reasons else 200, "\n".join(lines).encode())
            else:
                self.reply(404, b"see /healthz, /readyz and /metrics\n")

        do_HEAD = do_GET

    return Probes
