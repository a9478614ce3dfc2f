"""The routes behind `--listen`."""

import prometheus_client as prometheus

from watcher.service.health import liveness, readiness
from watcher.service.listener import Handler
from watcher.service.metrics import Metrics
from watcher.supervision.supervisor import Supervisor

_CHECKS = {"/healthz": liveness, "/readyz": readiness}


def probes(supervisor: Supervisor) -> type[Handler]:
    registry = prometheus.CollectorRegistry()
    registry.register(Metrics(supervisor))

    class Probes(Handler):
        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                # The default registry has the process's own figures, and any that hooks define.
                body = prometheus.generate_latest(registry) + prometheus.generate_latest()
                self.reply(200, body, "text/plain; version=0.0.4; charset=utf-8")
            elif path in _CHECKS:
                reasons = _CHECKS[path](supervisor.status)
                self.reply(503 if reasons else 200, "\n".join([*(reasons or ["ok"]), ""]).encode())
            else:
                self.reply(404, b"see /healthz, /readyz and /metrics\n")

        do_HEAD = do_GET

    return Probes
