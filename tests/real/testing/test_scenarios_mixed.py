"""Every way for a hook to fail, at once and on threads."""

import asyncio
import random
from collections import defaultdict

import pytest

from tests.support.waiting import wait_for
from watcher import Continue, NoReply, Retry, Stop, Supervisor, Watcher


class Erratic(Watcher):
    kind = "ConfigMap"
    max_attempts = 100

    def init(self, notes):
        self.notes = notes
        notes["began"].append(self)

    def handle_event(self, event_type, obj, state):
        event = self.event
        number = int(obj["data"]["n"])
        luck = random.Random(number * 1000 + event.attempt).random()
        self.notes[obj["metadata"]["name"]].append((number, event.attempt, luck >= 0.25))
        if luck < 0.25:
            raise OSError if luck < 0.03 else Retry(luck / 10)
        self.send_after(0.001, "tick")
        return Stop("normal", state) if luck > 0.95 else Continue(None, state)

    async def handle_continue(self, arg, state):
        await asyncio.sleep(0.001)
        return NoReply(state, timeout=0.001)

    def handle_info(self, message, state):
        pass

    def terminate(self, reason, state):
        self.notes["ended"].append(self)


@pytest.mark.parametrize("durable", [False, True])
def test_event_is_repeated_only_after_its_own_failure_and_each_init_has_one_terminate(
    cluster, api, namespace, tmp_path, durable
):
    notes = defaultdict(list)
    options = {"workers": 4, "restart": "permanent", "journal": tmp_path / "journal.db" if durable else None}
    with Supervisor() as supervisor:
        ref = supervisor.start_child(
            Erratic.child_spec(notes, cluster=cluster, namespace=namespace, **options)
        )
        objects = [api.create_configmap(namespace, f"o{n}", {"n": str(n)}) for n in range(10)]
        for number in range(10, 200):
            api.patch(objects[number % 10], {"data": {"n": str(number)}})
        wait_for(lambda: ref.status.events.get(("modified", "handled")) == 190)
    for index in range(10):
        number, attempt = index, 1
        for *seen, succeeded in notes[f"o{index}"]:
            assert seen == [number, attempt]
            number, attempt = (number + 10, 1) if succeeded else (number, attempt + 1)
        assert number == index + 200
    assert len(notes["began"]) > 4
    assert sorted(map(id, notes["ended"])) == sorted(map(id, notes["began"]))
