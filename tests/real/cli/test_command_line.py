"""`watcher run` as a process: its output, its signals and its exit status."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environment import ROOT
from tests.support.service import REPORTER, hooks, logged
from tests.support.waiting import wait_for
from watcher.testing.process_group import ProcessGroup

SIGNALS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
STOPPING = "stopping once running hooks finish"


@pytest.fixture
def run(python, cluster, namespace):
    def start(*arguments, **options):
        return python(
            "-m", "watcher.run", "-n", namespace, "--kubeconfig", cluster.kubeconfig, *arguments, **options
        )

    return start


@pytest.fixture
def pod_logger(cluster, namespace):
    """Starts it with the standard streams that a test chooses."""
    command = [sys.executable, "-m", "watcher.run", "handlers.pod_logger", "-n", namespace]
    with ProcessGroup("process-") as group:
        yield lambda **streams: group.start(
            [*command, "--kubeconfig", cluster.kubeconfig], cwd=ROOT, **streams
        )


def test_pod_logger_prints_json_into_a_pipe_at_once_and_logs_elsewhere(run, api, namespace):
    pod = api.create_pod(namespace, "web")
    process = run("handlers.pod_logger")
    watching = logged(process, "watching")
    process.wait_for_stdout()
    api.set_status(pod, phase="Succeeded")
    api.delete(pod)
    process.wait_for_stdout("deleted")

    assert process.stop() == 0
    assert process.json_lines() == [
        {"change": change, "namespace": namespace, "name": "web", "phase": phase}
        for change, phase in [
            ("created", "Pending"),
            ("modified", "Succeeded"),
            ("modified", "Succeeded"),
            ("deleted", "Succeeded"),
        ]
    ]
    assert (watching["kind"], watching["namespace"], watching["level"]) == ("Pod", namespace, "info")
    assert [json.loads(line)["event"].partition(";")[0] for line in process.stderr] == ["watching", STOPPING]


def test_on_a_terminal_the_output_and_the_log_are_for_people(pod_logger, api, namespace):
    api.create_pod(namespace, "web")
    screen, terminal = pty.openpty()
    shown = bytearray()

    def has_shown_the_pod():
        if select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 4096))
        return f"created   {namespace}/web  Pending\r\n".encode() in shown

    with open(screen), open(terminal):
        pod_logger(stdout=terminal, stderr=terminal)
        wait_for(has_shown_the_pod)

    assert b"watching" in shown
    assert b"\x1b[" in shown
    assert b"{" not in shown


def test_pod_logger_ends_cleanly_when_its_reader_has_gone(pod_logger, api, namespace):
    api.create_pod(namespace, "web")
    process = pod_logger(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()

    assert process.wait() == 0
    with process.stderr:
        loud = [line["event"] for line in map(json.loads, process.stderr) if line["level"] != "info"]
    # The line that could not be printed.
    assert loud == ["stopped with a backlog, and no durable journal to keep it"]


def test_module_class_and_file_run_together_with_flags_over_variables(run, api, namespace, tmp_path):
    (tmp_path / "mine.py").write_text(f"from {REPORTER} import Reporter\nclass Mine(Reporter): pass")
    api.create_configmap(namespace, "chosen", labels={"app": "web"})
    api.create_configmap(namespace, "other", labels={"app": "db"})
    api.create_pod(namespace, "web", labels={"app": "web"})
    variables = {"WATCHER_SELECTOR": "app=db", "WATCHER_EXISTING": "true", "WATCHER_SET_NOTE": "hello"}
    targets = ["handlers.pod_logger", f"{REPORTER}:Reporter", tmp_path / "mine.py"]
    process = run(*targets, "-l", "app=web", "--log-format=console", env=variables)
    process.wait_for_stdout('"name"', 3)

    assert process.stop() == 0
    assert sorted(line["name"] for line in process.json_lines() if "name" in line) == ["chosen"] * 2 + ["web"]
    assert [line["note"] for line in process.json_lines() if "note" in line] == ["hello"] * 2
    assert len(process.wait_for_stderr(r"\[info *\] watching")) == 3


@SIGNALS
def test_signal_lets_the_running_hook_finish_and_starts_no_other(run, api, namespace, tmp_path, number):
    api.create_configmap(namespace, "a", {"hold": str(tmp_path / "go")})
    api.create_configmap(namespace, "b")
    process = run(REPORTER, "--existing")
    process.wait_for_stdout("hold")
    process.send_signal(number)
    process.wait_for_stderr(STOPPING)
    (tmp_path / "go").touch()

    assert process.wait() == 0
    assert hooks(process) == ["init", "event", "released", "terminate"]
    assert process.json_lines()[-1]["reason"] == "shutdown"


def test_signals_that_come_together_are_one_request(run):
    process = run(REPORTER)
    process.wait_for_stderr('"watching"')
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCONT):
        process.send_signal(number)
    assert (process.wait(), hooks(process)) == (0, ["init", "terminate"])


@SIGNALS
def test_second_signal_does_not_wait_for_the_hook(run, api, namespace, tmp_path, number):
    api.create_configmap(namespace, "a", {"hold": str(tmp_path / "never")})
    process = run(REPORTER, "--existing")
    process.wait_for_stdout("hold")
    process.send_signal(number)
    process.wait_for_stderr(STOPPING)

    assert process.stop(number) == 128 + number
    assert hooks(process) == ["init", "event"]


@pytest.mark.parametrize(
    ("flags", "ran"),
    [([], ["init", "terminate"]), (["--lease=one", "--journal=:memory:"], [])],
    ids=["alone", "with a Lease"],
)
def test_signal_ends_a_start_that_waits_for_the_server(run, proxy, flags, ran):
    proxy.blackhole()
    process = run(REPORTER, "--kubeconfig", proxy.kubeconfig, "--set=start_timeout=1h", *flags)
    wait_for(lambda: proxy.connections)

    assert process.stop() == 0
    assert hooks(process) == ran
    assert "Traceback" not in process.output


def test_signal_ends_serve_while_it_looks_up_a_kind(python, proxy, receiver):
    proxy.blackhole()
    flags = ["--router", receiver.url, "--allow-type=cm", "--kubeconfig", proxy.kubeconfig]
    process = python("-m", "watcher", "serve", *flags)
    wait_for(lambda: proxy.connections)

    assert process.stop() == 0


def test_signal_to_a_process_that_a_hook_forked_ends_only_that_one(run, api, namespace, tmp_path):
    (tmp_path / "forking.py").write_text(f"""
import multiprocessing, time
from {REPORTER} import Reporter

class Forking(Reporter):
    def init(self, arg):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join(10)
        self.report("joined", status=child.exitcode)
""")
    process = run(tmp_path / "forking.py")
    logged(process, "watching")
    api.create_configmap(namespace, "sentinel")
    process.wait_for_stdout("sentinel")

    assert process.json_lines()[0]["status"] == -signal.SIGTERM


@pytest.mark.parametrize(("reason", "status"), [("normal", 0), ("broken", 1)])
def test_exit_status_tells_a_clean_stop_from_a_failure(run, api, namespace, tmp_path, reason, status):
    for name in "abcdefg":
        api.create_configmap(namespace, name, {"stop": reason})
    (tmp_path / "hasty.py").write_text(f"""
from {REPORTER} import Reporter
from watcher.runtime.clock import Clock
Clock.delay = lambda self, failures: 0.01
""")
    process = run(f"{tmp_path}/hasty.py:Reporter", "--existing")

    assert process.wait() == status
    assert process.stderr[-1].startswith("error: ") == bool(status)


def test_unreachable_server_is_a_failure_and_not_a_mistake(run, proxy):
    proxy.refuse()
    process = run(REPORTER, "--kubeconfig", proxy.kubeconfig, "--set=start_timeout=300ms")

    assert process.wait() == 1
    assert process.stderr[-2].startswith("error: ")
    assert "raise start_timeout" in process.stderr[-1]
