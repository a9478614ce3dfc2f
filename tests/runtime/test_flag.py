"""The event that is set once."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import TIMEOUT
from watcher.runtime.bell import Flag


def test_it_wakes_all_who_wait_and_stays_set():
    flag = Flag()
    assert not (flag.is_set() or flag.wait(0) or flag.wait(-1) or flag.wait(0.001))
    with ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(flag.wait, timeout) for timeout in (None, 10 * TIMEOUT) * 4]
        flag.set()
        flag.set()
        assert all(wait.result(TIMEOUT) for wait in waits)
    assert flag.is_set()
    assert flag.wait()
