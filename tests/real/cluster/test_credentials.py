"""Each way to log in, judged by who the real server says that we are, and compared with kubectl."""

import json
import select
import socket
import ssl
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from tests.support.logins import Plugin, document, encoded, serving, write
from tests.support.signer import Signer
from tests.support.streams import watching
from watcher.cluster.auth import credentials
from watcher.cluster.client import Cluster
from watcher.model.errors import ApiError, ConfigError

STRANGER = Signer()
REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


@pytest.fixture
def server(cluster):
    return cluster


@pytest.fixture
def issue(authority):
    return lambda name: [file.read_bytes() for file in authority.issue(name)]


@pytest.fixture
def config(server, tmp_path):
    def config(user=None, **cluster):
        cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
        endpoint = {"server": server.url, "certificate-authority-data": encoded(server.ca_file.read_bytes())}
        user = {"token": server.token} if user is None else user
        return write(tmp_path / "config", document(user, endpoint | cluster))

    return config


@pytest.fixture
def kubectl(server):
    def kubectl(path):
        flags = [f"--kubeconfig={path}"] if path else []
        command = [server.program("kubectl"), *flags, "create", "--raw", REVIEWS, "-f", "-"]
        return subprocess.run(command, input=json.dumps(REVIEW), capture_output=True, text=True)

    return kubectl


@pytest.fixture
def agreed(kubectl):
    """Return the user of a kubeconfig, once our client, the official one and kubectl agree on it."""

    def agreed(path):
        theirs = kubectl(path)
        assert theirs.returncode == 0, theirs.stderr
        with Cluster(kubeconfig=path) as cluster, cluster.api_client() as client:
            assert user_of(cluster) == user_of(client) == json.loads(theirs.stdout)["status"]["userInfo"]
            return user_of(cluster)

    return agreed


@pytest.fixture(params=["ours", "official"])
def connect(request):
    with ExitStack() as stack:

        def connect(path):
            cluster = stack.enter_context(Cluster(kubeconfig=path))
            return cluster if request.param == "ours" else stack.enter_context(cluster.api_client())

        yield connect


@pytest.fixture
def connect_proxy(server, tmp_path):
    """A CONNECT proxy that leads to the test's server whatever is asked for, and notes what that was."""
    seen = SimpleNamespace(targets=[], logins=[])

    def tunnel(request):
        seen.targets.append(request.path)
        seen.logins.append(request.headers["Proxy-Authorization"])
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as upstream:
            request.send_response(200)
            request.end_headers()
            other = {upstream: request.connection, request.connection: upstream}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    with serving(tunnel) as seen.url, serving(tunnel, STRANGER.server_context(tmp_path)) as seen.secure_url:
        yield seen


def user_of(client):
    if isinstance(client, Cluster):
        return client.request("POST", REVIEWS, REVIEW)["status"]["userInfo"]
    from kubernetes.client import AuthenticationV1Api

    reply = AuthenticationV1Api(client).create_self_subject_review(REVIEW, _preload_content=False)
    return json.loads(reply.data)["status"]["userInfo"]


def name_of(client):
    return user_of(client)["username"].rpartition(":")[2]


@pytest.fixture
def account_token(server, namespace):
    def account_token(name):
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        server.request("POST", accounts, {"metadata": {"name": name}})
        return server.request("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]

    return account_token


def certificate_status(certificate, key):
    return {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}


def test_token(config, agreed):
    assert agreed(config())["username"] == "admin"


def test_wrong_token_is_a_401(config):
    with Cluster(config({"token": "wrong"})) as cluster, pytest.raises(ApiError, match="401"):
        user_of(cluster)


def test_client_certificate(issue, config, agreed):
    certificate, key = issue("ann")
    user = {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}
    assert agreed(config(user))["username"] == "ann"


def test_rotated_certificate_files_are_used(issue, config, connect, tmp_path):
    def rotate(name):
        for file, pem in zip(("crt", "key"), issue(name), strict=True):
            (tmp_path / file).write_bytes(pem)

    rotate("ann")
    client = connect(config({"client-certificate": "crt", "client-key": "key"}))
    assert name_of(client) == "ann"
    rotate("bob")
    assert name_of(client) == "bob"


def test_token_file_wins_over_token_unless_it_is_missing(account_token, server, config, agreed, tmp_path):
    path = config({"token": server.token, "tokenFile": "token"})
    assert agreed(path)["username"] == "admin"
    (tmp_path / "token").write_text(account_token("one") + "\n")
    assert agreed(path)["username"].endswith(":one")


def test_plugin_with_a_token_is_told_what_kubectl_tells_it(server, config, agreed, tmp_path):
    plugin = Plugin(tmp_path)
    plugin.answer(token=server.token)
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    user = plugin.user(command="./plugin", provideClusterInfo=True)
    assert agreed(config(user, tls_server_name="kubernetes", extensions=extensions))["username"] == "admin"
    theirs, ours = plugin.runs
    assert ours == theirs


def test_plugin_with_a_certificate(issue, config, agreed, tmp_path):
    plugin = Plugin(tmp_path)
    plugin.answer(**certificate_status(*issue("ann")))
    assert agreed(config(plugin.user()))["username"] == "ann"


def test_static_credentials_win_over_a_plugin(issue, server, config, agreed, tmp_path):
    plugin = Plugin(tmp_path)
    certificate, key = issue("ann")
    pair = {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)}
    assert agreed(config(plugin.user() | pair))["username"] == "ann"
    assert agreed(config(plugin.user() | {"token": server.token}))["username"] == "admin"
    assert plugin.runs == []


@pytest.mark.parametrize("form", ["token", "certificate"])
def test_401_runs_the_plugin_again_and_repeats_the_request(issue, server, config, connect, tmp_path, form):
    plugin = Plugin(tmp_path, '[ -e "$0.refused" ] && cat "$0.refused" && rm "$0.refused" && exit')
    token = form == "token"
    plugin.answer(**({"token": "revoked"} if token else certificate_status(*STRANGER.issue("ann"))))
    plugin.path.with_suffix(".answer").rename(plugin.path.with_suffix(".refused"))
    plugin.answer(**({"token": server.token} if token else certificate_status(*issue("admin"))))
    assert name_of(connect(config(plugin.user()))) == "admin"
    assert len(plugin.runs) == 2


def test_service_account_token_rotates(account_token, server, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(server.url).port))
    (tmp_path / "ca.crt").write_bytes(server.ca_file.read_bytes())
    (tmp_path / "token").write_text(account_token("one"))
    client = connect(None)
    assert name_of(client) == "one"
    (tmp_path / "next").write_text(account_token("two"))
    (tmp_path / "next").replace(tmp_path / "token")
    assert name_of(client) == "two"


@pytest.mark.parametrize("name", ["ann", "zoë 李"])
def test_impersonation(server, config, agreed, name):
    extra = {"example.com/scope": ["read", "write"]}
    user = {"token": server.token, "as": name, "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": extra}
    groups = ["a", "b", "system:authenticated"]
    assert agreed(config(user)) == {"username": name, "uid": "7", "groups": groups, "extra": extra}


def test_kubectl_proxy(server, config):
    command = [server.program("kubectl"), f"--kubeconfig={config()}", "proxy", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with Cluster(server=f"http://{address}") as cluster, cluster.api_client() as client:
                assert name_of(cluster) == name_of(client) == "admin"
                assert cluster.get("Namespace", "default")
        finally:
            process.kill()


def test_proxy_url_with_a_password(server, config, agreed, connect_proxy):
    assert agreed(config(proxy_url=connect_proxy.url.replace("//", "//ann:p%40ss@")))
    assert connect_proxy.targets == [urlsplit(server.url).netloc] * 3
    assert set(connect_proxy.logins) == {f"Basic {encoded(b'ann:p@ss')}"}


def test_tls_server_name_holds_through_a_proxy(config, agreed, connect_proxy):
    path = config(server="https://127.0.0.2:1", proxy_url=connect_proxy.url, tls_server_name="kubernetes")
    assert agreed(path)
    assert connect_proxy.targets == ["127.0.0.2:1"] * 3


def test_https_proxy_is_used_once_the_system_trusts_it(config, connect, connect_proxy, tmp_path, monkeypatch):
    path = config(proxy_url=connect_proxy.secure_url)
    with Cluster(kubeconfig=path) as doubting, pytest.raises(ConfigError, match=r"proxy.*\n.*SSL_CERT_FILE"):
        user_of(doubting)
    (tmp_path / "trusted.pem").write_bytes(STRANGER.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    assert user_of(connect(path))["username"] == "admin"
    assert len(connect_proxy.targets) == 1


@pytest.mark.parametrize("address", ["url", "secure_url"])
def test_watch_works_through_a_proxy(config, connect_proxy, api, namespace, tmp_path, monkeypatch, address):
    (tmp_path / "trusted.pem").write_bytes(STRANGER.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    with watching(Cluster(config(proxy_url=getattr(connect_proxy, address))), namespace=namespace) as watch:
        for name in "ab":
            api.create_configmap(namespace, name)
            watch.expect(f"created {name}")
        assert watch.ref.status.reconnects == 0
    assert connect_proxy.targets


def test_proxy_from_the_environment_with_cidrs_in_no_proxy(config, agreed, connect_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", connect_proxy.url)
    monkeypatch.setenv("NO_PROXY", "192.0.2.0/24,2001:db8::/32")
    assert agreed(config())
    assert connect_proxy.targets == []
    assert agreed(config(server="https://api.invalid", tls_server_name="kubernetes"))
    assert connect_proxy.targets == ["api.invalid:443"] * 3


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_path_prefix_and_ipv6(server, config, agreed, tmp_path, host):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")

    passed = ("Authorization", "Content-Type")

    def gateway(request):
        if not request.path.startswith("/k8s/c-1/apis/"):
            return request.reply(404)
        reply = httpx.post(
            server.url + request.path.removeprefix("/k8s/c-1"),
            content=request.body(),
            headers={key: value for key, value in request.headers.items() if key.title() in passed},
            verify=ssl.create_default_context(cafile=server.ca_file),
        )
        return request.reply(reply.status_code, reply.content)

    with serving(gateway, STRANGER.server_context(tmp_path), host) as url:
        path = config(server=f"{url}/k8s/c-1/", certificate_authority_data=encoded(STRANGER.pem))
        # `kubectl --raw` drops the prefix, so an ordinary command stands in for it.
        command = [server.program("kubectl"), f"--kubeconfig={path}", "auth", "whoami"]
        assert "admin" in subprocess.run(command, capture_output=True, text=True).stdout
        with Cluster(path) as cluster, cluster.api_client() as client:
            assert name_of(cluster) == name_of(client) == "admin"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["yaml", "json"])
def test_file_as_windows_saves_it(config, agreed, form, encoding):
    path = config()
    text = path.read_text()
    text = json.dumps(yaml.safe_load(text), indent="\t") if form == "json" else text
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert agreed(path)["username"] == "admin"


def test_first_of_several_files_wins_and_each_keeps_its_folder(
    account_token, server, agreed, tmp_path, monkeypatch
):
    first = document({"tokenFile": "token"}) | {"clusters": None}
    second = document({"token": server.token}, {"server": server.url, "certificate-authority": "ca.crt"})
    paths = [
        tmp_path / "absent",
        write(tmp_path / "blank", {"current-context": ""}),
        write(tmp_path / "a/config", first),
        write(tmp_path / "b/config", second | {"current-context": "other"}),
    ]
    (tmp_path / "a/token").write_text(account_token("one"))
    (tmp_path / "b/ca.crt").write_bytes("# Zürich\n".encode() + server.ca_file.read_bytes())
    monkeypatch.setenv("KUBECONFIG", "::".join(map(str, paths)))
    assert agreed(None)["username"].endswith(":one")


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_insecure_skip_tls_verify(config, agreed):
    assert agreed(config(certificate_authority_data=None, insecure_skip_tls_verify=True))


@pytest.mark.parametrize(
    ("user", "endpoint"),
    [
        (None, {"certificate_authority_data": None}),
        (None, {"certificate_authority_data": encoded(STRANGER.pem)}),
        (None, {"certificate_authority_data": None, "insecure_skip_tls_verify": "false"}),
        (None, {"insecure_skip_tls_verify": True}),
        (None, {"tls_server_name": "wrong.invalid"}),
        ({"token": 12345}, {}),
        ({"tokenFile": "absent"}, {}),
        ({"token": "a", "as-groups": ["a"]}, {}),
        ({"auth-provider": {"name": "gcp"}}, {}),
        ({"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "false"}}, {}),
    ],
)
def test_what_kubectl_refuses_is_refused(config, kubectl, user, endpoint):
    path = config(user, **endpoint)
    theirs = kubectl(path)
    assert theirs.returncode != 0
    assert "must be logged in" not in theirs.stderr
    with Cluster(path) as ours, pytest.raises(ConfigError):
        user_of(ours)
