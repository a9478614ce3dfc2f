from tests.support.journals import seen
from watcher.model.coverage import Coverage


def test_an_object_outside_the_scope_is_not_admitted_again_after_it_has_left_a_selector():
    coverage = Coverage(lambda namespace: False, lambda key: "uid-x")
    changes = [seen("x", 1), seen("x", 2, gone=True), seen("x", 3)]
    assert coverage.admit(changes, listed=False) == changes[:2]


def test_an_exit_that_waits_for_the_watch_is_due_again_when_that_is_closed():
    coverage = Coverage(lambda namespace: False, lambda key: "uid-x")
    coverage.leaving[seen("x", 2).key] = "2"
    coverage.exited({"a"})
    coverage.watch_closed()
    assert (coverage.exiting(), coverage.leaving) == ({"a"}, {})
