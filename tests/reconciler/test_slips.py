"""A mistake in `reconcile` shows in the log, with its cure."""

import pytest
from structlog.testing import capture_logs

from watcher import ApiError, Owned, Reconciler, Related, Retry
from watcher.testing import Harness


def first_log_line(body):
    class Sites(Reconciler):
        kind = "Website"
        maps = Related("ConfigMap")
        secrets = Owned("Secret")

        def reconcile(self, site):
            body(self)

    with capture_logs() as logs, Harness(Sites) as harness:
        harness.create("a")
    return logs[0]


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (lambda self: self.maps.apply({}), "Declare children with Owned"),
        (lambda self: self.secrets.delete("a"), "prune=True"),
        (lambda self: self.secrets.create({}), "Use apply"),
        (lambda self: self.secrets.aply({}), "Did you mean apply"),
        (lambda self: self.set_condition("Ready", 0), "; got 0"),
    ],
)
def test_a_wrong_call_names_the_cure(body, cure):
    assert cure in first_log_line(body)["error"]


@pytest.mark.parametrize(("error", "level"), [(ApiError(500, "bad quantity"), "warning"), (Retry(5), "info")])
def test_a_server_error_is_a_warning_and_a_wait_that_was_asked_for_is_not(error, level):
    def fail(self):
        raise error

    line = first_log_line(fail)
    assert (line["event"], line["log_level"]) == ("reconcile will be tried again", level)
