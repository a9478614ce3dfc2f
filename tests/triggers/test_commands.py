"""What the trigger commands do before they reach a cluster, and `watcher echo`."""

import shlex
import signal

import httpx
import pytest
import structlog
import yaml

from tests.support.invoking import Invoker
from watcher import ConfigError
from watcher.cli import watch
from watcher.cli.app import main
from watcher.testing import Harness

TEMPLATE = "serve --url-template http://{function}.{namespace}.svc"
ROUTER = "serve --router http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve", "give either --router"),
        (f"{TEMPLATE} --router http://127.0.0.1:1", "give either --router"),
        ("serve --router router", "--router must be a URL"),
        ("serve --url-template {function}", "--url-template must be a URL"),
        ("serve --url-template http://me:hunter2@{function}", "a tenant controls the address"),
        (f"{TEMPLATE} --set token_file=token", "a tenant controls the address"),
        (f"{TEMPLATE} --set hmac_secret=hunter2", "a tenant controls the address"),
        (f"{ROUTER} --set send_secret_values=true", "cannot be set for triggers"),
        (f"{ROUTER} --set url=http://127.0.0.1/hunter2", "cannot be set for triggers"),
        (f"{ROUTER} --set timout=5", "Did you mean timeout?"),
        (f"{ROUTER} --set timeout=0", "option 'timeout' must be"),
        (f"{ROUTER} --set token_file=absent", "option 'token_file': cannot read"),
        (f"{TEMPLATE} --set ca_file=absent", "option 'ca_file': cannot read"),
        (f"{ROUTER} --name a/b", "--name must be"),
        (f"{ROUTER} -n a -A", "and not both"),
        (f"{ROUTER} -n ../a", "option 'namespace' must be"),
        ("watch create --function a/b", "--function must be"),
        ("watch create --function f --labels a", "--labels takes"),
        ("watch create --function f --labels a!=b", "--labels takes"),
        ("watch create --function f --labels a=b,a=c", "one key two values"),
        ("watch create --function f --dry --kubeconfig absent", "absent"),
        ("watch delete --name ..", "is not a trigger's name"),
        ("watch create --function f --spec", "Run `fission spec init` first"),
        ("watch create --function f --spec --name ../f", "is not a trigger's name"),
        ("watch wait --name f --for Ready", "--for takes"),
        ("watch wait --name f --for condition=a=b=c", "--for takes"),
        ("watch wait --name f --timeout soon", "--timeout must be"),
    ],
)
def test_wrong_command_line_exits_2_with_the_cause(line, message, capsys):
    try:
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line))
    finally:
        structlog.reset_defaults()
    printed = capsys.readouterr().err
    assert message in printed
    assert (exit.value.code, "hunter2" in printed) == (2, False)


def test_spec_saves_the_trigger_where_fission_looks_for_it(tmp_path, monkeypatch):
    def create(*flags):
        watch.create.main(["--name=w", "--function=f", "--spec", *flags], standalone_mode=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FISSION_DEFAULT_NAMESPACE", "a")
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/fission-deployment-config.yaml").touch()
    create()
    create("-n", "b")
    with pytest.raises(ConfigError, match="already has the trigger 'a/w'"):
        create()
    saved = yaml.safe_load_all((tmp_path / "specs/kubewatch-w.yaml").read_text())
    assert [(each["kind"], each["spec"]["namespace"]) for each in saved] == [
        ("KubernetesWatchTrigger", namespace) for namespace in "ab"
    ]


def test_echo_prints_what_it_gets_and_ends_on_a_signal(python):
    echo = python("-m", "watcher", "echo", "--port", 0)
    url = echo.wait_for_stderr("listening on http://127.0.0.1:")[0].split()[-1]
    with Harness(Invoker, router=url, function="f") as harness:
        sent = harness.create("a")
        assert harness.status.pending == 0
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post("/", content=b"\xff{", headers={"Authorization": "hunter2"}).status_code == 200
        assert client.get("/").status_code == 501

    second = python("-m", "watcher", "echo", "--port", url.rpartition(":")[2])
    assert (second.wait(), second.stderr[-1]) == (2, "Choose another port.")
    echo.wait_for_stdout(count=2)
    assert echo.stop(signal.SIGINT) == 0
    event, garbage = echo.json_lines()
    assert (event["path"], event["body"]) == ("/fission-function/f", sent)
    assert event["headers"]["X-Kubernetes-Event-Type"] == "ADDED"
    assert (garbage["body"], garbage["headers"]["Authorization"]) == ("\ufffd{", "[hidden]")
