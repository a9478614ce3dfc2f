"""The interpreter's switch interval follows the number of threads."""

import sys
import threading

import pytest

from watcher.supervision.threads import start_thread


@pytest.mark.parametrize(("threads", "interval"), [(50, 0.005), (2000, 0.1)])
def test_only_a_process_with_many_threads_switches_less_often(threads, interval, monkeypatch):
    before = sys.getswitchinterval()
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    sys.setswitchinterval(0.005)
    try:
        start_thread("test-thread", lambda: None).join()
        assert sys.getswitchinterval() == pytest.approx(interval, rel=0.01)
    finally:
        sys.setswitchinterval(before)
