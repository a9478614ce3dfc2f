"""What each reply, or the lack of one, does to an event."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from email.utils import formatdate

import pytest
from structlog.testing import capture_logs

from tests.support.invoking import Invoker, calls, name_in
from tests.support.receiver import Receiver, Reply
from tests.support.waiting import TIMEOUT
from watcher import Request
from watcher.testing import Harness

HOUR = 3600


@pytest.fixture
def harness(receiver):
    with Harness(Invoker, url=receiver.url) as started:
        yield started


def outcome(harness):
    return harness.status.pending, [letter.reason for letter in harness.dead_letters]


@pytest.mark.parametrize("status", [200, 202, 204, 299, 303])
def test_success_is_2xx_or_303_whose_location_is_not_fetched(harness, receiver, status):
    receiver.default = Reply(status, headers={"Location": f"{receiver.url}/elsewhere"})
    harness.create("a")
    assert (len(receiver.requests), outcome(harness)) == (1, (0, []))
    assert harness.status.tallies == {("deliveries", (("status", str(status)),)): 1}


@pytest.mark.parametrize(
    "reply", [401, 403, 404, 407, 408, 421, 425, 426, 429, 500, 503, 599, Reply(drop=True)], ids=str
)
def test_passing_fault_is_retried_in_order_while_other_objects_go_on(harness, receiver, reply):
    receiver.reply_next(reply)
    harness.create("a")
    harness.delete("a")
    harness.create("b")
    harness.advance(1)
    assert calls(receiver.requests) == [("ADDED", "a"), ("ADDED", "b"), ("ADDED", "a"), ("DELETED", "a")]
    first, _, again, _ = receiver.requests
    assert first.headers["X-Watcher-Event-Id"] == again.headers["X-Watcher-Event-Id"]
    assert (outcome(harness), harness.status.restarts) == ((0, []), 0)


@pytest.mark.parametrize("status", [400, 405, 409, 413, 422, 499])
def test_any_other_4xx_is_a_dead_letter_with_the_start_of_the_reply(harness, receiver, status):
    receiver.reply_next(Reply(status, b"no such\nteam" + b"." * 5000))
    harness.create("a")
    harness.delete("a")
    assert calls(receiver.requests) == [("ADDED", "a"), ("DELETED", "a")]
    assert outcome(harness) == (0, [f"the function answered {status}: no such team{'.' * 288}"])


def test_409_is_tried_again_for_a_cloudevent_as_knative_specifies(receiver):
    receiver.reply_next(409, 202, 400)
    with Harness(Invoker, url=receiver.url, format="cloudevents") as harness:
        harness.create("busy")
        harness.advance(1)
        harness.create("unparsable")
        assert outcome(harness) == (0, ["the function answered 400: "])
    assert list(map(name_in, receiver.requests)) == ["busy", "busy", "unparsable"]


def test_400_from_a_port_that_speaks_tls_is_not_the_functions_refusal(receiver):
    receiver.default = Reply(400, b"Client sent an HTTP request to an HTTPS server.\n")
    with capture_logs() as logs, Harness(Invoker, url=receiver.url) as harness:
        harness.create("a")
        assert outcome(harness) == (1, [])
    assert "Begin the address with https://" in repr(logs)


def test_delay_grows_with_each_failure(harness, receiver):
    receiver.default = 503
    harness.create("a")
    for tries, delay in enumerate((0.5, 1, 2, 4, 8), 1):
        harness.advance(delay - 0.25)
        assert len(receiver.requests) == tries
        harness.advance(0.25)
        assert len(receiver.requests) == tries + 1


@pytest.mark.parametrize(
    ("header", "not_before", "by"),
    [
        (lambda: "120", 119, 120),
        (lambda: formatdate(time.time() + 600, usegmt=True), 500, 600),
        (lambda: "9" * 400, HOUR - 1, HOUR),
        (lambda: "0", 0.25, 0.5),
        (lambda: "soon", 0.25, 0.5),
    ],
    ids=["seconds", "date", "absurd", "zero", "unreadable"],
)
def test_retry_after_sets_the_delay(harness, receiver, header, not_before, by):
    receiver.reply_next(Reply(429, headers={"Retry-After": header()}))
    harness.create("a")
    harness.advance(not_before)
    assert len(receiver.requests) == 1
    harness.advance(by - not_before)
    assert (len(receiver.requests), outcome(harness)) == (2, (0, []))


@pytest.mark.parametrize("status", [401, 503])
def test_destination_that_refuses_everything_gets_a_few_probes_a_second(harness, receiver, status):
    receiver.default = status
    names = [f"object-{number}" for number in range(300)]
    for name in names:
        harness.create(name)
        harness.advance(0.01)
    harness.advance(7)
    assert 10 <= len(receiver.requests) <= 5 * 10

    receiver.default = 200
    receiver.requests.clear()
    harness.advance(30)
    assert sorted(map(name_in, receiver.requests)) == sorted(names)
    assert outcome(harness) == (0, [])


@pytest.mark.parametrize("reply", [503, 500, Reply(drop=True)], ids=str)
def test_backlog_comes_back_at_once_when_the_function_recovers_but_for_a_retry_after(
    harness, receiver, reply
):
    receiver.reply_next(Reply(500, headers={"Retry-After": "600"}))
    harness.create("told-to-wait")
    receiver.default = reply
    for number in range(30):
        harness.create(f"o{number}")
    harness.advance(40)
    receiver.default = 200
    while harness.status.pending == 31:
        harness.advance(0.25)
    assert harness.status.pending == 1
    assert calls(receiver.requests).count(("ADDED", "told-to-wait")) == 1


def test_objects_that_always_fail_do_not_starve_the_rest(harness, receiver):
    receiver.default = lambda request: 500 if name_in(request).startswith("bad") else 200
    for number in range(5):
        harness.create(f"bad-{number}")
    harness.advance(10)
    for round in range(20):
        for number in range(3):
            harness.create(f"good-{round}-{number}")
        harness.advance(2)
        assert harness.status.pending == 5


def test_objects_that_always_fail_do_not_take_every_probe_by_being_first_in_line(harness, receiver):
    receiver.default = lambda request: 500 if name_in(request).startswith("bad") else 200
    for name in [f"bad-{number}" for number in range(10)] + [f"good-{number}" for number in range(100)]:
        harness.create(name)
    harness.advance(5)
    assert harness.status.pending == 10


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_holds_back_every_call_to_that_destination(receiver, status):
    receiver.reply_next(Reply(status, headers={"Retry-After": "30"}))
    with Harness(Invoker, url=receiver.url, retry_for=10) as harness:
        for number in range(43):
            harness.create(f"object-{number}")
            harness.advance(0.5)
        harness.advance(8.25)
        assert len(receiver.requests) == 1
        harness.advance(0.5)
        assert (len(receiver.requests), outcome(harness)) == (44, (0, []))


@pytest.mark.parametrize("reply", [Reply(429, headers={"Retry-After": "30"}), Reply(503)])
def test_failing_destination_holds_up_no_other_that_the_invoker_calls(receiver, reply):
    class ByTeam(Invoker):
        def build_request(self, event):
            return Request(event.obj, url=event.obj["data"].get("url"))

    with capture_logs() as logs, Receiver() as other, Harness(ByTeam, url=receiver.url) as harness:
        other.default = reply
        for number in range(10):
            harness.create(f"bad-{number}", data={"url": other.url})
        harness.create("good", data={"team": "ours"})
        assert list(map(name_in, receiver.requests)) == ["good"]
    assert f"the call to {other.url} failed" in repr(logs)


@pytest.mark.parametrize(("status", "at_a_time"), [(500, 5), (502, 1)])
def test_healthy_objects_go_at_once_past_300_that_always_fail(harness, receiver, status, at_a_time):
    receiver.default = lambda request: status if name_in(request).startswith("bad") else 200
    for number in range(300):
        harness.create(f"bad-{number}")
    for round in range(10):
        harness.advance(1)
        for number in range(at_a_time):
            harness.create(f"good-{round}-{number}")
            assert harness.status.pending == 300


def test_event_that_is_held_back_past_retry_for_still_gets_a_last_call(receiver):
    receiver.default = 500
    with Harness(Invoker, url=receiver.url, retry_for=0.25) as harness:
        for number in range(20):
            harness.create(f"object-{number}")
        harness.advance(10 * 60)
        assert (harness.status.pending, len(harness.dead_letters)) == (0, 20)
    assert set(Counter(map(name_in, receiver.requests)).values()) == {2}


def test_failing_function_uses_up_retry_for_on_every_object(receiver):
    receiver.default = 503
    with Harness(Invoker, url=receiver.url, retry_for=60) as harness:
        for name in "abcdef":
            harness.create(name)
        harness.advance(59)
        assert outcome(harness) == (6, [])
        harness.advance(10 * 60)
        pending, reasons = outcome(harness)
    assert (pending, len(reasons)) == (0, 6)
    assert all(reason.startswith("retry_for has run out") and "503" in reason for reason in reasons)
    assert set(map(name_in, receiver.requests)) == set("abcdef")


def test_time_in_which_the_function_is_unreachable_does_not_use_up_retry_for(receiver):
    receiver.stop()
    with Harness(Invoker, url=receiver.url, retry_for=60) as harness:
        for name in "abcde":
            harness.create(name)
        harness.advance(HOUR)
        receiver.default = 503
        receiver.start()
        harness.advance(45)
        assert outcome(harness) == (5, [])
        receiver.default = 200
        harness.advance(60)
        assert outcome(harness) == (0, [])


def test_outage_that_one_watcher_saw_does_not_hold_up_the_next(receiver):
    receiver.default = 503
    with Harness(Invoker, url=receiver.url) as first:
        first.advance(100)
        for name in "abcde":
            first.create(name)
        receiver.default = 200
        with Harness(Invoker, url=receiver.url) as second:
            second.create("f")
            assert outcome(second) == (0, [])


def test_connection_is_kept_alive_and_replaced_once_the_function_closes_it(receiver):
    with Harness(Invoker, url=receiver.url, workers=1) as harness:
        receiver.reply_next(Reply(200, b"thanks"), Reply(400, b"no"), 204)
        for name in "abc":
            harness.create(name)
        receiver.stop()
        receiver.start()
        harness.create("d")
        assert harness.status.pending == 0
    assert [request.connection for request in receiver.requests] == [1, 1, 1, 2]


def test_call_that_outlasts_the_timeout_is_retried(receiver):
    receiver.default = Reply(hold=threading.Event())
    with Harness(Invoker, url=receiver.url, timeout=0.2) as harness:
        harness.create("a")
        harness.advance(0.5)
        assert harness.status.tallies == {("deliveries", (("status", "ReadTimeout"),)): 2}
        assert outcome(harness) == (1, [])


def test_default_timeout_is_a_minute():
    assert Invoker.child_spec().options["timeout"] == 60


@pytest.fixture
def endless():
    """Starts a server that sends `head`, and then `piece` after each pause until the client leaves."""
    listener, threads = socket.create_server(("127.0.0.1", 0)), []
    listener.settimeout(TIMEOUT)

    def serve(head, piece, pause):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(head)
            while True:
                connection.sendall(piece)
                time.sleep(pause)

    def start(*script):
        threads.append(threading.Thread(target=serve, args=script, daemon=True))
        threads[-1].start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with listener:
        yield start
    for thread in threads:
        thread.join(TIMEOUT)
        assert not thread.is_alive(), "the client has left its connection open"


@pytest.mark.parametrize(
    ("head", "piece", "pause", "expected"),
    [
        (b"200 OK\r\n\r\n", b"x" * 65536, 0, (0, [])),
        (b"200 OK\r\n\r\n", b"x", 0.05, (0, [])),
        (b"400 No\r\n\r\n", b"x" * 65536, 0, (0, [f"the function answered 400: {'x' * 300}"])),
        (b"200 OK\r\nX-Long: ", b"x", 0.05, (1, [])),
        (b"100 Continue\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n" * 4096, 0, (1, [])),
    ],
    ids=["flood", "drip", "flooding refusal", "dripping header", "flood of interim replies"],
)
@pytest.mark.timeout(TIMEOUT)
def test_endless_reply_is_cut_off(endless, head, piece, pause, expected):
    answered = not expected[0]
    url = endless(b"HTTP/1.1 " + head, piece, pause)
    with Harness(Invoker, url=url, timeout=HOUR if answered else 0.3) as harness:
        harness.create("a")
        assert (outcome(harness), harness.status.error) == (expected, None)


@pytest.mark.parametrize(
    ("body", "ending"),
    [(b"KeyError: 'team'\n", "failed: 500: KeyError: 'team'"), (b"\n", "failed: 500")],
    ids=["with text", "blank"],
)
def test_failed_call_quotes_what_the_function_said(receiver, body, ending):
    receiver.default = Reply(500, body)
    with Harness(Invoker, url=receiver.url, retry_for=1) as harness:
        harness.create("a")
        harness.advance(5)
        assert harness.dead_letters[0].reason.endswith(ending)
