"""What the log says of a failed hook, and what it never says."""

import base64
import json

import pytest
import structlog

from watcher import Reject, Retry

PASSWORD = "hunter2-" + "swordfish"
VALUES = [
    PASSWORD,
    f"first line\n{PASSWORD}\n",
    f"{PASSWORD} caf\N{LATIN SMALL LETTER E WITH ACUTE} 'quoted'",
    f"password: {PASSWORD}\nserver: https://db.example.com/main\n",
]


def encoded(text):
    return base64.b64encode(text.encode()).decode()


@pytest.fixture(params=["unconfigured", "json with locals"])
def output(request, capsys):
    structlog.reset_defaults()
    if request.param != "unconfigured":
        structlog.configure([structlog.processors.dict_tracebacks, structlog.processors.JSONRenderer()])
    yield lambda: "".join(capsys.readouterr())
    structlog.reset_defaults()


def test_crash_is_logged_with_its_traceback_and_object_but_no_body_or_locals(start, output):
    def faulty_hook(watcher):
        local = PASSWORD
        return local + 1

    harness, _ = start({"created": faulty_hook})
    obj = harness.create("team/web", data={"k": "part of the body"})
    text = output()
    for wanted in (
        "Traceback",
        "faulty_hook",
        "TypeError",
        "ConfigMap",
        "team",
        "web",
        obj["metadata"]["uid"],
    ):
        assert wanted in text
    assert PASSWORD not in text
    assert "part of the body" not in text


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize(
    "quote", [str, repr, encoded, json.dumps, str.encode], ids=["str", "repr", "base64", "json", "bytes"]
)
@pytest.mark.parametrize("failure", [ValueError, Reject, lambda why: Retry(1, why=str(why))])
def test_secret_value_that_a_failure_quotes_is_hidden(start, logs, value, quote, failure):
    harness, _ = start({"modified": failure(quote(value))}, kind="Secret", retry_for=2)
    harness.create("a", data={"k": encoded(value)})
    harness.modify("a", data={"k": encoded("another")})
    harness.advance(5)
    text = f"{logs} {harness.dead_letters[0].reason} {harness.status}"
    assert "[hidden]" in text
    assert PASSWORD not in text
    assert encoded(value) not in text


def test_secret_url_that_a_failure_quotes_is_cut_to_its_host(start, logs):
    harness, _ = start({"created": OSError(f"https://u:{PASSWORD}@example.com/{PASSWORD}?t={PASSWORD}")})
    harness.create("a")
    harness.advance(5)
    assert harness.dead_letters[0].reason == "OSError: https://example.com/..."
    assert PASSWORD not in str(logs)


def test_unconfigured_log_stays_off_standard_output(start, capsys):
    structlog.reset_defaults()
    start({"init": lambda watcher: watcher.log.info("hello")})
    captured = capsys.readouterr()
    assert (captured.out, "hello" in captured.err, structlog.is_configured()) == ("", True, False)


@pytest.mark.parametrize("hook", ["SYNCED", "created"])
def test_secret_value_that_a_hook_took_from_the_cache_is_hidden(start, logs, hook):
    def read_port(watcher):
        return int(base64.b64decode(watcher.cache.get("db", "default")["data"]["port"]))

    secret = {"metadata": {"name": "db"}, "data": {"port": encoded(PASSWORD)}}
    harness, _ = start({hook: [read_port]}, kind="Secret", objects=[secret])
    harness.create("another")
    assert "ValueError" in logs[0]["error"]
    assert PASSWORD not in str(logs)
