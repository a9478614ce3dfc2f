"""`start_async`, `async with Supervisor` and `async with connect`: hooks on the program's own event loop."""

import asyncio
import contextlib
import contextvars
import functools
import threading

import pytest

from tests.support.recorder import Record, Recorder
from tests.support.script import Gate, Script, Scripted, captured_logs
from tests.support.waiting import TIMEOUT, wait_for
from watcher import ConfigError, Continue, Pool, Reject, Stop, Supervisor, WatcherError, connect

CANCEL_AFTER = "watcher.supervision.aio.CANCEL_AFTER"


def on_a_loop(test):
    """Debug mode makes asyncio refuse a call from another thread that is not thread-safe."""

    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 2 * TIMEOUT), debug=True)

    return run


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


async def called(script, call, count=1):
    return await asyncio.to_thread(script.wait_for, call, count)


async def hang(watcher):
    watcher.script.calls.append("hanging")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        watcher.script.calls.append("cancelled")
        raise


def watcher_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("watcher")]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = watcher_threads()
    yield
    wait_for(lambda: len(watcher_threads()) <= len(before), watcher_threads)


@pytest.fixture
def where(cluster, namespace):
    return {"cluster": cluster, "namespace": namespace}


@pytest.fixture(params=["start_async", "Supervisor"])
def start(request, where):
    """Either way to start. What it yields has `status`, `stop` and `wait`."""

    def start(script, **options):
        if request.param == "start_async":
            return Scripted.start_async(script, **where, **options)
        return Supervisor([Scripted.child_spec(script, **where, **options)])

    return start


@pytest.fixture
def backlog(api, namespace, tmp_path):
    """Options for a journalled watcher that will find the objects a, b and c."""
    for name in "abc":
        api.create_configmap(namespace, name)
    return {"existing": True, "journal": tmp_path / "journal.db", "name": "kept", "max_attempts": 1}


def left_in_the_journal(api, where, backlog):
    with Recorder.start_link(record := Record(), **where, **backlog) as ref:
        api.create_configmap(where["namespace"], "sentinel")
        wait_for(lambda: "sentinel" in [seen.name for seen in record.seen] and not ref.status.pending)
    assert ref.status.dead_letters == 0
    return sorted(seen.name for seen in record.seen if seen.name != "sentinel")


@on_a_loop
async def test_every_async_hook_runs_on_the_callers_loop(start, api, namespace):
    loops = []

    async def note(watcher):
        loops.append(asyncio.get_running_loop())
        return Continue(1, None) if watcher.script.calls[-1] == "created a" else None

    script = Script(dict.fromkeys(("init", "SYNCED", "created", "continue", "terminate"), note))
    async with start(script) as handle:
        assert (script.calls[0], handle.status.phase) == ("init", "running")
        api.create_configmap(namespace, "a")
        await called(script, "continue 1")
    assert (loops, handle.status.phase) == ([asyncio.get_running_loop()] * 5, "stopped")


@on_a_loop
async def test_sync_hooks_stay_on_their_thread_so_entering_and_leaving_never_block_the_loop(start):
    loop, threads = asyncio.get_running_loop(), set()

    def wait_for_the_loop(watcher):
        threads.add(threading.current_thread())
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(TIMEOUT)
        watcher.script.calls.append("the loop ran")

    script = Script({"init": wait_for_the_loop, "terminate": wait_for_the_loop})
    async with start(script):
        pass
    assert script.calls.count("the loop ran") == 2
    assert len(threads) == 1 and threading.current_thread() not in threads


@on_a_loop
async def test_pool_runs_its_hooks_side_by_side_on_the_callers_loop(where, backlog):
    all_three = asyncio.Barrier(4)
    script = Script({"created": lambda watcher: all_three.wait()})
    async with Scripted.start_async(script, workers=Pool(3), **where, **backlog) as ref:
        await all_three.wait()
    assert ref.status.events == {("created", "handled"): 3}


@on_a_loop
async def test_context_variable_lasts_from_one_hook_to_the_next_and_stays_out_of_the_caller(where):
    variable, seen = contextvars.ContextVar("variable", default="unset"), []

    async def write(watcher):
        variable.set("set in init")

    async def read(watcher):
        seen.append(variable.get())

    async with Scripted.start_async(Script({"init": write, "terminate": read}), **where):
        pass
    assert (seen, variable.get()) == (["set in init"], "unset")


@on_a_loop
async def test_child_that_is_added_from_a_thread_uses_the_supervisors_loop(where):
    loops = asyncio.Queue()

    async def note(watcher):
        await loops.put(asyncio.get_running_loop())

    async with Supervisor() as supervisor:
        await asyncio.to_thread(supervisor.start_child, Scripted.child_spec(Script({"init": note}), **where))
        assert await loops.get() is asyncio.get_running_loop()


@on_a_loop
async def test_start_that_fails_raises_before_the_block(start):
    async def fail(watcher):
        raise OSError("no database")

    with pytest.raises(OSError, match="no database"):
        async with start(Script({"init": fail})):
            pytest.fail("the block ran")
    with pytest.raises(ConfigError, match="option 'workers'"):
        async with start(Script(), workers=Pool(0)):
            pytest.fail("the block ran")


@pytest.mark.parametrize("error", [OSError(), SystemExit(1), asyncio.CancelledError()], ids=repr)
@on_a_loop
async def test_crash_in_a_hook_restarts_the_instance_and_leaves_the_callers_loop_alone(where, error):
    async def fail(watcher):
        raise error

    async with Scripted.start_async(script := Script({"info": fail}), **where) as ref:
        ref.send("x")
        calls = await called(script, "SYNCED", 2)
    assert calls[2:] == ["info x", f"terminate {type(error).__name__}", "init", "SYNCED"]


@pytest.mark.parametrize("method", ["stop", "wait"])
@on_a_loop
async def test_blocking_call_on_the_callers_loop_raises_and_names_the_cure(start, method):
    async with start(Script()) as handle:
        with pytest.raises(WatcherError, match=r"asyncio\.to_thread"):
            getattr(handle, method)()
        assert handle.status.phase == "running"
        await asyncio.to_thread(handle.stop)
        assert await asyncio.to_thread(handle.wait) == "shutdown"
    # Once it has ended there is nothing to wait for.
    assert handle.wait() == "shutdown"


@on_a_loop
async def test_adding_or_removing_a_child_on_the_callers_loop_raises_where_it_would_wait(where):
    async def needs_the_loop(watcher): ...

    script = Script({"init": needs_the_loop, "terminate": needs_the_loop})
    spec = Scripted.child_spec(script, **where)
    async with Supervisor() as supervisor:
        with pytest.raises(WatcherError, match=r"asyncio\.to_thread"):
            supervisor.start_child(spec)
        assert supervisor.status.watchers == ()
        ref = supervisor.start_child(spec, wait=False)
        await called(script, "SYNCED")
        with pytest.raises(WatcherError, match=r"asyncio\.to_thread"):
            supervisor.stop_child(ref.name)


@on_a_loop
async def test_hook_can_end_its_own_watcher(where):
    async def stop(watcher):
        return Stop("normal", None)

    async with Scripted.start_async(Script({"SYNCED": stop}), **where) as ref:
        assert await asyncio.to_thread(ref.wait, TIMEOUT) == "normal"


@pytest.mark.parametrize(("place", "warnings"), [("loop", 1), ("thread", 0)])
@on_a_loop
async def test_cluster_call_on_the_callers_loop_works_and_warns_once(where, backlog, place, warnings):
    found = asyncio.Queue()

    async def look_up(watcher):
        get = functools.partial(watcher.cluster.get, "cm", "a", where["namespace"])
        await found.put(get() if place == "loop" else await asyncio.to_thread(get))

    with captured_logs() as logs:
        async with Scripted.start_async(Script({"created": look_up}), workers=Pool(2), **where, **backlog):
            assert [(await found.get())["metadata"]["name"] for _ in range(3)] == ["a"] * 3
    assert ["to_thread" in line["event"] for line in logs if line["log_level"] == "warning"] == [
        True
    ] * warnings


@on_a_loop
async def test_leaving_lets_a_running_hook_finish(api, where, backlog):
    async def finish_once_stopping(watcher):
        await asyncio.to_thread(watcher.stopping.wait, TIMEOUT)
        await asyncio.sleep(0.3)

    script = Script({"created": finish_once_stopping})
    async with Scripted.start_async(script, **where, **backlog):
        await called(script, "created a")
    assert left_in_the_journal(api, where, backlog) == ["b", "c"]


@on_a_loop
async def test_leaving_cancels_a_hook_that_takes_too_long_and_its_event_stays_in_the_journal(
    start, api, where, backlog, monkeypatch
):
    monkeypatch.setattr(CANCEL_AFTER, 0.05)

    async def clean_up(watcher):
        await asyncio.sleep(0.2)
        watcher.script.calls.append("cleaned up")

    script = Script({"created b": hang, "terminate": clean_up})
    async with start(script, **backlog):
        await called(script, "hanging")
    assert script.calls[-3:] == ["cancelled", "terminate shutdown", "cleaned up"]
    assert left_in_the_journal(api, where, backlog) == ["b", "c"]


@on_a_loop
async def test_cancelling_the_callers_task_cancels_the_hook_at_once_and_its_event_stays_in_the_journal(
    start, api, where, backlog, monkeypatch
):
    monkeypatch.setattr(CANCEL_AFTER, 3600)

    async def serve():
        async with start(script, **backlog):
            await asyncio.Event().wait()

    script = Script({"created b": hang})
    task = asyncio.create_task(serve())
    await called(script, "hanging")
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), script.calls[-2:]) == (True, ["cancelled", "terminate shutdown"])
    assert left_in_the_journal(api, where, backlog) == ["b", "c"]


@pytest.mark.parametrize("hook", ["init", "created a"], ids=["entering", "leaving"])
@on_a_loop
async def test_cancelling_the_callers_task_at_entry_or_exit_ends_the_hooks_before_the_task(
    start, backlog, monkeypatch, hook
):
    monkeypatch.setattr(CANCEL_AFTER, 3600)

    async def serve():
        async with start(script, **backlog):
            await called(script, "hanging")

    script = Script({hook: hang})
    task = asyncio.create_task(serve())
    await called(script, "hanging")
    if hook != "init":
        await until(script.watchers[0].stopping.is_set)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), "cancelled" in script.calls) == (True, True)
    assert script.calls.count("terminate shutdown") == (hook != "init")


@on_a_loop
async def test_second_cancellation_does_not_wait_for_a_sync_hook(start, backlog):
    async def serve():
        async with start(script, **backlog):
            await asyncio.Event().wait()

    with Gate() as gate:
        script = Script({"created a": gate})
        task = asyncio.create_task(serve())
        await called(script, "created a")
        task.cancel()
        await until(script.watchers[0].stopping.is_set)
        assert not task.done()
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), script.calls[-1]) == (True, "created a")
    await called(script, "terminate shutdown")


def test_asyncio_run_that_ends_around_a_running_watcher_stops_it_and_loses_nothing(
    start, api, where, backlog
):
    async def serve():
        async with start(script, **backlog):
            await asyncio.Event().wait()

    async def main():
        main.task = asyncio.create_task(serve())
        await called(script, "hanging")

    script = Script({"created b": hang})
    asyncio.run(main())
    assert script.calls[-2:] == ["cancelled", "terminate shutdown"]
    assert left_in_the_journal(api, where, backlog) == ["b", "c"]


@pytest.mark.parametrize("moment", ["during a hook", "between hooks"])
def test_loop_that_closes_fails_the_watcher_and_unfinished_events_stay_in_the_journal(
    start, api, where, backlog, moment
):
    async def nothing(watcher): ...

    with Gate() as gate, contextlib.closing(asyncio.new_event_loop()) as loop:
        script = Script({"created a": gate, "created b": hang if moment == "during a hook" else nothing})
        block = start(script, **backlog)
        handle = loop.run_until_complete(block.__aenter__())
        if moment == "during a hook":
            gate.open()
            loop.run_until_complete(called(script, "hanging"))
        else:
            script.wait_for("created a")
    with pytest.raises(WatcherError, match="event loop"):
        handle.wait(TIMEOUT)
    assert left_in_the_journal(api, where, backlog) == ["b", "c"]


async def take(events, count):
    return [(await anext(events)).obj["metadata"]["name"] for _ in range(count)]


@on_a_loop
async def test_async_for_gives_changes_in_order_and_waits_without_blocking_the_loop(api, namespace, where):
    def change():
        api.delete(api.label(api.create_configmap(namespace, "a"), step="two"))

    seen = []
    async with connect("cm", **where) as events:
        asyncio.get_running_loop().call_later(0.01, change)
        async for event in events:
            seen.append(event.type)
            if event.type == "deleted":
                events.stop()
    assert seen == ["created", "modified", "deleted"]
    assert (events.status.phase, events.status.pending) == ("stopped", 0)


@pytest.mark.parametrize(
    ("error", "left"), [(None, ["c"]), (ValueError, ["b", "c"]), (asyncio.CancelledError, ["b", "c"])]
)
@on_a_loop
async def test_event_in_hand_is_done_unless_the_async_block_raises(api, where, backlog, error, left):
    # A cancellation is no crash, so it needs no second attempt.
    backlog["max_attempts"] = 2 if error is ValueError else 1
    with pytest.raises(error) if error else contextlib.nullcontext():
        async with connect("cm", **where, **backlog) as events:
            assert await take(events, 2) == ["a", "b"]
            if error:
                raise error
    assert left_in_the_journal(api, where, backlog) == left


@on_a_loop
async def test_reject_in_the_async_block_makes_a_dead_letter(where, backlog):
    with pytest.raises(Reject):
        async with connect("cm", **where, **backlog) as events:
            await anext(events)
            raise Reject("no")
    assert (events.status.dead_letters, events.status.pending) == (1, 2)


@on_a_loop
async def test_wait_for_the_next_event_can_time_out_and_lose_nothing(api, namespace, where):
    async with connect("cm", **where) as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        for name in "ab":
            api.create_configmap(namespace, name)
        assert await take(events, 2) == ["a", "b"]


@on_a_loop
async def test_plain_for_in_an_async_block_raises_and_names_the_cure(where, backlog):
    async with connect("cm", **where, **backlog) as events:
        with pytest.raises(WatcherError, match="async for"):
            next(iter(events))
