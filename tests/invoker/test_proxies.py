"""A call that a proxy does not pass on."""

import pytest
from structlog.testing import capture_logs

from tests.support.invoking import Invoker
from tests.support.logins import refusing_proxy
from watcher.testing import Harness
from watcher.testing.server import free_port


def failure(monkeypatch, scheme, proxy):
    """Return the tallies and the log of an event that outlasts `retry_for`."""
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:hunter2@{proxy}")
    with capture_logs() as logs, Harness(Invoker, url=f"{scheme}://function.invalid", retry_for=1) as harness:
        harness.create("a")
        harness.advance(5)
        assert (harness.status.pending, harness.dead_letters) == (1, [])
        assert "hunter2" not in str(logs)
        return {dict(labels)["status"] for _, labels in harness.status.tallies}, str(logs)


@pytest.mark.parametrize(
    ("scheme", "status"), [("https", 407), ("https", 403), ("https", 502), ("http", 407)]
)
def test_refusal_names_the_status_and_the_proxy_and_the_event_waits(monkeypatch, scheme, status):
    with refusing_proxy(status) as proxy:
        statuses, log = failure(monkeypatch, scheme, proxy)
    assert statuses == {str(status)}
    assert f"the proxy {proxy} answered {status} " in log
    assert ("user and password" in log) == (status == 407)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_that_is_down_is_named(monkeypatch, scheme):
    proxy = f"127.0.0.1:{free_port()}"
    assert f"Connection refused, through the proxy {proxy}" in failure(monkeypatch, scheme, proxy)[1]
