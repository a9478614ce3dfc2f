"""When a trigger's conditions are written, and with what times."""

from watcher.triggers.conditions import not_watching, updated, watching

HEALTHY = watching(None, None)
FAILING = watching(None, "503")


def summary(conditions):
    return [(each["type"], each["status"], each["lastTransitionTime"]) for each in conditions]


def test_same_verdicts_need_no_write_whatever_else_is_stored():
    stored = [{"type": "Foreign", "status": "True"}, *reversed(updated([], HEALTHY, 1, "then"))]
    assert updated(stored, HEALTHY, 1, "now") is None


def test_transition_time_moves_only_with_the_status():
    changed = updated(updated([], HEALTHY, 1, "then"), FAILING, 2, "now")
    assert summary(changed) == [
        ("Subscribed", "True", "then"),
        ("Ready", "True", "then"),
        ("Delivering", "False", "now"),
    ]
    assert {each["observedGeneration"] for each in changed} == {2}


def test_failing_stream_is_subscribed_but_not_ready():
    assert [each["status"] for each in updated([], watching("403", None), 1, "now")] == [
        "True",
        "False",
        "True",
    ]


def test_stored_failure_stands_until_the_function_is_called_or_the_spec_changes():
    stored = updated([], FAILING, 1, "then")
    untried = {**HEALTHY, "Delivering": HEALTHY["Delivering"]._replace(provisional=True)}
    assert updated(stored, untried, 1, "now") is None
    assert summary(updated(stored, untried, 2, "now"))[-1] == ("Delivering", "True", "now")


def test_message_is_hidden_before_it_is_cut_and_cannot_steer_a_terminal():
    error = "\x1b[2J" + "x" * 975 + " https://me:hunter2-hunter2@host"
    for verdicts in (not_watching(error), watching(error, None)):
        assert verdicts["Ready"].message == "[2J" + "x" * 975 + " https://host"


def test_message_is_one_bounded_line():
    message = not_watching("cause\ncure " + "x" * 40_000)["Ready"].message
    assert (message[:12], len(message)) == ("cause cure x", 1000)
