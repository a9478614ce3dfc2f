"""A watcher on a real journal and real threads, which a test feeds in place of an API server."""

import contextlib
import threading

from tests.support.journals import Place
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
            opened.listed("a", [], True, "10")
        self.store = opened.store
        self._group = WorkerGroup(
            spec, RunPolicy(100), None, self._place.clock, self._bell.ring, self._place.stop.set
        )
        self._group.attach(opened, spec.settings.kind)
        self.dispatcher = self._group.dispatcher
        self.dispatcher.fix_start()
        self.dispatcher.deliver()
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
        self._start(lambda: self.dispatcher.consume(Watched("a", part, part[-1].version) for part in parts))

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
            due = self.dispatcher.tick()
            self._bell.wait(None if due is None else due - self._place.clock.now())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._group.stop()
        self.dispatcher.close()
        for thread in self._threads:
            thread.join()
        self._place.close()
        if error := self._group.ending.error:
            raise error
