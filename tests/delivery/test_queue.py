"""The queue and the journal under random histories, against a plain list of what each object is owed."""

import itertools
import random
from collections import Counter, defaultdict

import pytest

from watcher import Pool, Watcher
from watcher.behaviour.outcome import Retried
from watcher.delivery.policy import Limits, RetryAt, decide
from watcher.delivery.queue import CRASHED, RETRYING, Queue
from watcher.journal.journal import Journal
from watcher.journal.records import Attempt, Finished, Subject
from watcher.journal.store import MemoryStore
from watcher.model.observations import Observation
from watcher.runtime.clock import Clock

KEYS = [f"ns/{name}" for name in "abcde"]


class World(Clock):
    """Times are multiples of a quarter second, so that sums are exact."""

    def __init__(self, seed, reached):
        self.random = pick = random.Random(seed)
        self.reached = reached
        self.time = 0.0
        self.settings = Watcher.child_spec(
            kind="Pod",
            existing=True,
            workers=pick.choice([1, 2, 3, Pool(3)]),
            max_pending=pick.choice([1, 3, 6, 1000]),
            max_pending_bytes=pick.choice([60, 10**6]),
            debounce=pick.choice([None, None, 0.5, 2]),
            retry_for=pick.choice([None, 4]),
        ).settings
        self.workers = range(self.settings.workers)
        self.journal = Journal(MemoryStore(), self.settings, Subject("", "pods", ("",), "", "", False), self)
        self.partitions = range(1 if self.settings.pooled else self.settings.workers)
        self.queue = Queue(self.settings, len(self.partitions), self.merge)
        self.versions = map(str, itertools.count())
        self.uids = {}
        self.owed = defaultdict(list)
        self.changed_at = {}
        self.last_body = {}
        self.not_before = {}
        self.retrying = set()
        self.in_hand = {}
        self.home = {}
        self.add(self.journal.listed("", [self.write(key) for key in KEYS[:3]], True, "1"))

    def now(self):
        return self.time

    def pending(self):
        return [entry for entries in self.owed.values() for entry in entries]

    def note_fullness(self):
        sizes, settings = [entry.size for entry in self.pending()], self.settings
        self.was_full = len(sizes) >= settings.max_pending or sum(sizes) >= settings.max_pending_bytes

    def write(self, key):
        version = next(self.versions)
        gone = key in self.uids and self.random.random() < 0.1
        uid = self.uids.pop(key) if gone else self.uids.setdefault(key, version)
        return Observation(key, uid, version, version.encode().ljust(self.random.randint(5, 20)), gone)

    def add(self, entries):
        for entry in entries:
            self.owed[entry.key].append(entry)
            self.changed_at[entry.key] = self.time
        self.queue.add(entries)

    def read(self):
        keys = self.random.choices(KEYS, [8, 4, 1, 1, 1], k=min(self.queue.room(), 3))
        self.add(self.journal.watched("", [self.write(key) for key in keys], "1"))

    def merge(self, earlier, later, why):
        owed = self.owed[earlier.key]
        assert owed[owed.index(earlier) + 1] is later
        assert (earlier.type, earlier.uid) == ("modified", later.uid)
        assert earlier not in self.in_hand.values()
        if why == "merged":
            assert self.was_full
            assert owed[0] in self.retrying and owed[0] is not earlier and later.type == "modified"
        else:
            assert self.settings.debounce
            assert earlier in self.retrying or (later.type == "modified" and not earlier.attempts)
        self.reached[why] += 1
        owed.remove(earlier)
        self.journal.merge(earlier, later)

    def due(self, key):
        """When the object's next event should come."""
        first, *rest = self.owed[key]
        settings = self.settings
        if first in self.not_before:
            return self.not_before[first]
        if settings.debounce and not rest and (first.type, first.origin) == ("modified", "watch"):
            return min(self.changed_at[key] + settings.debounce, first.arrived + settings.debounce_max)
        return 0

    def take(self, worker):
        self.note_fullness()
        entry = self.queue.borrow(worker % len(self.partitions), self.time)
        if entry is None:
            return False
        assert entry is self.owed[entry.key][0], "out of order"
        assert entry.old == self.last_body.get(entry.uid), "a change was lost"
        assert self.due(entry.key) <= self.time, "too early"
        assert entry not in self.in_hand.values(), "lent twice"
        assert self.settings.pooled or self.home.setdefault(entry.key, worker) == worker
        entry.attempts += 1
        self.in_hand[worker] = entry
        return True

    def settle(self, worker, outcomes=("handled", "handled", "retry", "retry", "crash", "reject")):
        entry, outcome = self.in_hand.pop(worker), self.random.choice(outcomes)
        delay = self.random.choice([0, 0.5, 3, 10])
        self.retrying.discard(entry)
        if outcome == "crash":
            entry.crashes += 1
            self.not_before[entry] = entry.due = self.time + delay
            entry.retried_at = None
            self.queue.put_back(entry, CRASHED)
            return
        if outcome == "retry":
            self.retrying.add(entry)
            self.note_fullness()
            decision = decide(
                Retried(delay), entry, Limits(3, self.settings.retry_for, self.delay), self.time
            )
            entry.held = decision.held
            if isinstance(decision, RetryAt):
                entry.due, entry.retried_at = decision.at, self.time if decision.counted else None
                self.queue.put_back(entry, RETRYING)
                left = delay if self.settings.retry_for is None else self.settings.retry_for - entry.held
                self.not_before[entry] = self.time + min(delay, left)
                return
            assert entry.held >= self.settings.retry_for
            self.reached["ran out"] += 1
        self.journal.finish([Finished(entry)])
        self.queue.done(entry, outcome == "handled")
        self.last_body[entry.uid] = self.owed[entry.key].pop(0).body

    def work(self):
        worker = self.random.choice(self.workers)
        if worker in self.in_hand:
            self.settle(worker)
        else:
            self.take(worker)

    def pass_time(self):
        self.time += self.random.choice([0.25, 0.25, 1])

    def resync(self):
        self.add(self.journal.resync({entry.key for entry in self.queue.entries()}))

    def rest(self, *outcomes):
        """Work until no worker has anything to do, and check that only objects that must wait are left."""
        for worker in [*self.in_hand, *self.workers]:
            while worker in self.in_hand or self.take(worker):
                self.settle(worker, *outcomes)
        waiting = [key for key, entries in self.owed.items() if entries]
        for key in waiting:
            assert self.due(key) > self.time, "held up"
            wake_ups = [due for due in map(self.queue.next_due, self.partitions) if due is not None]
            assert min(wake_ups) <= self.due(key)
        if waiting and all(map(self.can_be_merged, waiting)):
            self.reached["only retries wait"] += 1
            assert self.queue.room() > 0, "reading is held up"

    def can_be_merged(self, key):
        first, *rest = self.owed[key]
        only_modified = first.type != "deleted" and all(entry.type == "modified" for entry in rest)
        return only_modified and (first in self.retrying or not rest)

    def run(self):
        steps = [self.read, self.work, self.pass_time, self.rest, self.resync]
        for step in self.random.choices(steps, [10, 14, 5, 2, 0.5], k=300):
            step()
            assert self.queue.pending == len(self.pending())
            assert set(self.queue.entries()) == set(self.pending())
        for _ in range(2):
            self.time += 100
            self.rest(["handled"])


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_any_history_keeps_order_loses_only_merges_and_holds_up_no_other_object(first_seed):
    reached = Counter()
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)
        world = World(seed, reached)
        world.run()
        queue = world.queue
        assert world.pending() == []
        assert all(world.last_body[uid] == world.journal.newest(key) for key, uid in world.uids.items())
        assert (queue.room(), queue.oldest()) == (world.settings.max_pending, None)
        assert not any(map(queue.awaits, world.partitions))
        assert {name: n for name, n in vars(queue).items() if type(n) in (int, set) and n} == {}
        assert queue._lanes == {}
        assert queue._held.keys() <= world.uids.keys()
    assert reached.keys() == {"merged", "debounced", "ran out", "only retries wait"}


@pytest.mark.parametrize("when", ["waiting", "still lent", "at a later attempt"])
def test_hurry_ends_the_wait_after_that_attempt_and_no_other(when):
    settings = Watcher.child_spec(kind="Pod").settings
    journal = Journal(MemoryStore(), settings, Subject("", "pods", ("",), "", "", False), Clock())
    queue = Queue(settings, 1, None)
    queue.add(journal.watched("", [Observation("ns/a", "uid", "1", b"{}", False)], "1"))
    entry = queue.borrow(0, now := Clock().now())
    entry.attempts, attempt = 2 if when == "at a later attempt" else 1, Attempt(entry.key, entry.seq, 1)
    if when != "waiting":
        queue.hurry_after(attempt, now)
    entry.due = now + 30
    queue.put_back(entry, RETRYING)
    if when != "still lent":
        queue.hurry_after(attempt, now)
    assert queue.borrow(0, now) is (None if when == "at a later attempt" else entry)
