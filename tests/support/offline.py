"""A watcher on a real journal and real threads, which a test feeds in place of an API server."""

import contextlib
import threading

from tests.support.journals import STREAM, Place
from tests.support.tasks import Driver
from watcher.delivery.revisits import AlwaysFresh
from watcher.model.errors import Interrupted
from watcher.model.observations import Watched
from watcher.runtime.bell import Bell
from watcher.supervision.group import WorkerGroup
from watcher.supervision.run_policy import RunPolicy


class Offline:
    """A context manager. It goes on from what the journal holds, under the name `w`."""

    def __init__(self, cls, arg=None, *, journal=None, **options):
        spec = cls.child_spec(arg, name="w", **options)
        self._bell, self._place = Bell(), Place(journal)
        self._place.woken.set = self._bell.ring
        opened = self._place.open()
        if not opened.started:
            opened.listed(STREAM, [], True, "10")
        self.store = opened.store
        self._group = WorkerGroup(
            spec, RunPolicy(100), None, self._place.clock, lambda: None, self._bell.ring, self._place.stop.set
        )
        self._group.attach(opened, AlwaysFresh())
        self._group.intake.commit(opened.mark_started)
        self.lender = self._group.lender
        self.lender.deliver()
        self._reader = Driver()
        self._threads = []
        self._start(self._tick)
        for index in range(spec.settings.workers):
            self._start(self._group._worker(index).run)

    @property
    def status(self):
        return self._group.status()

    def feed(self, observations, at_once=100):
        """Have a reader take these in, as fast as there is room."""
        parts = [observations[start : start + at_once] for start in range(0, len(observations), at_once)]

        def read():
            for part in parts:
                batch = Watched(STREAM, part, part[-1].version)
                yield from self._group.intake.watched(batch, self._place.stop, self._reader.wake)

        self._start(lambda: self._reader.run(read()))

    def _start(self, target):
        def run():
            try:
                with contextlib.suppress(Interrupted):
                    target()
            except BaseException as error:
                self._group.fail(error)

        self._threads.append(thread := threading.Thread(target=run, name="offline watcher"))
        thread.start()

    def _tick(self):
        while not self._group.ended:
            self._bell.wait(min(self._group.timers.tick() - self._place.clock.now(), 3600))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._group.stop()
        self._bell.ring()
        self._reader.wake()
        for thread in self._threads:
            thread.join()
        self._place.close()
        if error := self._group.ending.error:
            raise error
