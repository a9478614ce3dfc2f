"""Tokens, signatures and certificates, and keeping them and secret URLs out of sight."""

import base64
import random
import socket
import ssl
import time
from unittest import mock

import pytest
from structlog.testing import capture_logs

from tests.support.invoking import Invoker, calls
from tests.support.receiver import Receiver, Reply
from tests.support.signer import Signer
from watcher import Request
from watcher.testing import Harness


class Verbatim(Invoker):
    def build_request(self, event):
        data = event.obj["data"]
        return Request(data.get("body", "").encode(), data.get("headers", {}), data.get("url"))


def test_token_is_read_for_each_call_and_outlasts_a_gap_in_its_file(receiver, tmp_path):
    token = tmp_path / "token"
    token.write_text("first\n")
    with Harness(Invoker, url=receiver.url, token_file=token) as harness:
        harness.create("a")
        token.unlink()
        harness.create("b")
        token.write_text("second")
        harness.create("c")
    sent = [request.headers["Authorization"] for request in receiver.requests]
    assert sent == ["Bearer first", "Bearer first", "Bearer second"]


def test_login_in_the_url_is_sent_as_basic_authentication(receiver):
    with Harness(Invoker, url=receiver.url.replace("//", "//me:p%40ss@")) as harness:
        harness.create("a")
    assert receiver.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize(
    ("secret", "options", "body", "now", "signature"),
    [
        (
            "test-secret-must-be-32-bytes-min",
            {"function": "hello"},
            '{"kind":"Pod"}',
            1715000000,
            "3b99195785bc9b756f687507bedb3f18f12b793329fd994ea4447a945365cabb",
        ),
        (
            "s3cr3t",
            {"function": "notify", "function_namespace": "team-a", "function_alias": "prod"},
            '{"name":"café"}\n',
            1800000059,
            "c6d67e5b56f5ed5148a09ef9321c8b54be936151d64609a0d4b0cd748144e51d",
        ),
    ],
)
def test_each_attempt_is_signed_as_fission_does(receiver, monkeypatch, secret, options, body, now, signature):
    monkeypatch.setenv("FISSION_INTERNAL_AUTH_SECRET", secret)
    receiver.reply_next(503)
    with Harness(Verbatim, router=receiver.url, **options) as harness:
        with mock.patch.object(time, "time", return_value=now - 300):
            harness.create("a", data={"body": body})
        with mock.patch.object(time, "time", return_value=now + 0.5):
            harness.advance(1)
    first, second = (request.headers for request in receiver.requests)
    assert (second["X-Fission-Auth-Signature"], second["X-Fission-Auth-Timestamp"]) == (signature, str(now))
    assert first["X-Fission-Auth-Signature"] != signature


def test_fissions_secret_does_not_sign_for_a_plain_url(receiver, monkeypatch):
    monkeypatch.setenv("FISSION_INTERNAL_AUTH_SECRET", "s3cr3t")
    with Harness(Invoker, url=receiver.url) as harness:
        harness.create("a")
    assert "X-Fission-Auth-Signature" not in receiver.requests[0].headers


def test_token_and_signature_go_only_to_the_invokers_own_host_and_port(receiver, tmp_path):
    (tmp_path / "token").write_text("token")
    options = {"url": receiver.url, "token_file": tmp_path / "token", "hmac_secret": "s3cr3t"}
    with Receiver() as other, Harness(Verbatim, **options) as harness:
        harness.create("a", data={"url": f"{receiver.url}/another/path"})
        harness.create("b", data={"url": other.url})
    credentials = {"Authorization", "X-Fission-Auth-Signature"}
    assert credentials & set(receiver.requests[0].headers) == credentials
    assert credentials & set(other.requests[0].headers) == set()


def echoed(status):
    def answer(request):
        login = base64.b64decode(request.headers["Authorization"].removeprefix("Basic "))
        return Reply(status, f"{request.path} {request.headers['Authorization']} {login}".encode())

    return answer


@pytest.mark.parametrize("answer", [None, Reply(drop=True), echoed(400), echoed(500)])
def test_webhook_path_and_password_reach_no_log_status_or_dead_letter(receiver, answer):
    url = receiver.url.replace("//", "//me:hunter2@") + "/services/T0K3N?key=QU3RY"
    receiver.default = answer
    if answer is None:
        receiver.stop()
    with capture_logs() as logs, Harness(Invoker, url=url, retry_for=5) as harness:
        for name in "abcd":
            harness.create(name)
        harness.advance(60)
        shown = repr((logs, harness.status, harness.dead_letters))
    assert len(logs) >= 4
    secrets = ("hunter2", "T0K3N", "QU3RY", base64.b64encode(b"me:hunter2").decode())
    assert [secret for secret in secrets if secret in shown] == []


def test_authorization_from_a_subclass_is_not_quoted_from_a_refusal(receiver):
    receiver.default = Reply(400, b"bad token xoxb-123")
    with Harness(Verbatim, url=receiver.url) as harness:
        harness.create("a", data={"headers": {"authorization": "Bearer xoxb-123"}})
        assert harness.dead_letters[0].reason == "the function answered 400: bad token [hidden]"


def test_key_in_a_header_and_password_in_a_long_url_are_not_quoted_from_a_refusal(receiver):
    receiver.default = Reply(400, b"bad key k-123 " + b"." * 255 + b" for https://me:hunter2-hunter2@host/")
    with Harness(Verbatim, url=receiver.url) as harness:
        harness.create("a", data={"headers": {"X-Api-Key": "k-123"}})
        reason = harness.dead_letters[0].reason
    assert (reason.endswith("for https://host"), "k-123" in reason) == (True, False)


@pytest.mark.parametrize("sent", [True, False], ids=["sent", "fetched by the function"])
@pytest.mark.parametrize(
    ("size", "quote"),
    [
        (1000, lambda value: value),
        (1000, base64.b64encode),
        (100_000, lambda value: value),
        (1000, lambda value: value[:40] + b"..."),
    ],
    ids=["whole", "encoded", "longer than is read", "cut by the function"],
)
def test_long_secret_that_a_refusal_quotes_reaches_no_log_or_dead_letter(receiver, sent, size, quote):
    value = random.Random(size).randbytes(size).hex().encode()
    receiver.default = Reply(422, b"invalid value: " + quote(value))
    options = {"kind": "Secret", "url": receiver.url, "send_secret_values": sent}
    with capture_logs() as logs, Harness(Invoker, **options) as harness:
        harness.create("a", data={"key": base64.b64encode(value).decode()})
        reason = harness.dead_letters[0].reason
    assert reason.rstrip(".") == "the function answered 422: invalid value: [hidden]"
    assert quote(value)[:8].decode() not in repr(logs)


def test_secret_and_key_that_a_failure_quotes_reach_no_log(receiver, tmp_path):
    (tmp_path / "token").write_text("t-123")
    receiver.default = Reply(503, b"t-123 cannot store hunter2-hunter2")
    options = {"kind": "Secret", "url": receiver.url, "token_file": str(tmp_path / "token")}
    with capture_logs() as logs, Harness(Invoker, **options) as harness:
        harness.create("a", data={"key": base64.b64encode(b"hunter2-hunter2").decode()})
        harness.advance(10)
    assert "503: [hidden] cannot store [hidden]" in repr(logs)
    assert "hunter2" not in repr(logs)


def test_401_through_the_router_names_fissions_secret(receiver):
    receiver.default = 401
    with capture_logs() as logs, Harness(Invoker, router=receiver.url, function="f") as harness:
        harness.create("a")
    assert "fission-internal-auth" in repr(logs)


@pytest.fixture
def private_ca(receiver, tmp_path):
    """Makes the receiver speak TLS, and returns the certificate to trust."""
    authority = Signer()
    (tmp_path / "ca").write_bytes(authority.pem)
    context = authority.server_context(tmp_path)
    server = receiver._server
    accept = server.get_request
    server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    receiver.url = receiver.url.replace("http:", "https:")
    return tmp_path / "ca"


def test_function_behind_a_private_ca_is_called_only_once_that_is_trusted(receiver, private_ca):
    with capture_logs() as logs, Harness(Invoker, url=receiver.url) as harness:
        harness.create("untrusted")
        harness.advance(2)
        assert harness.status.pending == 1
    assert "TLS failed: unable to get local issuer" in repr(logs)
    with Harness(Invoker, url=receiver.url, ca_file=private_ca) as harness:
        harness.create("trusted")
    assert calls(receiver.requests) == [("ADDED", "trusted")]


def test_host_with_a_final_dot_matches_its_certificate(receiver, private_ca, monkeypatch):
    asked, resolve = [], socket.getaddrinfo

    def to_loopback(host, *arguments, **options):
        asked.append(host)
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", to_loopback)
    with Harness(Invoker, url=f"https://function.test.:{receiver.port}/", ca_file=private_ca) as harness:
        harness.create("a")
    assert (calls(receiver.requests), asked) == ([("ADDED", "a")], ["function.test."])


def test_invokers_and_their_workers_share_one_tls_context(receiver, private_ca):
    with mock.patch.object(ssl, "create_default_context", wraps=ssl.create_default_context) as made:
        for name in ("one", "two"):
            with Harness(Invoker, url=receiver.url, ca_file=private_ca, name=name) as harness:
                for number in range(8):
                    harness.create(f"object-{number}")
    assert (len(receiver.requests), made.call_count) == (16, 1)
