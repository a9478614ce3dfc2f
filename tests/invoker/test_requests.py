"""What a function is sent, and the options that say so."""

import base64
import json

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_binary_event

from tests.support.invoking import Invoker, calls
from watcher import ConfigError, Request
from watcher.testing import Harness

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
ROUTED = {"router": "http://127.0.0.1:1", "function": "hello"}


def test_each_change_is_posted_with_fissions_headers_and_an_id_of_its_own(receiver):
    with Harness(Invoker, url=f"{receiver.url}/hook?team=a") as harness:
        sent = [
            harness.create("a", data={"text": "café"}),
            harness.modify("a", data={"text": "tea"}),
            harness.delete("a"),
        ]
    requests = receiver.requests
    assert calls(requests) == [("ADDED", "a"), ("MODIFIED", "a"), ("DELETED", "a")]
    assert [request.json() for request in requests] == sent
    assert len({request.headers["X-Watcher-Event-Id"] for request in requests}) == 3
    for request in requests:
        assert (request.method, request.path) == ("POST", "/hook?team=a")
        assert request.headers.get_all("Content-Type") == ["application/json"]
        assert request.headers["X-Kubernetes-Object-Type"] == "ConfigMap"


@pytest.mark.parametrize(
    ("base", "options", "path"),
    [
        ("", {}, "/fission-function/hello"),
        ("/", {"function_namespace": "team-a"}, "/fission-function/team-a/hello"),
        ("", {"function_alias": "prod"}, "/fission-function/hello:prod"),
        ("", {"function_namespace": "b", "function_version": "v2"}, "/fission-function/b/hello:v2"),
        ("/behind/", {}, "/behind/fission-function/hello"),
    ],
)
def test_path_follows_fissions_rule(receiver, base, options, path):
    with Harness(Invoker, router=receiver.url + base, function="hello", **options) as harness:
        harness.create("a")
    assert [request.path for request in receiver.requests] == [path]


def test_router_comes_from_fissions_variable(receiver, monkeypatch):
    monkeypatch.setenv("ROUTER_INTERNAL_URL", receiver.url)
    with Harness(Invoker, function="hello") as harness:
        harness.create("a")
    assert [request.path for request in receiver.requests] == ["/fission-function/hello"]


def test_cloudevents_are_read_by_the_sdk(receiver):
    with Harness(Invoker, url=receiver.url, format="cloudevents", name="café watcher") as harness:
        sent = [harness.create("team/a"), harness.modify("team/a", data={"k": "é"}), harness.delete("team/a")]
    for request, obj, type in zip(receiver.requests, sent, ("created", "modified", "deleted"), strict=True):
        event = from_binary_event(HTTPMessage(dict(request.headers), request.body))
        assert event.get_specversion() == "1.0"
        assert event.get_id() == request.headers["X-Watcher-Event-Id"]
        assert (event.get_type(), event.get_subject()) == (f"k8s-watcher.{type}", "team/a")
        assert event.get_source() == "/watchers/caf%C3%A9%20watcher"
        assert event.get_extension("kind") == "ConfigMap"
        assert event.get_data() == obj


class Chat(Invoker):
    def build_request(self, event):
        if event.type == "deleted":
            return None
        data = event.obj.get("data", {})
        return Request({"text": event.obj["metadata"]["name"]}, data.get("headers", {}), data.get("url"))


def test_subclass_chooses_the_body_the_headers_and_whether_to_send(receiver):
    with Harness(Chat, url=receiver.url) as harness:
        harness.create("a", data={"headers": {"Content-Type": "text/x-chat"}})
        harness.delete("a")
        harness.create("b")
    first, second = receiver.requests
    assert (first.json(), second.json()) == ({"text": "a"}, {"text": "b"})
    assert first.headers.get_all("Content-Type") == ["text/x-chat"]
    assert second.headers["X-Watcher-Event-Id"]


@pytest.mark.parametrize("value", ["hunter2\r\nX-Injected: 1", "hunter2 ✓"])
def test_header_that_http_cannot_carry_is_a_dead_letter_and_no_crash(receiver, value):
    with Harness(Chat, url=receiver.url) as harness:
        harness.create("a", data={"headers": {"X-Key": value}})
        harness.create("b")
        assert [letter.reason for letter in harness.dead_letters] == [
            "a header of the request holds a character that HTTP cannot carry"
        ]
    assert [request.json() for request in receiver.requests] == [{"text": "b"}]


class Everything(Invoker):
    kind = "Secret"

    def build_request(self, event):
        return Request([event.obj, event.old, event.raw.decode(), repr(event.changes)])


def rotate_a_secret(cls, receiver, **options):
    """Return the two values, as they are stored."""
    first, second = (base64.b64encode(value).decode() for value in (b"first value", b"second value"))
    with Harness(cls, kind="Secret", url=receiver.url, **options) as harness:
        harness.create("login")
        for value in (first, second):
            applied = {"annotations": {LAST_APPLIED: json.dumps({"data": {"password": value}})}}
            harness.modify("login", data={"password": value}, metadata=applied)
        harness.modify("login", metadata={"annotations": None})
        harness.delete("login")
    assert len(receiver.requests) == 5
    return first, second


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Invoker, {}),
        (Invoker, {"format": "cloudevents"}),
        (Invoker, {"metadata_only": True}),
        (Everything, {}),
    ],
)
def test_values_of_a_secret_reach_no_request(receiver, cls, options):
    values = rotate_a_secret(cls, receiver, **options)
    bodies = [request.body.decode() for request in receiver.requests]
    assert [body for body in bodies for value in values if value in body] == []


@pytest.mark.parametrize("opted_in", [False, True])
def test_secret_keeps_its_keys_and_its_values_only_on_request(receiver, opted_in):
    _, value = rotate_a_secret(Invoker, receiver, send_secret_values=opted_in)
    assert receiver.requests[-1].json()["data"] == {"password": value if opted_in else ""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs either the option 'url', or both"),
        ({"function": "hello"}, "needs either"),
        ({"router": "http://127.0.0.1:1"}, "needs either"),
        ({**ROUTED, "url": "http://127.0.0.1:1"}, "needs either"),
        ({"url": "127.0.0.1/hunter2"}, "'url' must be a URL"),
        ({"url": "ftp://127.0.0.1/hunter2"}, "'url' must be a URL"),
        ({"url": "http://127.0.0.1:99999/hunter2"}, "'url' must be a URL"),
        ({"url": "http://127.0.0.1:0/hunter2"}, "'url' must be a URL"),
        ({"url": "http:///hunter2"}, "'url' must be a URL"),
        ({**ROUTED, "router": "router"}, "'router' must be a URL"),
        ({**ROUTED, "function": "../admin"}, "'function' must be a DNS label"),
        ({**ROUTED, "function_namespace": "a/b"}, "'function_namespace' must be a DNS label"),
        ({**ROUTED, "function_alias": "a", "function_version": "b"}, "and not both"),
        ({**ROUTED, "format": "xml"}, "'format' must be one of 'fission', 'cloudevents'"),
        ({**ROUTED, "timeout": 0}, "'timeout' must be"),
        ({**ROUTED, "token_file": "absent"}, "'token_file': cannot read absent"),
        ({**ROUTED, "token_file": __file__}, "must hold one line"),
        ({**ROUTED, "ca_file": "absent"}, "'ca_file': cannot read absent"),
        ({**ROUTED, "ca_file": __file__}, "holds no certificate"),
    ],
)
def test_bad_option_fails_the_start_and_is_named(options, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Harness(Invoker, **options)
    assert "hunter2" not in str(raised.value)
