"""Several watchers under one Supervisor, on threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.script import Gate, Script, Scripted
from tests.support.waiting import TIMEOUT, wait_for
from watcher import ConfigError, Stop, Supervisor, WatcherError, WatcherFailed


@pytest.fixture
def life():
    """The starts and ends of all children, in order."""
    return []


@pytest.fixture
def child(cluster, namespace, life):
    def child(name, actions=None, **options):
        noting = {
            "init": lambda watcher: life.append(f"+{name}"),
            "terminate": lambda watcher: life.append(f"-{name}"),
        }
        script = Script(noting | (actions or {}))
        return Scripted.child_spec(script, cluster=cluster, namespace=namespace, name=name, **options)

    return child


def names(supervisor):
    return [status.name for status in supervisor.status.watchers]


def test_children_start_in_order_and_stop_in_reverse(child, life, api, namespace):
    specs = [child(name) for name in "abc"]
    with Supervisor(specs) as supervisor:
        api.create_configmap(namespace, "x")
        supervisor.start_child(child("d"))
        for spec in specs:
            spec.arg.wait_for("created x")
        assert (supervisor.status.phase, names(supervisor)) == ("running", list("abcd"))
    assert life == ["+a", "+b", "+c", "+d", "-d", "-c", "-b", "-a"]
    assert (supervisor.wait(0), supervisor.status.phase) == ("shutdown", "stopped")


def test_child_waits_for_its_elder_to_start_and_for_its_junior_to_stop(child):
    with Gate() as starting, Gate() as ending, ThreadPoolExecutor() as pool:
        first, second = child("a", {"init": starting}), child("b", {"terminate": ending})
        supervisor = Supervisor([first, second])
        started = pool.submit(supervisor.start)
        first.arg.wait_for("init")
        assert (supervisor.status.phase, second.arg.calls) == ("starting", [])
        starting.open()
        started.result(TIMEOUT)
        with pytest.raises(TimeoutError):
            supervisor.stop(timeout=0.05)
        second.arg.wait_for("terminate shutdown")
        assert [status.phase for status in supervisor.status.watchers] == ["running", "stopping"]
    assert supervisor.wait(TIMEOUT) == "shutdown"


@pytest.mark.parametrize("restart", ["transient", "temporary"])
@pytest.mark.parametrize(
    ("fault", "error"), [({"kind": "Pdo"}, ConfigError), ({"actions": {"init": OSError()}}, OSError)]
)
def test_failed_start_stops_the_earlier_children_and_starts_no_later_one(child, life, fault, error, restart):
    supervisor = Supervisor([child("a"), child("b", restart=restart, **fault), child("c")])
    with pytest.raises(error):
        supervisor.start()
    assert life == (["+a", "+b", "-b", "-a"] if error is ConfigError else ["+a", "-a"])
    assert supervisor.status.phase == "failed"


def test_failed_start_child_raises_and_harms_no_other(child):
    with Supervisor([child("a")]) as supervisor:
        with pytest.raises(ConfigError, match="Pdo"):
            supervisor.start_child(child("b", kind="Pdo"))
        with pytest.raises(ConfigError, match="two watchers have the name a"):
            supervisor.start_child(child("a"))
        supervisor.start_child(child("b"))
        assert [status.phase for status in supervisor.status.watchers] == ["running", "running"]


def test_misuse_of_a_supervisor_says_what_is_wrong(child):
    with pytest.raises(ConfigError, match=r"takes what child_spec\(\) returns"):
        Supervisor([Scripted])
    with Supervisor([child("alerts")]) as supervisor, pytest.raises(WatcherError, match="mean alerts"):
        supervisor.stop_child("alert")
    with pytest.raises(WatcherError, match="has been stopped"):
        supervisor.start_child(child("b"))
    with pytest.raises(WatcherError, match="cannot start again"):
        supervisor.start()


def test_children_come_and_go_from_many_threads(child, life):
    def come_and_go(name):
        for _ in range(2):
            ref = supervisor.start_child(child(name))
            supervisor.stop_child(name)
            assert ref.wait(0) == "shutdown"

    with Supervisor() as supervisor, ThreadPoolExecutor(6) as pool:
        list(pool.map(come_and_go, "abcdef"))
        assert (supervisor.status.phase, names(supervisor)) == ("running", [])
    assert sorted(life) == sorted(sign + name for sign in "++--" for name in "abcdef")


@pytest.mark.parametrize("hook", ["init", "SYNCED"])
def test_hook_starts_and_stops_a_child_and_waits_for_both(child, life, hook):
    def manage(watcher):
        life.append(supervisor.start_child(child("b")).status.phase)
        supervisor.stop_child("b")
        life.append("done")

    supervisor = Supervisor([child("a", {hook: manage})])
    with supervisor:
        wait_for(lambda: "done" in life)
        assert life[-4:] == ["+b", "running", "-b", "done"]


def test_child_that_is_slow_to_start_or_stop_does_not_block_the_supervisor(child, life):
    with Supervisor() as supervisor, Gate() as gate:
        supervisor.start_child(child("slow start", {"init": gate}), wait=False)
        supervisor.start_child(child("slow end", {"terminate": gate}))
        with pytest.raises(TimeoutError):
            supervisor.stop_child("slow end", timeout=0)
        supervisor.start_child(child("b")).stop()
        assert life == ["+slow end", "+b", "-b"]


@pytest.mark.parametrize("how", ["supervisor", "child"])
def test_stop_from_a_hook_only_asks(child, life, how):
    def stop(watcher):
        supervisor.stop() if how == "supervisor" else supervisor.stop_child("a")
        life.append(f"asked: {watcher.stopping.is_set()}")

    with Supervisor() as supervisor:
        ref = supervisor.start_child(child("a", {"info": stop}))
        ref.send("x")
        assert ref.wait(TIMEOUT) == "shutdown"
    assert life == ["+a", "asked: True", "-a"]


def test_hook_cannot_wait_for_its_own_end(child):
    with Supervisor() as supervisor:
        ref = supervisor.start_child(child("a", {"info": lambda watcher: supervisor.wait()}))
        ref.send("x")
        wait_for(lambda: "cannot wait for its own watcher" in (ref.status.error or ""))


@pytest.mark.parametrize("size", [2, 3])
def test_hooks_that_stop_each_other_do_not_deadlock(child, life, size):
    together = threading.Barrier(size)

    def stop_the_next(watcher):
        together.wait(TIMEOUT)
        refs[(int(watcher.name) + 1) % size].stop()

    with Supervisor() as supervisor:
        refs = [supervisor.start_child(child(str(n), {"info": stop_the_next})) for n in range(size)]
        for ref in refs:
            ref.send("x")
        assert [(ref.wait(TIMEOUT), ref.status.restarts) for ref in refs] == [("shutdown", 0)] * size


def test_child_that_makes_no_progress_stops_the_supervisor_and_wait_raises(child, life):
    with Supervisor([child("a")], max_restarts=2) as supervisor:
        ref = supervisor.start_child(child("b", {"info": OSError("no disk")}))
        ref.send("x")
        ref.send("x")
        for waitable in (supervisor, ref):
            with pytest.raises(WatcherFailed, match=r"b makes no progress.*no disk"):
                waitable.wait(TIMEOUT)
        assert life == ["+a", "+b", "-b", "+b", "-b", "-a"]
        assert (supervisor.status.phase, ref.status.phase) == ("failed", "failed")


@pytest.mark.parametrize("end", [OSError(), Stop("unwell", 0)])
def test_temporary_child_that_fails_takes_nothing_with_it(child, api, namespace, end):
    other = child("a")
    with Supervisor([other], max_restarts=1) as supervisor:
        ref = supervisor.start_child(child("b", {"info": end}, restart="temporary"))
        ref.send("x")
        with pytest.raises(WatcherFailed):
            ref.wait(TIMEOUT)
        api.create_configmap(namespace, "x")
        other.arg.wait_for("created x")
        assert (supervisor.status.phase, names(supervisor)) == ("running", ["a"])


def test_wait_returns_when_the_last_child_has_ended(child):
    with Supervisor() as supervisor:
        first, last = (supervisor.start_child(child(name, {"info": Stop("normal", 0)})) for name in "ab")
        first.send("x")
        assert first.wait(TIMEOUT) == "normal"
        with pytest.raises(TimeoutError):
            supervisor.wait(0.01)
        last.send("x")
        assert supervisor.wait(TIMEOUT) == "normal"


def test_permanent_child_starts_again_with_its_journal(child, api, namespace):
    for name in "xy":
        api.create_configmap(namespace, name)
    spec = child("a", {"created x": Stop("normal", 0)}, restart="permanent", existing=True)
    with Supervisor([spec]):
        calls = spec.arg.wait_for("SYNCED")
    assert calls == ["init", "created x", "terminate normal", "init", "created y", "SYNCED"]


def test_stop_during_the_start_ends_it_and_terminates_what_began(child, life):
    with Gate() as gate, ThreadPoolExecutor() as pool:
        slow = child("b", {"init": gate})
        supervisor = Supervisor([child("a"), slow, child("c")])
        started = pool.submit(supervisor.start)
        slow.arg.wait_for("init")
        with pytest.raises(TimeoutError):
            supervisor.stop(timeout=0)
        gate.open()
        started.result(TIMEOUT)
    assert life == ["+a", "-b", "-a"]
