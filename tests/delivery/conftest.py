import contextlib

import pytest

from tests.support.script import Script, Scripted, captured_logs
from watcher.testing import Harness


@pytest.fixture
def logs():
    with captured_logs() as entries:
        yield entries


@pytest.fixture
def start():
    """Returns a Harness on a Scripted watcher, and its Script. With `quiet`, the start's calls are taken."""
    with contextlib.ExitStack() as stack:

        def start(actions=None, *, quiet=True, **options):
            script = Script(actions)
            harness = stack.enter_context(Harness(Scripted, script, **options))
            if quiet:
                script.take()
            return harness, script

        yield start
