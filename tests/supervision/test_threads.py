"""The interpreter's switch interval follows the number of threads, but only in a process that is ours."""

import pytest

CROWDED = """
import sys, threading
from watcher import Supervisor
from watcher.cli.process import run_until_stopped

threading.active_count = lambda: {threads}
{start}
print(round(sys.getswitchinterval(), 3))
"""
AS_A_LIBRARY = "with Supervisor(): pass"
AS_THE_COMMAND = """
class Brief(Supervisor):
    def wait(self): pass
run_until_stopped(Brief(), None)
"""


@pytest.mark.parametrize(
    ("start", "threads", "interval"),
    [(AS_A_LIBRARY, 2000, 0.005), (AS_THE_COMMAND, 50, 0.005), (AS_THE_COMMAND, 2000, 0.1)],
    ids=["library", "command with few threads", "command with many threads"],
)
def test_only_the_command_switches_less_often_among_many_threads(start, threads, interval, python):
    process = python("-c", CROWDED.format(start=start, threads=threads))
    assert (process.wait(), float(process.stdout[0])) == (0, interval)
