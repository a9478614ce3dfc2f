import pytest

from tests.support.logins import refusing_proxy
from watcher import Cluster, Unreachable
from watcher.cluster.auth import oidc
from watcher.cluster.http.proxy import proxy_for
from watcher.model.errors import ConfigError

PROXY = "http://proxy.test:3128"


@pytest.mark.parametrize(
    ("no_proxy", "host", "exempt"),
    [
        ("", "api.test", False),
        ("*", "api.test", True),
        ("api.test", "API.test", True),
        (" other , API.TEST ,", "a.api.test", True),
        ("api.test", "myapi.test", False),
        (".api.test", "api.test", False),
        (".api.test", "a.api.test", True),
        ("*.api.test", "a.api.test", True),
        ("api.test:443", "api.test", True),
        ("api.test:443", "api.test:6443", False),
        ("192.0.2.0/24", "192.0.2.7:6443", True),
        ("192.0.2.1/24", "192.0.2.7", True),
        ("192.0.2.0/24", "[::ffff:192.0.2.7]", True),
        ("192.0.2.0/24", "198.51.100.7", False),
        ("192.0.2.0/24", "api.test", False),
        ("2.7", "192.0.2.7", False),
        ("192.0.2.7:6443", "192.0.2.7:6443", True),
        ("2001:db8::/32", "[2001:db8::7]:6443", True),
        ("2001:db8::/32", "192.0.2.7", False),
        ("2001:db8:0::7", "[2001:db8::7]", True),
        ("[2001:db8::7]:6443", "[2001:db8::7]:6443", True),
        ("[2001:db8::7]:6443", "[2001:db8::7]", False),
        ("a/b,192.0.2.0/99,:443,[,::::", "192.0.2.7", False),
        ("", "localhost:6443", True),
        ("", "127.0.0.2", True),
        ("", "[::1]", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(monkeypatch, no_proxy, host, exempt):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(f"https://{host}/api") == (None if exempt else PROXY)


def test_each_scheme_has_its_own_variable_and_upper_case_wins(monkeypatch):
    monkeypatch.setenv("http_proxy", "lower.test:1")
    assert proxy_for("https://api.test") is None
    assert proxy_for("http://api.test") == "http://lower.test:1"
    monkeypatch.setenv("HTTP_PROXY", PROXY)
    assert proxy_for("http://api.test") == PROXY


@pytest.mark.parametrize("value", ["ftp://me:hunter2@proxy.test", "http://me:hunter2", "http://me:hunter2@["])
def test_bad_proxy_is_refused_without_its_password(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(ConfigError, match="HTTPS_PROXY") as caught:
        proxy_for("https://api.test")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_that_refuses_a_call_to_the_api_server_is_named_with_its_status_and_the_cure(
    monkeypatch, scheme
):
    with refusing_proxy(407) as proxy, Cluster(server=f"{scheme}://api.invalid") as cluster:
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:hunter2@{proxy}")
        with pytest.raises(Unreachable) as caught:
            cluster.list("pods")
    assert str(caught.value) == (
        f"cannot reach {scheme}://api.invalid: the proxy {proxy} answered 407 Proxy Authentication Required. "
        "Check that the proxy's URL has the right user and password"
    )


def test_proxy_that_refuses_a_call_to_an_oidc_issuer_is_named_with_its_status(monkeypatch):
    with refusing_proxy(407) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        with pytest.raises(ConfigError, match=f"the proxy {proxy} answered 407"):
            oidc.renew({"idp-issuer-url": "https://issuer.invalid", "client-id": "a", "refresh-token": "b"})
