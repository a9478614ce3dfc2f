"""When a Cluster's calls are repeated, and what an owner can add to them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.receiver import Reply
from tests.support.waiting import TIMEOUT
from watcher import ApiError, Cluster
from watcher.cluster.client import sibling


class Waits(list):
    """A stop event that is never set, and whose waits take no time."""

    def __bool__(self):
        return True

    def wait(self, seconds):
        self.append(seconds)
        return False


def busy(retry_after, status=429):
    return Reply(status, headers={"Retry-After": retry_after})


@pytest.mark.parametrize("status", [429, 500, 503])
def test_call_is_repeated_whole_when_the_server_asks(receiver, status):
    receiver.reply_next(busy("0", status), Reply(body=b"done"))
    with Cluster(server=receiver.url) as cluster:
        assert cluster.request("POST", "/things", {"a": 1}) == "done"
    assert [request.json() for request in receiver.requests] == [{"a": 1}] * 2


@pytest.mark.parametrize(
    ("reply", "expected", "retry_after"),
    [
        (busy("1"), [1] * 10, 1),
        (busy("12"), [12, 12], 12),
        (busy("31"), [], 31),
        (busy("1", 409), [], 1),
        (busy("Thu, 01 Jan 2015 00:00:00 GMT"), [], 0),
        (Reply(429), [], None),
        (Reply(429, b'{"code":429,"details":{"retryAfterSeconds":2}}'), [], 2),
    ],
    ids=["ten times", "30 s in all", "too long", "another status", "a date", "no header", "only in the body"],
)
def test_waits_are_limited_and_the_last_refusal_is_raised(receiver, reply, expected, retry_after):
    receiver.default, waits = reply, Waits()
    with sibling(Cluster(server=receiver.url), waits) as cluster, pytest.raises(ApiError) as caught:
        cluster.request("GET", "/")
    assert (waits, len(receiver.requests)) == (expected, len(expected) + 1)
    assert (caught.value.status, caught.value.retry_after) == (reply.status, retry_after)


def test_stop_ends_a_wait_and_later_calls_still_work(receiver):
    stop = threading.Event()
    receiver.reply_next(busy("30"), Reply(body=b"done"))
    with sibling(Cluster(server=receiver.url), stop) as cluster, ThreadPoolExecutor() as pool:
        call = pool.submit(cluster.request, "GET", "/")
        receiver.wait_for(1)
        stop.set()
        assert call.exception(min(TIMEOUT, 20)).retry_after == 30
        assert cluster.request("GET", "/") == "done"


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("get", ("pod", "a")),
        ("list", ("pod",)),
        ("patch", ("pod", "a", {})),
        ("logs", ("a",)),
        ("request", ("GET", "/")),
    ],
)
def test_before_call_runs_once_on_the_callers_thread_before_any_request(receiver, method, arguments):
    pods = {"name": "pods", "kind": "Pod", "namespaced": True}
    receiver.default, calls = Reply(body=json.dumps({"resources": [pods], "items": []}).encode()), []

    def note():
        calls.append((threading.current_thread(), len(receiver.requests)))

    with sibling(Cluster(server=receiver.url), before_call=note) as cluster:
        getattr(cluster, method)(*arguments)
    assert calls == [(threading.current_thread(), 0)]
