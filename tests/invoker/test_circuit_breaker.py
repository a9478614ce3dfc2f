"""What the breaker remembers, in cases that need a journal or several threads to come about."""

from watcher.invoker.circuit_breaker import CircuitBreaker


def test_replayed_dead_letter_uses_no_retry_for_before_a_call_of_its_own():
    breaker = CircuitBreaker()
    for event in "abcd":
        breaker.failed(event, "503", "destination")
    assert breaker.delay("a", 1, now=1) is None
    assert breaker.delay("b", 1, now=1) > 0
    assert (breaker.refuses("b"), breaker.refuses("c")) == (False, True)


def test_answer_to_an_earlier_call_does_not_end_a_rest():
    breaker = CircuitBreaker()
    breaker.failed("a", "429", "destination", rest_until=30)
    breaker.answered("b")
    assert (breaker.delay("c", 1, now=10), breaker.delay("c", 2, now=30)) == (20, None)


def test_waiting_events_are_released_once_and_only_after_a_long_outage():
    breaker = CircuitBreaker()
    for event in "abc":
        breaker.failed(event, "503", "destination", waiter=event)
    assert breaker.delay("a", 2, now=1, waiter="a") is None
    assert breaker.delay("b", 2, now=1, waiter="b again") > 0
    assert breaker.recovered(now=2) == []
    assert breaker.delay("c", 2, now=1.1, waiter="c again") > 0
    assert breaker.recovered(now=4) == ["b again", "c again"]
    assert breaker.recovered(now=9) == []
