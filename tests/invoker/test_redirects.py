"""A redirect counts as a delivery only if the function has run."""

import pytest
from structlog.testing import capture_logs

from tests.support.invoking import Invoker
from tests.support.receiver import Receiver, Reply
from watcher import Request
from watcher.invoker.signature import signature_headers, signing_key
from watcher.testing import Harness


def redirect(status, location):
    return Reply(status, headers={"Location": location} if location else {})


def outcome(harness):
    return harness.status.pending, len(harness.dead_letters)


@pytest.mark.parametrize("status", [307, 308])
@pytest.mark.parametrize("location", ["/hook/", "{url}/hook/", "hook/#part"])
def test_post_is_repeated_within_the_origin_and_signed_afresh(receiver, status, location):
    receiver.reply_next(redirect(status, location.format(url=receiver.url)))
    with Harness(Invoker, url=receiver.url.replace("//", "//me:pw@") + "/hook", hmac_secret="s") as harness:
        harness.create("a")
        assert outcome(harness) == (0, 0)
        assert harness.status.tallies == {("deliveries", (("status", "200"),)): 1}
    first, second = receiver.requests
    assert (second.method, second.path, second.body) == ("POST", "/hook/", first.body)
    for name in ("X-Watcher-Event-Id", "Authorization"):
        assert second.headers[name] == first.headers[name] is not None
    now = int(second.headers["X-Fission-Auth-Timestamp"])
    assert signature_headers(signing_key("s"), "/hook/", second.body, now).items() <= set(
        second.headers.items()
    )


@pytest.mark.parametrize(
    ("status", "location"),
    [
        (301, "/T0K3N"),
        (302, "/login?next=T0K3N"),
        (304, None),
        (307, "{other}/T0K3N"),
        (308, None),
        (307, "http://[broken"),
        (307, "mailto:T0K3N"),
    ],
)
def test_any_other_redirect_waits_and_names_the_cure(receiver, status, location):
    with capture_logs() as logs, Receiver() as other, Harness(Invoker, url=receiver.url) as harness:
        receiver.reply_next(redirect(status, location and location.format(other=other.url)))
        harness.create("a")
        assert (outcome(harness), len(receiver.requests), other.requests) == ((1, 0), 1, [])
        harness.advance(1)
        assert outcome(harness) == (0, 0)
    assert ("Give the final address as" in repr(logs), "T0K3N" in repr(logs)) == (True, False)


@pytest.mark.parametrize("routed", [False, True], ids=["url", "router"])
@pytest.mark.parametrize(
    ("status", "location"),
    [
        (303, "/users/sign_in?state=T0K3N"),
        (303, "{other}/realms/a/auth?client_id=T0K3N&redirect_uri=x"),
        (303, "{other}/idp?SAMLRequest=T0K3N"),
        (307, "/oauth2/start?rd=T0K3N"),
    ],
)
def test_redirect_to_a_login_page_is_no_delivery(receiver, status, location, routed):
    where = {"router": receiver.url, "function": "f"} if routed else {"url": receiver.url}
    with capture_logs() as logs, Receiver() as other, Harness(Invoker, **where) as harness:
        receiver.reply_next(redirect(status, location.format(other=other.url)))
        harness.create("a")
        assert (outcome(harness), len(receiver.requests), other.requests) == ((1, 0), 1, [])
        harness.advance(1)
        assert outcome(harness) == (0, 0)
    assert ("a redirect to a login page" in repr(logs), "T0K3N" in repr(logs)) == (True, False)


def test_function_that_is_called_login_may_redirect_to_its_result(receiver):
    receiver.default = redirect(303, "/login/result")
    with Harness(Invoker, url=f"{receiver.url}/login") as harness:
        harness.create("a")
        assert outcome(harness) == (0, 0)


def test_circle_of_redirects_ends_and_the_event_waits(receiver):
    receiver.default = redirect(307, "/again")
    with Harness(Invoker, url=receiver.url) as harness:
        harness.create("a")
        assert (outcome(harness), len(receiver.requests)) == ((1, 0), 6)


@pytest.mark.parametrize(
    ("status", "location", "pending"),
    [
        (302, "/thanks", 0),
        (307, "/thanks", 0),
        (302, "/fission-function/f", 0),
        (304, None, 0),
        (308, "https://127.0.0.1:{port}/fission-function/f", 1),
    ],
)
def test_redirect_through_the_router_is_done_unless_a_gateway_moves_the_route(
    receiver, status, location, pending
):
    receiver.default = redirect(status, location and location.format(port=receiver.port))
    with Harness(Invoker, router=receiver.url, function="f") as harness:
        harness.create("a")
        assert (outcome(harness), len(receiver.requests)) == ((pending, 0), 1)


@pytest.mark.parametrize("status", [200, 302, 307, 409, 503])
def test_request_can_accept_more(receiver, status):
    class Lenient(Invoker):
        def build_request(self, event):
            return Request(event.obj, accept=[302, 307, 409, 503])

    receiver.default = redirect(status, "/elsewhere")
    with Harness(Lenient, url=receiver.url) as harness:
        harness.create("a")
        assert (outcome(harness), len(receiver.requests)) == ((0, 0), 1)


@pytest.mark.parametrize("accept", [302, "302", ["302"], [3], None])
def test_accept_that_is_not_a_list_of_status_codes_is_refused(accept):
    with pytest.raises(TypeError, match="accept must be a list of status codes"):
        Request({}, accept=accept)
