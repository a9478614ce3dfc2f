"""Mistakes that only a server can show. Each gets a cause, a cure and exit status 2."""

import base64

import pytest

from tests.support.kubeconfig import write_kubeconfig
from tests.support.objects import manifest, rule
from tests.support.service import REPORTER, refusal


@pytest.fixture
def refused(python, cluster):
    def run(*arguments, kubeconfig=cluster.kubeconfig, secret=cluster.token):
        process = python(
            "-m", "watcher.run", REPORTER, "--log-level=debug", *arguments, env={"KUBECONFIG": kubeconfig}
        )
        message = refusal(process)
        assert secret not in process.output
        return message

    return run


@pytest.mark.parametrize(
    ("flag", "cause", "cure"),
    [
        ("--context=locl", "locl", "local"),
        ("--kind=Deploymnt", "Deploymnt", "Did you mean"),
        ("--selector=app in web", "selector", "label_selector"),
        ("--field-selector=colour=red", "colour", "field_selector"),
        ("--resource-version=999999999999", "999999999999", "resource_version"),
        ("--lease=nowhere/one --journal=:memory:", "nowhere", "NAMESPACE/NAME"),
    ],
)
def test_wrong_flag_is_explained(refused, flag, cause, cure):
    message = refused(*flag.split(" ") if flag.startswith("--lease") else [flag])

    assert cause in message
    assert cure in message


def test_expired_resource_version_is_never_skipped(refused, api, expire_history):
    version = api.resource_version()
    expire_history()

    assert "expired" in refused(f"--resource-version={version}")


def test_untrusted_certificate_is_explained(refused, cluster, authority, tmp_path):
    kubeconfig = write_kubeconfig(
        tmp_path / "config", cluster.url, authority.ca_file, {"token": cluster.token}
    )

    assert "certificate-authority" in refused(kubeconfig=kubeconfig)


@pytest.mark.parametrize("flags", [[], ["--lease=one", "--journal=:memory:"]], ids=["watch", "Lease"])
def test_rejected_token_is_explained_and_not_shown(refused, api, flags):
    message = refused(*flags, kubeconfig=api.kubeconfig({"token": "hunter2"}), secret="hunter2")

    assert "401" in message
    assert "Log in again" in message


@pytest.mark.parametrize(
    ("flags", "cause", "cure"),
    [
        ([], "may not watch configmaps", 'resources ["configmaps"], verbs ["list", "watch"]'),
        (
            ["--lease=one", "--journal=:memory:"],
            "may not get leases",
            'resources ["leases"], verbs ["get", "create", "update"]',
        ),
    ],
    ids=["watch", "Lease"],
)
def test_missing_right_comes_with_the_rule_to_add(refused, api, namespace, flags, cause, cure):
    account = api.create_account(namespace, [rule("configmaps", ["list"])])
    message = refused("-n", namespace, *flags, kubeconfig=account.kubeconfig, secret=account.token)

    assert f"{account.user} {cause}" in message
    assert cure in message


@pytest.mark.parametrize("fault", ["password", "database", "port"])
def test_unusable_database_is_explained_without_its_password(refused, postgres, receiver, fault):
    password = postgres.server.password
    receiver.stop()
    url, cause = {
        "password": (postgres.url.replace(password, f"{password}x"), "authentication failed"),
        "database": (postgres.server.url("absent"), "does not exist"),
        "port": (postgres.url_through(receiver.port), "refused"),
    }[fault]

    assert cause in refused("--journal", url, secret=password)


@pytest.mark.parametrize("log_format", ["json", "console"])
def test_crash_on_a_secret_logs_the_traceback_and_not_the_data(
    python, cluster, api, namespace, tmp_path, log_format
):
    encoded = base64.b64encode(b"hunter2-hunter2").decode()
    api.create(manifest("v1", "Secret", namespace, "login", data={"password": encoded}))
    (tmp_path / "careless.py").write_text("""
import base64
from watcher import Watcher

class Careless(Watcher):
    kind, existing, max_attempts = "Secret", True, 1

    def handle_event(self, event_type, obj, state):
        password = base64.b64decode(obj["data"]["password"])
        int(password)
""")
    flags = ["-n", namespace, "--kubeconfig", cluster.kubeconfig, "--log-level=debug"]
    process = python("-m", "watcher.run", "careless", *flags, f"--log-format={log_format}", cwd=tmp_path)
    process.wait_for_stderr("dead letter")

    assert process.stop() == 0
    assert "int(password)" in process.output
    assert not any(secret in process.output for secret in ("hunter2", encoded, cluster.token))
