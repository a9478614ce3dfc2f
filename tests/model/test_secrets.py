import base64
import json

import pytest

from watcher import Event, EventType
from watcher.model.secrets import LAST_APPLIED, hide_urls, hide_values
from watcher.model.text import describe


def event(kind, before, after):
    def raw(value):
        metadata = {"name": "a", "annotations": {LAST_APPLIED: value, "note": value and "public"}}
        data = {"tls.key": value, "same": "private same"}
        return json.dumps({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data}).encode()

    return Event(EventType.MODIFIED, raw(after), raw(before), ("id",), 1, "watch")


def test_redacted_secret_names_its_keys_and_shows_no_value():
    whole = event("Secret", "private 1", "private 2")
    hidden = whole.redacted()
    assert "private" not in f"{hidden.obj} {hidden.old} {hidden.raw} {hidden.changes} {whole!r}"
    assert (hidden.id, hidden.obj["data"]) == (whole.id, {"tls.key": "", "same": ""})
    assert hidden.changes[-1] == ('data["tls.key"]', "[hidden]", "[hidden]")
    assert whole.obj["data"]["tls.key"] == "private 2"


def test_secret_is_redacted_whatever_a_hook_has_done_to_its_copy():
    whole = event("Secret", "private 1", "private 2")
    del whole.obj["kind"]
    hidden = whole.redacted()
    assert "private" not in f"{hidden.obj} {hidden.old} {hidden.raw} {hidden.changes}"


def annotated(value, annotations):
    data = {"token": base64.b64encode(value.encode()).decode()} if value else None
    secret = {"kind": "Secret", "metadata": {"name": "a", "annotations": annotations}, "data": data}
    return json.dumps(secret).encode()


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        ("kapp.k14s.io/original", '{"kind":"Secret","stringData":{"lost":"private 0"}}', "[hidden]"),
        ("example.com/source", "kind: Secret\nstringData:\n  lost: private 0\n", "[hidden]"),
        ("openshift.io/token-secret.value", "private 0", "[hidden]"),
        ("objectset.rio.cattle.io/applied", "H4sIAAAAprivate", "[hidden]"),
        ("note", "was private 1, is cHJpdmF0ZSAy", "was [hidden], is [hidden]"),
        ("owner", "the shop team", "the shop team"),
    ],
)
def test_annotation_that_repeats_a_value_is_hidden(name, text, shown):
    before, after = annotated("private 1", {}), annotated("private 2", {name: text})
    hidden = Event(EventType.MODIFIED, after, before, ("id",), 1, "watch").redacted()
    assert hidden.obj["metadata"]["annotations"] == {name: shown}
    assert [change.new for change in hidden.changes] == [shown, "[hidden]"]
    undone = Event(EventType.MODIFIED, before, after, ("id",), 1, "watch").redacted()
    assert "private" not in f"{hidden.raw} {undone.old} {undone.changes}"


def test_copy_of_the_manifest_is_hidden_on_a_secret_that_is_watched_without_its_data():
    raw = annotated(None, {"kapp.k14s.io/original": '{"data":{"k":"cHJpdmF0ZQ=="}}'})
    assert b"cHJp" not in Event(EventType.CREATED, raw, None, ("id",), 1, "watch").redacted().raw


def test_other_kinds_are_not_redacted():
    assert event("ConfigMap", "1", "2").redacted().changes[-1] == ('data["tls.key"]', "1", "2")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://example.com/", "see https://example.com"),
        ("for 'https://example.com:8/a/b?c=d' it", "for 'https://example.com:8/...' it"),
        ("http://example.com?token=x", "http://example.com/..."),
        ("postgresql://me:p@ss/w@db/name", "postgresql://db/..."),
        ("no address: a/b", "no address: a/b"),
    ],
)
def test_url_is_cut_to_its_scheme_and_host(text, shown):
    assert hide_urls(text) == shown


def test_error_with_a_note_is_described_by_its_type_and_message():
    error = KeyError("spec")
    error.add_note("while reading a Pod")
    assert describe(error) == "KeyError: 'spec'"


@pytest.mark.parametrize(
    "file",
    [
        '{"level": "info", "db": {"user": "app", "password": "Tr0\\u00fc&3"}}',
        "LEVEL=info\nDB_PASSWORD=Tr0ü&3\nUSER=app\n",
        "level: info\napiKey: 'Tr0ü&3'  # for app\nauth: true\n",
    ],
    ids=["JSON", "variables", "YAML"],
)
def test_short_password_in_a_file_is_hidden_and_other_settings_are_not(file):
    secret = {"kind": "Secret", "stringData": {"config": file}}
    assert hide_values("info, true: app tried Tr0ü&3.", secret) == "info, true: app tried [hidden]."
