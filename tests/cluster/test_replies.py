"""Reading a reply's body."""

import gzip

import httpx
import pytest

from watcher.cluster.http.replies import read_body
from watcher.model.errors import Unreadable


def reply(content, packed):
    pieces = (content[at : at + 100] for at in range(0, len(content), 100))
    return httpx.Response(200, headers={"Content-Encoding": "gzip"} if packed else {}, content=pieces)


@pytest.mark.parametrize("packed", [False, True])
def test_body_is_read_up_to_the_limit_and_refused_past_it(packed):
    body = b"a" * 10_000
    sent = gzip.compress(body) if packed else body
    assert read_body(reply(sent, packed), len(body)) == body
    with pytest.raises(Unreadable, match="longer than"):
        read_body(reply(sent, packed), len(body) - 1)


def test_body_that_only_claims_to_be_gzipped_is_refused():
    with pytest.raises(httpx.DecodingError):
        read_body(reply(b"<html>not at all</html>", True), 100)


def test_body_that_was_compressed_twice_is_refused_with_the_cure():
    sent = iter([gzip.compress(gzip.compress(b"{}"))])
    with pytest.raises(Unreadable, match=r"compressed twice\. Turn compression off in the proxy"):
        read_body(httpx.Response(200, headers={"Content-Encoding": "gzip, gzip"}, content=sent), 100)


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_gzipped_body_is_whole_however_it_arrives_and_refused_if_cut_short(step):
    body = bytes(range(256)) * 20_000
    sent = gzip.compress(body)

    def read(content):
        pieces = (content[at : at + step] for at in range(0, len(content), step))
        return read_body(httpx.Response(200, headers={"Content-Encoding": "gzip"}, content=pieces), 1 << 30)

    assert read(sent) == body
    with pytest.raises(httpx.DecodingError):
        read(sent[:-1])
