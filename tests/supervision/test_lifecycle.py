import pytest

from watcher.supervision.lifecycle import (
    SHUTDOWN,
    Deposed,
    Dismissed,
    Ended,
    Ending,
    Launched,
    RunEnded,
    Running,
    Start,
    Started,
    Starting,
    StoodBy,
    Stopping,
    Waiting,
    Yielding,
    failure,
    step,
)

AWAITED, UNATTENDED, REPEATED = Start.AWAITED, Start.UNATTENDED, Start.REPEATED
FAILED, FAILED_AGAIN = failure(OSError("first")), failure(OSError("second"))
FINISHED = Ending("normal")

STEPS = {
    "a launch keeps the kind of start": (Waiting(UNATTENDED), Launched(), Starting(UNATTENDED)),
    "a start makes every later one a repeat": (Starting(AWAITED), Started(), Running(REPEATED)),
    "a late start does not undo a lost Lease": (Yielding(AWAITED), Started(), Yielding(REPEATED)),
    "a late start does not undo a stop": (
        Stopping(AWAITED, SHUTDOWN),
        Started(),
        Stopping(REPEATED, SHUTDOWN),
    ),
    "nobody waits for a standby": (Waiting(), StoodBy(), Waiting(UNATTENDED)),
    "a standby remembers that it has run": (Waiting(REPEATED), StoodBy(), Waiting(REPEATED)),
    "a lost Lease ends the run": (Running(), Deposed(), Yielding(REPEATED)),
    "it then waits for the Lease": (Yielding(REPEATED), RunEnded(SHUTDOWN), Waiting(REPEATED)),
    "nobody waits for a start that lost the Lease": (
        Yielding(AWAITED),
        RunEnded(SHUTDOWN),
        Waiting(UNATTENDED),
    ),
    "a lost Lease hides no failure": (Yielding(REPEATED), RunEnded(FAILED), Ended(REPEATED, FAILED)),
    "nor a hook's own stop": (Yielding(REPEATED), RunEnded(FINISHED), Ended(REPEATED, FINISHED)),
    "a leader takes its journal back": (Running(), RunEnded(FAILED, 7.0), Waiting(REPEATED, 7.0)),
    "a former leader leaves the journal": (Yielding(REPEATED), RunEnded(FAILED, 7.0), Waiting(REPEATED)),
    "with no run a dismissal ends it at once": (Waiting(), Dismissed(), Ended(AWAITED, SHUTDOWN)),
    "a dismissal waits for the run": (Running(), Dismissed(), Stopping(REPEATED, SHUTDOWN)),
    "a dismissal outranks a lost Lease": (Yielding(REPEATED), Dismissed(), Stopping(REPEATED, SHUTDOWN)),
    "a failure outranks a clean stop": (
        Stopping(REPEATED, SHUTDOWN),
        Dismissed(FAILED),
        Stopping(REPEATED, FAILED),
    ),
    "a dismissed child does not come back": (
        Stopping(REPEATED, SHUTDOWN),
        RunEnded(FAILED, 7.0),
        Ended(REPEATED, FAILED),
    ),
    "a run that fails ends it": (Starting(AWAITED), RunEnded(FAILED), Ended(AWAITED, FAILED)),
}
IGNORED = [
    (Waiting(), Deposed()),
    (Running(), Launched()),
    (Stopping(REPEATED, SHUTDOWN), Deposed()),
    (Stopping(REPEATED, FAILED), Dismissed()),
    (Stopping(REPEATED, FAILED), Dismissed(FAILED_AGAIN)),
    *(
        (Ended(REPEATED, SHUTDOWN), input)
        for input in (Launched(), Started(), StoodBy(), Deposed(), Dismissed(FAILED), RunEnded(FAILED, 7.0))
    ),
]


@pytest.mark.parametrize(("state", "input", "expected"), STEPS.values(), ids=STEPS)
def test_a_state_and_an_input_give_the_next_state(state, input, expected):
    assert step(state, input) == expected


@pytest.mark.parametrize(("state", "input"), IGNORED)
def test_an_input_that_changes_nothing_returns_the_very_same_state(state, input):
    assert step(state, input) is state
