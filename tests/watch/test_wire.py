"""From the server's bytes to observations."""

import json

import pytest

from watcher.model.errors import ApiError, Unreadable
from watcher.model.observations import Resource
from watcher.watch import wire
from watcher.watch.wire import Lines, Parser

PODS = Resource("", "v1", "pods", "Pod", True)
METADATA = b'"metadata":{"name":"a","namespace":"n","uid":"u","resourceVersion":"7"%s}'
DEEP = b'[{"a":"}]\\"\\\\","b":' * 5000 + b"0" + b"}]" * 5000


def page(*items):
    return b'{"metadata":{"resourceVersion":"9","continue":"t"},"items":[%s]}' % b", ".join(items)


@pytest.mark.parametrize(
    "value",
    [b"1", DEEP, b"1e999", b"9" * 5000, b'"\\ud800"', b'"\xff"'],
    ids=["plain", "deep", "huge float", "huge integer", "lone surrogate", "not UTF-8"],
)
@pytest.mark.parametrize("place", ["spec", "metadata"])
def test_object_is_identified_and_kept_as_it_came_whatever_it_holds(value, place):
    field = b',"x":' + value
    rest = METADATA % field if place == "metadata" else METADATA % b"" + field
    whole = b'{"kind":"Pod","apiVersion":"v1",%s}' % rest
    parser = Parser(PODS, False)
    listed = parser.page(page(b"{%s}" % rest, whole))
    watched = parser.line(b'{"type":"DELETED","object":%s}' % whole)
    assert (listed.version, listed.token, watched.gone) == ("9", "t", True)
    seen = [(one.key, one.uid, one.version, one.raw) for one in (*listed.observations, watched)]
    assert seen == [("n/a", "u", "7", whole)] * 3


@pytest.mark.parametrize("head", [{}, {"kind": "Pod", "apiVersion": "v1"}], ids=["listed", "watched"])
@pytest.mark.parametrize(
    ("names", "key"),
    [
        ({"name": "a", "namespace": "n"}, "n/a"),
        ({"name": "a-1", "generateName": "a-", "namespace": "n"}, "n/a-1"),
        ({"name": "system:a.b"}, "system:a.b"),
        ({"name": 'é","uid":"x', "namespace": "n"}, 'n/é","uid":"x'),
    ],
)
def test_object_spelt_as_the_server_spells_built_in_kinds_is_identified(head, names, key):
    metadata = {**names, "uid": "u", "resourceVersion": "7", "creationTimestamp": None}
    item = json.dumps({**head, "metadata": metadata}, separators=",:").encode()
    (seen,) = Parser(PODS, False).page(page(item)).observations
    assert (seen.key, seen.uid, seen.version) == (key, "u", "7")
    assert json.loads(seen.raw) == {"kind": "Pod", "apiVersion": "v1", "metadata": metadata}


@pytest.mark.parametrize("spec", [b"1", DEEP], ids=["plain", "deep"])
def test_metadata_only_holds_when_the_server_sends_whole_objects(spec):
    (seen,) = Parser(PODS, True).page(page(b'{%s,"spec":%s}' % (METADATA % b"", spec))).observations
    assert json.loads(seen.raw).keys() == {"kind", "apiVersion", "metadata"}


NOT_LISTS = {
    "empty": b"",
    "HTML": b"<html>",
    "array": b"[]",
    "no items": b'{"metadata":{"resourceVersion":"9"}}',
    "items of another type": page().replace(b"[]", b"{}"),
    "no identity": page(b"{}"),
    "cut short": page()[:-1],
    "deep and cut short": page(DEEP)[:-9],
    "cut short in a string full of quotes": page(b'"' + b'\\"' * 500_000),
}


@pytest.mark.parametrize("body", NOT_LISTS.values(), ids=NOT_LISTS)
def test_reply_that_is_not_a_whole_list_never_passes_for_one(body):
    with pytest.raises(Unreadable):
        Parser(PODS, False).page(body)


@pytest.mark.parametrize(
    "line",
    [b"<p>", b"{}", b'{"type":"NEW","object":{}}', b'{"type":"ADDED","object":null}', DEEP],
    ids=["HTML", "empty", "unknown type", "no object", "deep"],
)
def test_line_that_is_not_an_event_is_unreadable(line):
    with pytest.raises(Unreadable):
        Parser(PODS, False).line(line)


def test_bookmark_gives_its_version_and_an_error_is_raised_with_its_causes():
    parser = Parser(PODS, False)
    assert parser.line(b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"8"}}}') == "8"
    status = {"code": 504, "details": {"causes": [{"reason": "Why"}], "retryAfterSeconds": 1}}
    with pytest.raises(ApiError) as caught:
        parser.line(json.dumps({"type": "ERROR", "object": status}).encode())
    assert (caught.value.status, caught.value.causes, caught.value.retry_after) == (504, ("Why",), 1)


def test_lines_are_the_same_however_the_bytes_are_cut():
    expected = ["é\x85\u2028".encode(), b"a\rb", b"c"]
    data = b"\n\n".join(expected) + b"\nunfinished"
    for size in range(1, len(data) + 1):
        lines, pieces = Lines(), [data[start : start + size] for start in range(0, len(data), size)]
        assert [bytes(line) for piece in pieces for line in lines.feed(piece)] == expected


def test_line_past_the_limit_is_refused_before_its_end(monkeypatch):
    monkeypatch.setattr(wire, "LONGEST_LINE", 10)
    lines = Lines()
    assert len(list(lines.feed(b"123456\n" * 3 + b"1234567890"))) == 3
    with pytest.raises(Unreadable, match="longer than"):
        list(lines.feed(b"1"))
