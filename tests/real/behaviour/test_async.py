"""Async hooks, on their worker's thread."""

import asyncio
import threading

import pytest

from tests.support.script import Script, Scripted
from tests.support.waiting import TIMEOUT, wait_for
from watcher import Continue, NoReply, Retry


class Async(Scripted):
    """An action may be `async def`."""

    async def _run(self, hook, *arguments):
        result = hook(self, *arguments)
        self.script.loops.append((asyncio.get_running_loop(), threading.current_thread()))
        await asyncio.sleep(0)
        return await result if asyncio.iscoroutine(result) else result

    async def init(self, script):
        return await self._run(Scripted.init, script)

    async def handle_event(self, *arguments):
        return await self._run(Scripted.handle_event, *arguments)

    async def handle_info(self, *arguments):
        return await self._run(Scripted.handle_info, *arguments)

    async def handle_continue(self, *arguments):
        return await self._run(Scripted.handle_continue, *arguments)

    async def terminate(self, *arguments):
        return await self._run(Scripted.terminate, *arguments)


@pytest.fixture
def start(cluster, namespace):
    def start(actions, cls=Async, **options):
        script = Script(actions)
        script.loops = []
        ref = cls.start_link(script, cluster=cluster, namespace=namespace, **options)
        script.wait_for("SYNCED")
        return ref, script

    return start


def in_background(work):
    def begin(watcher):
        watcher.task = asyncio.create_task(work(watcher))

    return begin


def test_every_hook_and_result_works_on_one_loop_and_one_thread(start, api, namespace):
    ref, script = start({"created": [Retry(0.01), Continue(1, 0)], "continue": NoReply(0, timeout=0.01)})
    with ref:
        api.create_configmap(namespace, "a")
        script.wait_for("TIMEOUT")
    assert script.calls == [
        *("init", "SYNCED", "created a", "created a", "continue 1", "TIMEOUT", "terminate shutdown")
    ]
    [(loop, thread)] = set(script.loops)
    assert (loop.is_closed(), thread.is_alive()) == (True, False)


@pytest.mark.parametrize("others", ["async", "sync"])
def test_loop_runs_between_hooks_and_its_tasks_end_after_terminate(start, others):
    async def tick(watcher):
        try:
            await asyncio.sleep(0.01)
            watcher.send("tick")
            await asyncio.Event().wait()
        finally:
            watcher.script.calls.append("task ended")

    class Mixed(Async):
        handle_info, terminate = Scripted.handle_info, Scripted.terminate

    ref, script = start({"init": in_background(tick)}, Async if others == "async" else Mixed)
    with ref:
        script.wait_for("info tick")
    assert script.calls[-2:] == ["terminate shutdown", "task ended"]


def test_hooks_do_not_overlap_while_one_awaits(start):
    async def slow(watcher):
        await asyncio.sleep(0.01)
        watcher.script.calls.append("done")

    ref, script = start({"info": slow})
    with ref:
        for message in "abc":
            ref.send(message)
        assert script.wait_for("done", 3)[2:] == ["info a", "done", "info b", "done", "info c", "done"]


@pytest.mark.parametrize("error", [OSError(), asyncio.CancelledError(), SystemExit(1)])
def test_crash_gives_the_fresh_instance_a_fresh_loop(start, error):
    ref, script = start({"info": error})
    with ref:
        ref.send("x")
        calls = script.wait_for("SYNCED", 2)
        assert calls[2:] == ["info x", f"terminate {type(error).__name__}", "init", "SYNCED"]
        assert [loop.is_closed() for loop, _ in dict.fromkeys(script.loops)] == [True, False]


def test_task_that_ends_the_loop_is_a_crash(start):
    async def leave(watcher):
        await asyncio.sleep(0.01)
        raise SystemExit

    ref, script = start({"info": in_background(leave)})
    with ref:
        ref.send("x")
        assert script.wait_for("SYNCED", 2)[2:] == ["info x", "terminate SystemExit", "init", "SYNCED"]
    assert isinstance(script.watchers[0].task.exception(), SystemExit)


@pytest.mark.parametrize("place", ["hook", "thread", "task"])
def test_stop_from_anything_that_the_watcher_waits_for_only_asks(start, place):
    async def stop(watcher):
        await asyncio.to_thread(ref.stop) if place == "thread" else ref.stop()

    ref, script = start({"info": in_background(stop) if place == "task" else stop})
    ref.send("x")
    assert ref.wait(TIMEOUT) == "shutdown"
    assert script.calls[2:] == ["info x", "terminate shutdown"]


def test_watcher_starts_and_stops_from_a_program_that_has_its_own_loop(start):
    async def main():
        ref, script = start({})
        with ref:
            wait_for(lambda: len(script.loops) == 2)
        return script.loops[0][0] is asyncio.get_running_loop()

    assert asyncio.run(main()) is False
