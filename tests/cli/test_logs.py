"""The log of the command line."""

import json

import pytest
import structlog

from watcher.cli.logs import configure_logs
from watcher.runtime.logs import logger


@pytest.fixture(autouse=True)
def _forget_configuration():
    yield
    structlog.reset_defaults()


def test_log_in_a_pipe_is_json_on_standard_error_from_the_level_up(capsys):
    configure_logs("warning", None)
    logger().info("left out")
    logger(watcher="a").warning("kept", odd={1})

    out, err = capsys.readouterr()
    line = json.loads(err)
    assert line.pop("timestamp").endswith("Z")
    assert (out, line) == ("", {"watcher": "a", "odd": "{1}", "event": "kept", "level": "warning"})


@pytest.mark.parametrize("log_format", ["json", "console"])
def test_traceback_has_no_local_variables_and_no_colours(capsys, log_format):
    configure_logs("info", log_format)
    password = "hunter2"
    try:
        raise ValueError(len(password))
    except ValueError:
        logger().exception("failed")

    log = capsys.readouterr().err
    assert log.startswith("{") == (log_format == "json")
    assert "ValueError: 7" in log
    assert password not in log
    assert "\x1b" not in log


class Steering:
    def __repr__(self):
        return "\x1b[2J"


@pytest.mark.parametrize("log_format", ["json", "console", "unconfigured"])
def test_no_text_in_a_line_can_steer_a_terminal_or_forge_a_line(capsys, log_format):
    if log_format != "unconfigured":
        configure_logs("info", log_format)
    text = "a\x1b]0;title\x07\x9b2J\rb"
    log = logger(name=text)
    log.info(f"{text}\nforged", thing=Steering(), **{text: [text]})
    assert capsys.readouterr().err.removesuffix("\n").isprintable()

    log.error("failed", exc_info=ValueError(text))
    shown = capsys.readouterr().err
    assert "ValueError: a" in shown
    assert shown.replace("\n", "").isprintable()
