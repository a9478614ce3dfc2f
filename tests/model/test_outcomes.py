import pytest

from watcher import Reject, Retry, Watcher
from watcher.testing import Harness


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


def without_init(base, **attributes):
    return type("Mine", (base,), {"__init__": lambda self: None, **attributes})()


def assigned(error, why):
    error.why = why
    return error


@pytest.mark.parametrize(
    ("why", "text"), [(OSError("full"), "full"), (None, ""), (Unprintable(), "<unprintable Unprintable>")]
)
@pytest.mark.parametrize("base", [Retry, Reject])
@pytest.mark.parametrize(
    "make",
    [
        lambda base, why: base(why=why),
        lambda base, why: without_init(base, why=why),
        lambda base, why: assigned(base(), why),
    ],
    ids=["argument", "class attribute", "assigned"],
)
def test_any_reason_is_text_and_reaches_the_dead_letter(make, base, why, text):
    class Failing(Watcher):
        kind = "ConfigMap"

        def handle_event(self, event_type, obj, state):
            raise make(base, why)

    assert make(base, why).why == text
    with Harness(Failing, retry_for=5) as harness:
        harness.create("a")
        harness.advance(10)
        (letter,) = harness.dead_letters
        assert letter.reason.endswith(text)
        assert harness.status.phase == "running"


def test_subclass_that_skips_init_has_the_defaults():
    retry = without_init(Retry)
    assert (retry.after, retry.why, retry.counted) == (None, "", True)
    assert without_init(Reject).why == "rejected"
