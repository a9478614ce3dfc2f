"""An event is done only once its work has run, however the hook hands that work back."""

import asyncio

import pytest

from tests.support.script import Script, Scripted
from watcher import Continue, Reject, Retry, Watcher
from watcher.testing import Harness


class Later:
    """Awaitable, and no coroutine."""

    def __init__(self, work):
        self._work = work

    def __await__(self):
        return self._work().__await__()


def not_awaited(work):
    async def hook(watcher):
        return work()

    return hook


def not_awaited_twice(work):
    return not_awaited(lambda: not_awaited(work)(None))


def as_a_task(work):
    async def hook(watcher):
        return asyncio.create_task(work())

    return hook


def gathered(work):
    async def hook(watcher):
        return asyncio.gather(work())

    return hook


def as_an_object(work):
    return lambda watcher: Later(work)


each_form = pytest.mark.parametrize(
    "form", [not_awaited, not_awaited_twice, as_a_task, gathered, as_an_object], ids=lambda f: f.__name__
)


@each_form
@pytest.mark.parametrize("hook", ["created", "info", "continue", "terminate"])
def test_work_that_a_hook_returns_is_awaited_before_the_next_hook(form, hook):
    async def work():
        await asyncio.sleep(0.001)
        script.calls.append("worked")

    script = Script({"info": Continue(1, None), hook: form(work)})
    with Harness(Scripted, script) as harness:
        harness.create("a")
        harness.send("x")
    assert script.calls.count("worked") == 1
    assert script.calls[script.calls.index("worked") - 1].startswith(hook)


@each_form
def test_event_stays_pending_if_the_work_that_its_hook_returned_fails(form):
    async def work():
        await asyncio.sleep(0)
        raise Retry(5)

    with Harness(Scripted, Script({"created": form(work)})) as harness:
        harness.create("a")
        assert (harness.status.pending, harness.status.events) == (1, {("created", "retried"): 1})


def test_state_that_can_be_awaited_is_kept_as_it_is():
    """Connection pools are often awaitable, and hooks return their state."""
    pool = Later(lambda: pytest.fail("the state was awaited"))

    class Keeps(Watcher):
        kind = "Pod"

        async def init(self, arg):
            return pool

        async def handle_event(self, event_type, pod, state):
            return state

    with Harness(Keeps) as harness:
        harness.create("a")
        assert (harness.state, harness.status.events) == (pool, {("created", "handled"): 1})


def in_a_task_group(*errors):
    async def fail(error):
        raise error

    async def hook(watcher):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    return hook


@pytest.mark.parametrize(
    "errors",
    [[Retry(7)], [Retry(2), Retry(7)], [Retry(7), Reject("no")], [ExceptionGroup("inner", [Retry(7)])]],
    ids=["one", "the longest wait", "beside a Reject", "nested"],
)
def test_retry_inside_a_task_group_is_a_retry(errors):
    script = Script({"created": [in_a_task_group(*errors)]})
    with Harness(Scripted, script) as harness:
        harness.create("a")
        harness.advance(6.9)
        assert harness.status.events == {("created", "retried"): 1}
        harness.advance(0.2)
        assert script.calls == ["init", "SYNCED", "created a", "created a"]
        assert (harness.status.pending, harness.dead_letters) == (0, [])


def test_reject_inside_a_task_group_is_a_dead_letter_with_its_reason():
    with Harness(Scripted, Script({"created": in_a_task_group(Reject("too large"))})) as harness:
        harness.create("a")
        assert [(letter.reason, letter.attempts) for letter in harness.dead_letters] == [("too large", 1)]
        assert harness.status.restarts == 0


def test_retry_does_not_hide_a_crash_in_the_same_task_group():
    script = Script({"created": in_a_task_group(Retry(), KeyError("slip"))})
    with Harness(Scripted, script) as harness:
        harness.create("a")
        assert harness.status.events == {("created", "crashed"): 1}
        assert "terminate ExceptionGroup" in script.calls


@pytest.mark.parametrize(
    ("why", "reason"),
    [(OSError("db down"), "retry_for has run out: db down"), (None, "retry_for has run out")],
)
def test_retry_with_an_error_or_none_as_its_reason_is_a_retry(why, reason):
    with Harness(Scripted, Script({"created": Retry(1, why=why)}), retry_for=3) as harness:
        harness.create("a")
        harness.advance(10)
        assert [(letter.reason, letter.attempts) for letter in harness.dead_letters] == [(reason, 4)]
        assert (harness.status.phase, harness.status.restarts) == ("running", 0)
