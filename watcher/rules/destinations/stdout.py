"""Notifications as lines on standard output."""

import sys
import threading
import time

from watcher.behaviour.batch import BatchWatcher
from watcher.model.errors import WatcherError
from watcher.model.events import Event
from watcher.model.logs import printable
from watcher.model.outcomes import Retry
from watcher.rules.destinations.base import Sink, is_for_people, notification_in
from watcher.rules.notification import Notification

# Each cluster has a watcher of its own, and a long write is not atomic.
_writing = threading.Lock()


def readable(note: Notification) -> str:
    where = f"[{note.cluster}] " if note.cluster else ""
    return printable(f"{note.status.upper():8} {where}{note.rule}: {note.message}")


class StandardOutput(Sink, BatchWatcher[None]):
    def handle_batch(self, events: list[Event], state: None) -> None:
        notes = list(filter(is_for_people, map(notification_in, events)))
        if sys.stdout.isatty():
            lines = [f"{time.strftime('%H:%M:%S', time.localtime(n.time))} {readable(n)}" for n in notes]
            data = "".join(f"{line}\n" for line in lines).encode(sys.stdout.encoding, "replace")
        else:
            data = b"".join(note.public() + b"\n" for note in notes)
        with _writing:
            try:
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            except OSError as error:
                self._watcher_instance.dependencies.fail(_closed(error))
                raise Retry(why="standard output cannot be written", counted=False) from None
        self._count_sent(notes)


def _closed(error: OSError) -> WatcherError:
    return WatcherError(f"cannot write to standard output: {error.strerror}. The notifications stay pending.")
