"""A Cluster in the child of a fork."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.receiver import Reply
from tests.support.waiting import TIMEOUT
from watcher import Cluster
from watcher.cluster.client import info_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_a_child(call):
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join(TIMEOUT)
    code = child.exitcode
    child.kill()
    child.join()
    assert code == 0


def test_child_opens_its_own_connection_and_leaves_the_parents_open(receiver):
    def call_and_close():
        with cluster:
            cluster.request("GET", "/")

    with Cluster(server=receiver.url) as cluster:
        cluster.request("GET", "/")
        in_a_child(call_and_close)
        cluster.request("GET", "/")
    assert [request.connection for request in receiver.requests] == [1, 2, 1]


def test_abort_in_the_child_does_not_cut_a_request_of_the_parent(receiver):
    hold = threading.Event()
    receiver.default = Reply(body=b"ok", hold=hold)
    with Cluster(server=receiver.url) as cluster, ThreadPoolExecutor() as pool:
        call = pool.submit(cluster.request, "GET", "/")
        receiver.wait_for(1)
        try:
            in_a_child(cluster._session.abort)
        finally:
            hold.set()
        assert call.result(TIMEOUT) == "ok"


def test_child_waits_for_no_lock_that_was_held_at_the_fork(receiver):
    with Cluster(server=receiver.url) as cluster, contextlib.ExitStack() as held:
        cluster.request("GET", "/")
        site, session = info_of(cluster), cluster._session
        for lock in (site.credentials._lock, site._lock, session._lock, cluster._opening):
            held.enter_context(lock)
        in_a_child(lambda: (cluster.request("GET", "/"), session.close()))
    assert len(receiver.requests) == 2
