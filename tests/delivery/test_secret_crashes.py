"""Hiding Secret values in the log of a crash costs no more for a large cache than for a small one."""

import base64
import contextlib
import sys

import pytest

from tests.support.script import Script, Scripted, captured_logs
from watcher.model.events import decode
from watcher.testing import Harness


def secret(name):
    return {
        "metadata": {"name": name},
        "data": {"key": base64.b64encode(f"value-of-{name}".encode()).decode()},
    }


def quote_another(watcher):
    raise ValueError(base64.b64decode(watcher.cache.get("s1", "default")["data"]["key"]).decode())


@contextlib.contextmanager
def recorded_decodes():
    decodes = []

    def note(frame, event, function):
        if event == "c_call" and function == decode:
            decodes.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield decodes
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("hook", ["modified", "info"])
def test_one_crash_does_not_decode_the_whole_cache(hook):
    def decodes_among(count):
        secrets = [secret(f"s{number}") for number in range(count)]
        script = Script({hook: [quote_another]})
        with (
            captured_logs() as logs,
            Harness(Scripted, script, kind="Secret", objects=secrets, existing=True) as harness,
            recorded_decodes() as decodes,
        ):
            harness.modify("s0", type="Opaque")
            harness.send("x")
        (crash,) = [line for line in logs if line["event"].endswith("crashed")]
        assert "value-of-s1" not in repr(crash)
        return len(decodes)

    assert 0 < decodes_among(3) == decodes_among(300)
