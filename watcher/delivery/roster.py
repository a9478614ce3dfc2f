"""Which workers are free, and which to call when events are ready. Pure."""

from collections import OrderedDict


class Roster:
    """The workers of one partition. Each is idle, called or busy.

    The one that became idle last is called first, so a pool starts no more instances than it needs.
    """

    def __init__(self, workers: range) -> None:
        # Each worker, and whether it has an instance.
        self.idle = OrderedDict.fromkeys(reversed(workers), False)
        self.called: dict[int, bool] = {}

    def call(self, ready: int) -> list[int]:
        """Return the workers to wake, given how many keys are ready."""
        workers = []
        while self.idle:
            worker, has_instance = next(reversed(self.idle.items()))
            # An `init` can take long, so an idle instance does not leave a key to a worker that must start.
            coming = sum(self.called.values()) if has_instance else len(self.called)
            if coming >= ready:
                break
            self.called[worker] = self.idle.pop(worker)
            workers.append(worker)
        return workers

    def rests(self, worker: int, has_instance: bool) -> None:
        self.called.pop(worker, None)
        self.idle[worker] = has_instance
        self.idle.move_to_end(worker, last=has_instance)

    def leaves(self, worker: int) -> None:
        self.idle.pop(worker, None)
        self.called.pop(worker, None)
