"""Waiting for a journal that somebody else has locked, in the checks that come before a watcher's start."""

from collections.abc import Callable

import tenacity

from watcher.model.errors import JournalBusy
from watcher.runtime.logs import logger

_PAUSE = 0.5


def while_busy(patience: float, is_wanted: Callable[[], bool] = lambda: True) -> tenacity.Retrying:
    """Return a caller that tries for so many seconds, while `is_wanted()`. It raises the last error."""

    def report(state: tenacity.RetryCallState) -> None:
        logger().warning("cannot start yet", error=str(state.outcome and state.outcome.exception()))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(JournalBusy),
        stop=lambda state: (state.seconds_since_start or 0) >= patience or not is_wanted(),
        wait=tenacity.wait_fixed(_PAUSE),
        before_sleep=report,
        reraise=True,
    )
