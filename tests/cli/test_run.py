"""What `watcher run` does before it needs a server."""

import importlib.metadata
import re
import signal

import pytest

from tests.support.service import REPORTER, refusal

HEAD = "from watcher import Watcher\nclass Mine(Watcher):\n    kind = 'Pod'\n"


@pytest.fixture
def run_source(python, tmp_path):
    def start(source, *arguments):
        (tmp_path / "mine.py").write_text(source)
        return python("-m", "watcher", "run", "mine", *arguments, cwd=tmp_path)

    return start


@pytest.mark.parametrize("module", ["watcher", "watcher.run"])
def test_version_is_that_of_the_distribution(python, module):
    process = python("-m", module, "--version")

    assert process.wait() == 0
    assert process.stdout == [f"k8s-watcher {importlib.metadata.version('k8s-watcher')}"]


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("watcher", "run serve install watch echo journal dead-letters manifests"),
        ("watcher.run", "TARGET... --namespace WATCHER_NAMESPACE --set WATCHER_SET_NAME --listen --lease"),
    ],
)
def test_help_shows_what_can_be_typed(python, module, words):
    process = python("-m", module, "--help")

    assert process.wait() == 0
    assert [word for word in words.split() if word not in process.output] == []


@pytest.mark.parametrize(
    ("arguments", "cause", "cure"),
    [
        ([REPORTER], "no kubeconfig", "KUBECONFIG"),
        ([REPORTER, "--set=namespce=a"], "no option 'namespce'", "Did you mean namespace?"),
        ([REPORTER, "--workers=many"], "'workers'", "a whole number"),
        (["handlers.pod_loger"], "no module handlers.pod_loger", "Did you mean handlers.pod_logger?"),
        (["json"], "json defines no watcher", "Subclass watcher.Watcher"),
        ([REPORTER, "--lease=Not A Name"], "Not A Name", "NAMESPACE/NAME"),
        ([REPORTER, "--journal=mysql://me:hunter2@127.0.0.1/db"], "a file's path", "postgresql://"),
        ([REPORTER, "--journal=postgresql://me:hunter2@x@127.0.0.1/db"], "malformed", "percent-encode"),
    ],
)
def test_mistake_gets_its_cause_and_cure(python, arguments, cause, cure):
    process = python("-m", "watcher.run", *arguments)
    message = refusal(process)

    assert cause in message
    assert cure in message
    assert "hunter2" not in process.output


def test_unknown_flag_gets_the_nearest_one(python):
    process = python("-m", "watcher.run", REPORTER, "--namespce=a")

    assert process.wait() == 2
    assert re.search("(Did you mean|Possible options).*--namespace", process.stderr[-1])


def test_broken_kubeconfig_is_named_and_not_quoted(python, tmp_path):
    (tmp_path / "config").write_text("users: [{user: {token: hunter2 }")
    process = python("-m", "watcher.run", REPORTER, "--kubeconfig", tmp_path / "config")

    assert str(tmp_path / "config") in refusal(process)
    assert "hunter2" not in process.output


def test_busy_port_is_refused_before_any_hook_runs(python, receiver):
    process = python("-m", "watcher.run", REPORTER, f"--listen=127.0.0.1:{receiver.port}")

    assert f"cannot listen on 127.0.0.1:{receiver.port}: Address already in use" in refusal(process)
    assert process.stdout == []


def test_missing_extra_is_named_even_to_a_standby(run_source):
    without_psycopg = f"import sys\nsys.modules['psycopg'] = None\n{HEAD}"
    process = run_source(without_psycopg, "--journal=postgresql://127.0.0.1/db", "--lease=one")

    assert "k8s-watcher[postgres]" in refusal(process)


@pytest.mark.parametrize(
    ("hook", "cure"),
    [
        ("handle_event(self, obj)", "def handle_event(self, event_type, obj, state)"),
        ("handle_events(self, event_type, obj, state)", "Did you mean handle_event?"),
    ],
)
def test_misspelt_hook_is_caught_at_the_start(run_source, hook, cure):
    assert cure in refusal(run_source(f"{HEAD}    def {hook}: pass"))


@pytest.mark.parametrize(
    ("source", "last_line"),
    [
        ("import absent_library", "ModuleNotFoundError: No module named 'absent_library'"),
        ("def (", "SyntaxError: invalid syntax"),
        ("raise EOFError('cut short')", "EOFError: cut short"),
        (f"{HEAD}    def init(self, arg): 1 / 0", "ZeroDivisionError: division by zero"),
    ],
    ids=["import", "syntax", "one that click would swallow", "init"],
)
def test_error_in_the_users_code_shows_their_traceback(run_source, tmp_path, source, last_line):
    process = run_source(source)

    assert process.wait() == 1
    assert f'File "{tmp_path / "mine.py"}", line' in process.output
    assert process.stderr[-1] == last_line
    assert "click" not in process.output.replace(str(tmp_path), "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_signal_during_a_slow_import_is_a_clean_stop(run_source, number):
    process = run_source("import time\nprint('importing', flush=True)\nwhile True: time.sleep(0.01)")
    process.wait_for_stdout("importing")

    assert process.stop(number) == 0
    assert process.stderr == []
