from pathlib import Path


def test_subclasses_that_users_write_pass_strict_mypy_and_their_mistakes_do_not(python):
    process = python("-m", "mypy", "--strict", Path(__file__).with_name("typed_watchers.py"))
    assert process.wait(timeout=170) == 0
