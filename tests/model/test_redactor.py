"""A value is found however it was quoted or cut, and the rest of the text is left alone."""

import base64
import json
import random
import re
import sys

import pytest

from watcher.model.secrets import LAST_APPLIED, hide_urls, hide_values
from watcher.model.text import printable

AWKWARD = [
    *"\\\\\"\"'' \n\t\r\x00\x1b\x7f\x85\xa0<>&%/é€😀\u2028\u200b",
    "  ",
    "\\n",
    "\\u00e9",
    "\\x41",
    "[hidden]",
]
# No escape and no marker has these, so any that remains is a leak.
TELLING = "GJKQWZ"


def secret(**values):
    data = {
        k: base64.b64encode(v if isinstance(v, bytes) else v.encode()).decode() for k, v in values.items()
    }
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "shop-database-login"}, "data": data}


def token(length, seed=0):
    return base64.urlsafe_b64encode(random.Random(seed).randbytes(length)).decode()[:length]


def go_quoted(text):
    """As %q."""

    def escaped(character):
        code = ord(character)
        if 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code - 0xDC00:02x}"
        if character in '\n\t\r"\\':
            return json.dumps(character)[1:-1]
        return character if character.isprintable() else f"\\x{code:02x}" if code < 128 else f"\\u{code:04x}"

    return f'"{"".join(map(escaped, text))}"'


def go_json(text):
    return re.sub("[<>&\u2028]", lambda it: f"\\u{ord(it[0]):04x}", json.dumps(text, ensure_ascii=False))


QUOTINGS = [repr, ascii, json.dumps, go_json, go_quoted, lambda text: repr(text.encode())]
TIDYINGS = [str, printable, lambda text: " ".join(text.split())]


def awkward_value(rng):
    parts = rng.choices(TELLING, k=rng.choice([4, 5, 11, 12, 13, 40, 318, 3000]))
    for _ in range(rng.choice([0, 1, 3, 10])):
        parts.insert(rng.randint(0, len(parts)), rng.choice(AWKWARD))
    return "".join(parts) + rng.choice(["", "\n"])


@pytest.mark.parametrize("seed", range(4))
def test_awkward_value_is_hidden_under_any_quoting_and_the_text_around_it_stays(seed):
    rng = random.Random(seed)
    for _ in range(150):
        value = awkward_value(rng)
        text = rng.choice([value, value.strip()])
        if len(value) > 200 and rng.random() < 0.5:
            start = rng.randrange(100)
            text = value[start : start + rng.randint(60, 100)]
            # The ends of a part of a huge value are found only as far as the word goes.
            text = text if len(value) < 2000 else max(re.findall(f"[{TELLING}]+", value), key=len)[5:-5]
        for quoting in rng.choices(QUOTINGS, k=rng.randint(0, 3)):
            text = quoting(f"in: {text}, out")
        hidden = hide_values(rng.choice(TIDYINGS)(f"before: {text}, after"), secret(key=value))
        assert not set(hidden) & set(TELLING), (value, text, hidden)
        assert (hidden[:7], hidden[-7:]) == ("before:", ", after")
        assert hide_values(hidden, secret(key=value)) == hidden


@pytest.mark.parametrize("seed", range(2))
def test_binary_value_is_hidden_as_python_and_go_print_it(seed):
    rng = random.Random(seed)
    for _ in range(100):
        value = b"".join(rng.choice(TELLING).encode() + rng.randbytes(2) for _ in range(rng.choice([4, 40])))
        forms = [
            repr(value),
            go_quoted(value.decode(errors="surrogateescape")),
            value.decode(errors="replace"),
        ]
        for text in (*forms, base64.b64encode(value).decode()):
            assert not set(hide_values(text, secret(key=value))) & set(TELLING), (value, text)


def test_value_that_python_has_cut_short_is_hidden():
    with pytest.raises(ValueError, match="invalid literal") as raised:
        int(value := token(318))
    assert hide_values(str(raised.value), secret(token=value)).endswith("base 10: '[hidden]")


@pytest.mark.parametrize("value", ["JK'QWZ", "JK QWZ", "JK https://me:QW@example.com/Z G"])
def test_what_is_left_of_a_value_after_urls_were_cut_is_hidden(value):
    for text in (value, f"https://example.com/?token={value}"):
        assert not set(hide_values(hide_urls(text), secret(key=value))) & set(TELLING)


def test_values_that_overlap_are_hidden_together():
    assert hide_values("x abcdef y", secret(one="abcd", other="cdef")) == "x [hidden] y"


@pytest.mark.parametrize(
    "keys",
    [("host", "port", "username", "database"), ("DB_HOST", "PGPORT", "postgres-user", "dbName")],
)
def test_only_the_password_of_a_login_is_hidden(keys):
    plain = dict(zip(keys, ("db.shop.example.com", "5432", "shop-admin", "orders"), strict=True))
    uri = "postgresql://shop-admin:hunter2@db.shop.example.com:5432/orders"
    login = secret(**plain, password="hunter2", uri=uri, tls="true")
    text = "cannot reach orders at db.shop.example.com:5432 as shop-admin with {}, tls: true"
    assert hide_values(text.format("hunter2"), login) == text.format("[hidden]")
    assert hide_values(f"bad {uri}", login) == "bad [hidden]"


@pytest.mark.parametrize(
    "values",
    [
        {"passport": "hunter2"},
        {"users.db": "hunter2"},
        {"token_user": "hunter2"},
        {"port": "hunter2"},
        {"user": "hunter2", "password": "hunter2"},
        {"database": "postgresql://me:hunter2@db/shop"},
        {"url": "https://hunter2@git.example.com/shop"},
    ],
)
def test_value_that_only_looks_plain_is_hidden(values):
    assert hide_values("tried hunter2", secret(**values)) == "tried [hidden]"


def test_copy_of_the_manifest_gives_its_values_and_not_its_other_words():
    obj = secret(password="newer-password")
    copy = {**secret(), "stringData": {"password": "older-password"}}
    obj["metadata"]["annotations"] = {LAST_APPLIED: json.dumps(copy)}
    text = '"kind": "Secret", shop-database-login: {}'
    assert hide_values(text.format("older-password"), obj) == text.format("[hidden]")


@pytest.mark.parametrize("data", [None, "text", {"k": None}, {"k": 12345}, {"k": "\ud800 not base64"}])
def test_secret_that_a_hook_has_built_wrongly_is_no_error(data):
    assert hide_values("fine", {"kind": "Secret", "data": data, "stringData": data}) == "fine"


@pytest.mark.parametrize("unit", ["a", "ab", "\\", "x://"])
def test_work_grows_in_step_with_a_repetitive_text_and_value(unit):
    def steps(size):
        calls = []
        sys.setprofile(lambda *call: calls.append(None))
        try:
            assert hide_values(unit * 2 * size, secret(key=unit * size)) == "[hidden]"
        finally:
            sys.setprofile(None)
        return len(calls)

    assert steps(8400) < 2.2 * steps(4200)
