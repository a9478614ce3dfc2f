"""The supervisord configuration of the production guide, under the real program."""

import json
import os
import re
import signal
import sys

from tests.support.environment import ROOT
from tests.support.service import REPORTER, documented
from tests.support.waiting import wait_for


def test_watcher_starts_is_restarted_after_a_failure_and_stops_cleanly(
    python, cluster, api, namespace, tmp_path
):
    program = documented("[program:")
    for written, here in {
        "/opt/myapp/venv/bin/python": sys.executable,
        "/opt/myapp": ROOT,
        "myapp.pod_events": REPORTER,
        "/etc/myapp/kubeconfig": cluster.kubeconfig,
        "/var/lib/myapp": tmp_path,
        "/var/log/myapp": tmp_path,
        "user=myapp\n": "",
    }.items():
        assert written in program
        program = program.replace(written, str(here))
    config = tmp_path / "supervisord.conf"
    config.write_text(f"[supervisord]\nnodaemon=true\nchildlogdir={tmp_path}\n{program}")
    log = tmp_path / "watcher.log"

    def reports():
        lines = map(json.loads, log.read_text().split("\n")[:-1])
        return [line.get("name", line["hook"]) for line in lines if "hook" in line]

    command = ["-m", "supervisor.supervisord", "-c", config]
    supervisord = python(*command, env={"WATCHER_NAMESPACE": namespace}, cwd=tmp_path)
    try:
        supervisord.wait_for_stdout("entered RUNNING")
        wait_for(lambda: '"watching"' in log.read_text(), log.read_text)
        (spawned,) = supervisord.wait_for_stdout("spawned")
        os.kill(int(re.search(r"with pid (\d+)", spawned)[1]), signal.SIGKILL)
        api.create_configmap(namespace, "meanwhile")
        wait_for(lambda: "meanwhile" in reports(), log.read_text)
    finally:
        # Its programs have process groups of their own, so only it can end them.
        status = supervisord.stop()

    assert status == 0
    assert supervisord.wait_for_stdout(r"stopped: \S+ \(exit status 0\)")
    assert reports() == ["init", "init", "meanwhile", "terminate"]
