"""The instrument inside a measured process: it counts events and reads the clocks and the memory."""

import json
import os
import sys
import threading
import time
import traceback
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Span:
    """What a process did between `begin` and `end`. Times are seconds and sizes are bytes."""

    events: int
    checksum: int
    cpu: float
    began: float
    first: float
    last: float
    growth: int
    peak: int
    arrivals: list

    @property
    def wall(self):
        return self.last - self.began

    @property
    def steady_rate(self):
        """Events per second from the first event to the last, so without the time to connect."""
        return (self.events - 1) / (self.last - self.first)


def checksum(names):
    return sum(zlib.crc32(name.encode()) for name in names)


def memory(pid="self"):
    """Return a process's resident size and its peak."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return tuple(int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))


class Probe:
    """Keeps a count and a checksum, not the names, which would show up as the reader's memory."""

    def __init__(self, linger=0.25):
        self._linger = linger
        self._lock = threading.Lock()
        self._complete = threading.Event()
        # Only `end` resets these two, so that a stray event between two spans fails the second.
        self._events = self._checksum = 0
        self._expected = self._first = self._last = self._arrivals = None

    def see(self, name):
        with self._lock:
            self._last = time.monotonic()
            self._events += 1
            self._checksum += zlib.crc32(name.encode())
            if self._arrivals is not None:
                self._arrivals.append((name, self._last))
            if self._events == 1:
                self._first = self._last
            if self._events == self._expected:
                self._complete.set()

    def begin(self, expected, arrivals=False):
        self._complete.clear()
        self._expected = expected
        self._arrivals = [] if arrivals else None
        # This value makes Linux forget the peak resident size so far.
        Path("/proc/self/clear_refs").write_text("5")
        self._resident, _ = memory()
        self._began = time.monotonic()
        self._cpu = time.process_time()

    def end(self, patience):
        """Wait for the expected events, or until none has come for `patience` seconds."""
        seen = self._events
        while self._expected and not self._complete.wait(patience) and self._events != seen:
            seen = self._events
        # Work that trails the last hook, such as a commit, is part of the cost.
        time.sleep(self._linger)
        cpu = time.process_time() - self._cpu
        resident, peak = memory()
        with self._lock:
            span = Span(
                events=self._events,
                checksum=self._checksum,
                cpu=cpu,
                began=self._began,
                first=self._first,
                last=self._last,
                growth=resident - self._resident,
                peak=peak - self._resident,
                arrivals=self._arrivals,
            )
            self._events = self._checksum = 0
        return span

    def serve(self, greeting=None, on_first_begin=None):
        """Take `begin` and `end` from standard input until it closes."""
        # Whatever a library prints must not be taken for a reply.
        replies, sys.stdout = os.fdopen(os.dup(1), "w", buffering=1), sys.stderr
        os.dup2(2, 1)
        print(json.dumps(greeting), file=replies)
        for line in sys.stdin:
            command, arguments = json.loads(line)
            if command == "end":
                print(json.dumps(asdict(self.end(**arguments))), file=replies)
                continue
            self.begin(**arguments)
            print("null", file=replies)
            if on_first_begin:
                on_first_begin()
                on_first_begin = None


def in_background(work):
    """Run `work` for the rest of the process's life, and end the process if it ends."""

    def run():
        try:
            work()
            print("The reader stopped by itself.", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)

    threading.Thread(target=run, name="measured", daemon=True).start()
