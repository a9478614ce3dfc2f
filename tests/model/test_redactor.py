import base64
import json
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from watcher.model import redactor as module
from watcher.model.redactor import Redactor
from watcher.model.secrets import LAST_APPLIED, hide_urls, hide_values


def secret(*values, version="1"):
    data = {
        f"k{number}": base64.b64encode(value if isinstance(value, bytes) else value.encode()).decode()
        for number, value in enumerate(values)
    }
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"resourceVersion": version}, "data": data}


def pem(number):
    body = base64.encodebytes(random.Random(number).randbytes(600)).decode()
    return f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\n"


def having_seen(objects):
    """Return a redactor, and the keys that it looks up."""
    lookups = []
    redactor = Redactor(lambda key: lookups.append(key) or objects.get(key))
    for key, obj in objects.items():
        redactor.saw(key, obj)
    return redactor, lookups


def random_value(rng):
    if rng.random() < 0.2:
        return rng.randbytes(rng.randrange(40))
    parts = [*"abcXYZ019 \n\t\\'\"\x00é€😀", "https://me:pw@example.com/path?q=1", "hidden", "aaaa"]
    return "".join(rng.choices(parts, k=rng.choice([1, 3, 4, 5, 8, 15, 16, 17, 60]))).encode()


def quotes(value):
    text = value.decode(errors="replace")
    return [text, text.strip(), repr(text), repr(value), json.dumps(text), base64.b64encode(value).decode()]


def test_random_values_are_cut_just_as_hide_values_cuts_them():
    changed = 0
    for seed in range(1000):
        rng = random.Random(seed)
        values = [random_value(rng) for _ in range(3)]
        obj = secret(*values)
        applied = json.dumps(obj) + "\n"
        obj["metadata"]["annotations"] = {LAST_APPLIED: applied}
        choices = [applied, repr(obj), *(q for value in [*values, random_value(rng)] for q in quotes(value))]
        text = rng.choice(["", " ", ": "]).join(rng.choices(choices, k=rng.randint(1, 3)))
        text = rng.choice([str, hide_urls])(text)
        hidden = having_seen({"a": obj})[0].hide(text)
        assert hidden == hide_values(text, obj), seed
        changed += hidden != text
    assert changed > 700


@pytest.mark.parametrize("value", [pem, "password-{:05}".format, ("{:05}" + " the same ending" * 9).format])
def test_only_the_secrets_that_a_text_quotes_are_looked_up(value):
    redactor, lookups = having_seen({str(number): secret(value(number)) for number in range(1000)})
    innocent = f"ValueError: {value(5000)!r}"
    assert (redactor.hide(innocent), lookups) == (innocent, [])
    assert redactor.hide(f"{value(7)!r} or {value(900)!r}") == "'[hidden]' or '[hidden]'"
    assert sorted(lookups) == ["7", "900"]


def test_value_that_many_secrets_share_costs_one_lookup_and_is_hidden_until_the_last_is_forgotten():
    redactor, lookups = having_seen({str(number): secret("shared") for number in range(100)})
    assert (redactor.hide("a shared b"), len(lookups)) == ("a [hidden] b", 1)
    for number in range(99):
        redactor.forget(str(number))
    assert redactor.hide("shared") == "[hidden]"
    redactor.forget("99")
    redactor.forget("never seen")
    assert redactor.hide("shared") == "shared"


def test_value_that_contains_that_of_another_secret_is_cut_whole():
    redactor, _ = having_seen({"a": secret("admin"), "b": secret("admin:swordfish")})
    assert redactor.hide("admin:swordfish") == "[hidden]"


@pytest.mark.parametrize(
    "lookup",
    [lambda key: secret("rotated", version="2"), lambda key: None, lambda key: 1 / 0],
    ids=["changed", "deleted", "failing"],
)
def test_value_that_a_hook_saw_is_hidden_whatever_the_cache_has_now(lookup):
    redactor = Redactor(lookup)
    redactor.saw("a", secret("original"))
    assert redactor.hide("bad: original") == "bad: [hidden]"


def test_newest_version_of_a_quoted_secret_is_hidden_too():
    redactor = Redactor(lambda key: secret("rotated", version="2"))
    redactor.saw("a", secret("original"))
    assert redactor.hide("original, rotated") == "[hidden], [hidden]"


@pytest.mark.parametrize("version", [str, lambda number: None], ids=["numbered", "no resourceVersion"])
def test_last_four_versions_seen_are_hidden(version):
    redactor, _ = having_seen({})
    for number in range(6):
        redactor.saw("a", secret(f"value{number}", version=version(number)))
    assert redactor.hide(" ".join(f"value{n}" for n in range(6))) == "value0 value1" + " [hidden]" * 4


def test_other_kinds_and_versions_already_seen_are_not_decoded(monkeypatch):
    redactor, _ = having_seen({"a": secret("private")})
    monkeypatch.setattr(module, "spellings", lambda obj: pytest.fail("decoded"))
    redactor.saw("a", secret("private"))
    redactor.saw("b", {**secret("public"), "kind": "ConfigMap"})
    assert redactor.hide("public") == "public"


def test_no_value_is_kept_and_a_large_one_takes_little_memory():
    objects = {str(number): secret(f"private{number}" * 2000) for number in range(100)}
    tracemalloc.start()
    try:
        redactor, _ = having_seen(objects)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used / len(objects) < 3000
    assert b"priv" not in pickle.dumps([v for v in vars(redactor).values() if isinstance(v, dict)])


def test_text_too_repetitive_to_search_is_hidden_whole():
    redactor, _ = having_seen({"a": secret("a" * 100_000)})
    assert redactor.hide("error: " + "a" * 200_000) == "[hidden]"


def test_threads_hide_their_own_values_while_others_come_and_go_and_nothing_is_left():
    redactor, _ = having_seen({})

    def work(key):
        for number in range(300):
            redactor.saw(key, secret("shared", f"{key}-value-{number}", version=str(number)))
            assert redactor.hide(f"shared {key}-value-{number}") == "[hidden] [hidden]"
        redactor.forget(key)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert [v for v in vars(redactor).values() if isinstance(v, dict)] == [{}, {}, {}]
