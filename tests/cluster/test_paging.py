"""What a list costs in memory and in requests, whatever the sizes of its objects."""

import tracemalloc
from contextlib import closing
from urllib.parse import parse_qsl, urlsplit

import pytest
from isal import isal_zlib

from tests.support.receiver import Reply
from watcher.cluster.auth.credentials import load_credentials
from watcher.cluster.http.paging import list_all
from watcher.cluster.http.session import Session
from watcher.model.observations import Resource

MAPS = Resource("", "v1", "configmaps", "ConfigMap", True)
POD, LARGE = 25_000, 1_000_000


@pytest.fixture
def listed(receiver):
    """Lists objects of these sizes, and returns the most memory that it took beyond the result."""

    def listed(sizes, obeys_limit=True):
        def page(request):
            query = dict(parse_qsl(urlsplit(request.path).query))
            start = int(query.get("continue", 0))
            end = min(start + int(query["limit"]), len(sizes)) if obeys_limit else len(sizes)
            token = b"%d" % end if end < len(sizes) else b""
            pieces = [b'{"metadata":{"continue":"%s"},"items":[' % token]
            for number in range(start, end):
                pieces += [b'{"n":%d,"text":"' % number, sizes[number], b'"},' if number + 1 < end else b'"}']
            return Reply(body=packed([*pieces, b"]}"]), headers={"Content-Encoding": "gzip"})

        receiver.default = page
        with closing(Session(load_credentials(None, None, receiver.url))) as session:
            tracemalloc.start()
            try:
                objects = list_all(session, MAPS, None, {"limit": 500})
                kept, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
        assert [(obj["n"], len(obj["text"])) for obj in objects] == list(enumerate(sizes))
        return peak - kept

    return listed


def packed(pieces):
    """A number stands for that many letters."""
    packer = isal_zlib.compressobj(1, wbits=31)
    parts = [packer.compress(b"x" * piece if isinstance(piece, int) else piece) for piece in pieces]
    return b"".join([*parts, packer.flush()])


@pytest.mark.parametrize("small", [0, 900], ids=["alone", "after small ones"])
def test_large_objects_are_listed_in_little_memory(listed, receiver, small):
    assert listed([100] * small + [LARGE] * 120) < 50 << 20
    assert len(receiver.requests) < 30


def test_ordinary_objects_take_one_request_for_500(listed, receiver):
    listed([POD] * 1500)
    assert len(receiver.requests) == 3


def test_pages_grow_again_after_the_large_objects(listed, receiver):
    listed([LARGE] * 20 + [100] * 5000)
    assert len(receiver.requests) < 25


def test_server_that_ignores_the_limit_is_still_listed(listed):
    listed([LARGE] * 20, obeys_limit=False)
