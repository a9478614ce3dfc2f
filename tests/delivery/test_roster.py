"""Which idle worker is called."""

from watcher.delivery.roster import Roster


def test_a_worker_that_has_read_an_event_itself_is_not_passed_over():
    roster = Roster(range(3))
    for worker in range(3):
        roster.rests(worker, has_instance=True)
    roster.is_awake(0)
    assert roster.call(ready=1) == []
    assert roster.call(ready=2) == [2]


def test_a_worker_that_cannot_take_an_event_keeps_no_other_from_it():
    roster = Roster(range(3))
    roster.rests(1, has_instance=True)
    roster.leaves(0)
    roster.is_awake(0)
    roster.is_awake(2)
    assert roster.call(ready=1) == [1]
