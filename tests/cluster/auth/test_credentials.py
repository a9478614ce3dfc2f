import json
import os
import ssl
import subprocess
import sys
import tempfile
import traceback

import pytest
import yaml

from tests.support.logins import Plugin, document, encoded, write
from tests.support.signer import Signer
from watcher.cluster.auth import credentials
from watcher.cluster.auth.credentials import load_credentials
from watcher.cluster.official import api_client
from watcher.model.errors import ConfigError

SECRET = "hunter2"
AUTHORITY = Signer()
CERTIFICATE, KEY = AUTHORITY.issue("ann")


@pytest.fixture
def load(tmp_path):
    def load(user=None, cluster=None, **context):
        return load_credentials(write(tmp_path / "config", document(user, cluster, **context)), None, None)

    return load


@pytest.fixture(autouse=True)
def account(tmp_path, monkeypatch):
    folder = tmp_path / "account"
    folder.mkdir()
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", folder)
    return folder


@pytest.fixture
def pod(account, monkeypatch):
    (account / "token").write_text("of-pod")
    (account / "namespace").write_text("team-a\n")
    (account / "ca.crt").write_bytes(AUTHORITY.pem)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")


def authorization(loaded):
    return dict(loaded.current().headers).get("Authorization")


def fault(action):
    with pytest.raises(ConfigError) as caught:
        action()
    shown = "".join(traceback.format_exception(caught.value))
    assert SECRET not in shown
    assert "During handling" not in shown
    assert len(str(caught.value).splitlines()) <= 2
    return str(caught.value)


def test_variable_comes_before_home_and_home_before_the_pod(pod, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    in_pod = load_credentials(None, None, None)
    assert (in_pod.server, in_pod.namespace) == ("https://[::1]:1", "team-a")
    assert authorization(in_pod) == "Bearer of-pod"
    write(tmp_path / ".kube/config", document({"token": "of-home"}))
    assert authorization(load_credentials(None, None, None)) == "Bearer of-home"
    monkeypatch.setenv("KUBECONFIG", str(write(tmp_path / "other", document({"token": "of-variable"}))))
    assert authorization(load_credentials(None, None, None)) == "Bearer of-variable"


def test_what_was_asked_for_never_falls_back_to_the_pod(pod, tmp_path):
    assert "No such file" in fault(lambda: load_credentials(tmp_path / "absent", None, None))
    assert "no kubeconfig" in fault(lambda: load_credentials(None, "staging", None))
    assert "no current-context" in fault(lambda: load_credentials(write(tmp_path / "empty", {}), None, None))


def test_no_credentials_names_the_cure_for_a_desk_and_for_a_pod(monkeypatch):
    assert "Set KUBECONFIG" in fault(lambda: load_credentials(None, None, None))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert "automountServiceAccountToken" in fault(lambda: load_credentials(None, None, None))


def test_namespace_is_the_contexts_then_the_pods_then_default(load, request):
    assert load().namespace == "default"
    request.getfixturevalue("pod")
    assert load().namespace == "team-a"
    assert load(namespace="own").namespace == "own"


def test_server_alone_sends_no_credentials(pod, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(write(tmp_path / "config", document({"token": SECRET}))))
    assert load_credentials(None, None, "https://127.0.0.1:2").current().headers == ()
    plain = load_credentials(None, None, "localhost:8001/")
    assert (plain.server, plain.current().tls) == ("http://localhost:8001", None)


def test_server_with_a_kubeconfig_changes_only_the_address_and_its_name(tmp_path):
    path = write(tmp_path / "config", document({"token": "t"}, {"tls-server-name": "old"}))
    loaded = load_credentials(path, None, "https://[::1]:2/prefix/")
    assert (loaded.server, loaded.tls_server_name) == ("https://[::1]:2/prefix", None)
    assert authorization(loaded) == "Bearer t"


def test_secrets_are_not_sent_in_the_clear(load):
    loaded = load({"token": SECRET, "as": "ann"}, {"server": "http://127.0.0.1:1"})
    assert loaded.current().headers == (("Impersonate-User", "ann"),)


def test_password_in_the_address_moves_to_a_header(load):
    loaded = load({}, {"server": "https://ann:p%40ss@127.0.0.1:1"})
    assert loaded.server == "https://127.0.0.1:1"
    assert authorization(loaded) == authorization(load({"username": "ann", "password": "p@ss"}))
    assert authorization(loaded) == f"Basic {encoded(b'ann:p@ss')}"


def test_proxy_url_comes_before_the_environment(load, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:2")
    assert load({}, {"server": "https://api.test"}).proxy == "http://127.0.0.1:2"
    monkeypatch.setenv("NO_PROXY", "*")
    assert load({}, {"proxy-url": "http://127.0.0.1:3"}).proxy == "http://127.0.0.1:3"


def test_unknown_context_names_the_nearest(tmp_path):
    path = write(tmp_path / "config", document(name="staging"))
    assert "Did you mean staging?" in fault(lambda: load_credentials(path, "stagin", None))
    assert "Use one of: staging." in fault(lambda: load_credentials(path, "x", None))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"users:\n- user: {{token: {SECRET}\n", "at line 3"),
        (f"token: *{SECRET}", "not valid YAML"),
        (f"token: !{SECRET} x", "not valid YAML"),
        (f"token: !!int {SECRET}", "not valid YAML"),
        (f"token: !!bool {SECRET}", "not valid YAML"),
        (f"\0\1{SECRET}", "not valid YAML"),
        ("a: &a {b: *a}", "not valid YAML"),
        (SECRET, "Expected `object`"),
        (f"users: [{{user: {{token: [{SECRET}]}}}}]", "users[0].user.token"),
        ("clusters: [{cluster: {insecure-skip-tls-verify: 'false'}}]", "insecure-skip-tls-verify"),
        (f"users: [{{user: {{client-key-data: {SECRET}!}}}}]", "base64"),
        ("users: [{name: a}, {name: a}]", "twice"),
        ("kind: Pod", "not a kubeconfig"),
        ("current-context: a\ncontexts: [{name: a, context: {cluster: b}}]", 'no cluster "b"'),
    ],
)
def test_broken_file_is_named_and_never_quoted(tmp_path, content, message):
    (tmp_path / "config").write_text(content)
    said = fault(lambda: load_credentials(tmp_path / "config", None, None))
    assert message in said
    assert str(tmp_path / "config") in said


def pair(certificate, key):
    return {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}


@pytest.mark.parametrize(
    ("user", "endpoint", "message"),
    [
        ({}, {"server": ""}, "not a URL"),
        ({}, {"server": f"https://ann:{SECRET}"}, "not a URL"),
        ({}, {"server": "https://a\x7fb"}, "not a URL"),
        ({}, {"proxy-url": f"ann:{SECRET}@proxy.test"}, "proxy-url"),
        ({}, {"certificate-authority": "absent"}, "No such file"),
        ({}, {"certificate-authority-data": encoded(SECRET.encode())}, "not a PEM certificate"),
        ({}, {"certificate-authority": "a", "insecure-skip-tls-verify": True}, "Remove one"),
        ({"tokenFile": "absent"}, {}, "No such file"),
        ({"tokenFile": "a\0b"}, {}, "Cannot read"),
        ({"token": f"{SECRET}\nmore"}, {}, "line break"),
        ({"token": SECRET, "password": SECRET}, {}, "Remove one"),
        ({"as-groups": ["a"]}, {}, "Add `as`"),
        ({"client-certificate-data": encoded(CERTIFICATE)}, {}, "without its key"),
        (pair(CERTIFICATE, SECRET.encode()), {}, "not PEM"),
        (pair(CERTIFICATE, AUTHORITY.issue("bob")[1]), {}, "mismatch"),
        (pair(*AUTHORITY.issue("ann", b"passphrase")), {}, "encrypted"),
        ({"auth-provider": {"name": "azure"}}, {}, "exec plugin"),
    ],
)
def test_bad_setting_gets_cause_and_cure(load, user, endpoint, message):
    assert message in fault(lambda: load(user, endpoint).current())


def test_values_that_go_reads_are_read(tmp_path):
    wrapped = "\n".join(encoded(AUTHORITY.pem)[start : start + 60] for start in range(0, 900, 60))
    content = document({"token": "t\n", "exec": None}, {"certificate-authority-data": wrapped})
    text = yaml.safe_dump(content).replace("main", "2024-01-01") + "preferences: {}\t\n---\nother: 1\n"
    (tmp_path / "config").write_text(text)
    assert authorization(load_credentials(tmp_path / "config", "2024-01-01", None)) == "Bearer t"


def test_verification_is_off_only_when_asked(load):
    assert load().current().tls.verify_mode == ssl.CERT_REQUIRED
    assert load({}, {"insecure-skip-tls-verify": True}).current().tls.verify_mode == ssl.CERT_NONE


def test_rotated_token_is_used_at_once_and_keeps_the_connections(load, tmp_path):
    (tmp_path / "token").write_text("one\n")
    loaded = load({"tokenFile": "token"})
    first = loaded.current()
    assert loaded.current() is first
    assert not loaded.refresh(first)
    (tmp_path / "token").write_text("two\n")
    assert authorization(loaded) == "Bearer two"
    assert loaded.refresh(first)
    assert loaded.current().tls is first.tls
    (tmp_path / "token").write_text("")
    assert authorization(loaded) == "Bearer two"
    (tmp_path / "token").unlink()
    assert authorization(loaded) == "Bearer two"


def test_half_rotated_certificate_is_not_used(load, tmp_path):
    (tmp_path / "crt").write_bytes(CERTIFICATE)
    (tmp_path / "key").write_bytes(KEY)
    loaded = load({"client-certificate": "crt", "client-key": "key"})
    first = loaded.current()
    certificate, key = AUTHORITY.issue("bob")
    (tmp_path / "crt").write_bytes(certificate)
    assert loaded.current().tls is first.tls
    (tmp_path / "key").write_bytes(key)
    assert loaded.current().tls is not first.tls


def test_repr_shows_no_secret(load):
    loaded = load({"token": SECRET, **pair(CERTIFICATE, KEY)})
    shown = repr([loaded, loaded.current(), loaded.current().pems])
    assert SECRET not in shown
    assert "PRIVATE" not in shown


@pytest.mark.parametrize("memfd", [True, False])
def test_keys_never_get_a_name_on_disk(load, tmp_path, monkeypatch, memfd):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with api_client(load(pair(CERTIFICATE, KEY))):
        assert os.listdir(tmp_path / "scratch") == []


def test_websockets_of_the_official_client_never_drop_an_impersonation(load):
    user = {"token": "t", **pair(CERTIFICATE, KEY)}
    own = api_client(load(user)).configuration
    assert own.get_api_key_with_prefix("BearerToken") == "Bearer t"
    assert own.auth_settings()["BearerToken"]["value"] == "Bearer t"
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(own.cert_file, own.key_file)
    other = api_client(load({**user, "as": "bob"})).configuration
    assert (other.get_api_key_with_prefix("BearerToken"), other.key_file) == (None, None)
    assert not other.auth_settings().get("BearerToken", {}).get("value")


def test_ordinary_path_does_not_import_the_costly_packages(tmp_path):
    (tmp_path / "config").write_text(json.dumps(document(Plugin(tmp_path).user())))
    program = (
        "import sys; from watcher.cluster.auth.credentials import load_credentials;"
        "load_credentials(sys.argv[1], None, None).current();"
        "assert not {'kubernetes', 'yaml', 'urllib3'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "config"], check=True)
