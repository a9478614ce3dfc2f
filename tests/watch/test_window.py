"""The window that each watch asks for."""

import pytest

from watcher.watch.window import MEMORY, Window


@pytest.mark.parametrize("first_event", [0, 20, 34])
def test_window_settles_below_an_idle_limit_in_a_few_cuts(first_event):
    window, cuts = Window(), 0
    for _ in range(100):
        seconds = window.next(0, in_doubt=False)
        cuts += window.cut(0, first_event + 35, seconds)
    assert 1 <= cuts <= 2
    assert 24 <= seconds < first_event + 35


def test_usual_window_is_tried_again_in_time():
    window = Window()
    assert window.cut(0, 35, 80)
    assert window.next(MEMORY, in_doubt=False) < 35
    assert window.next(MEMORY + 1, in_doubt=False) >= 70


@pytest.mark.parametrize("age", [2, 85], ids=["too soon for a limit", "silent past its end"])
def test_other_ends_are_faults_and_change_nothing(age):
    window = Window()
    assert not window.cut(0, age, 80)
    assert window.next(0, in_doubt=False) >= 70
