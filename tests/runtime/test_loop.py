"""What one task does cannot strand another."""

import threading

from tests.support.waiting import TIMEOUT
from watcher.runtime.loop import Loop, Wait


def test_tasks_go_on_when_the_end_of_one_fails_on_the_loops_own_thread():
    ended, is_waiting = threading.Semaphore(0), threading.Semaphore(0)

    def steps():
        is_waiting.release()
        yield Wait(is_brief=True)

    def on_end(error):
        ended.release()
        raise SystemExit

    with Loop.shared() as loop:
        tasks = [loop.task(steps(), on_end) for _ in range(20)]
        for signal in (is_waiting, ended):
            for task in tasks:
                task.wake()
            assert all(signal.acquire(timeout=TIMEOUT) for _ in tasks)
