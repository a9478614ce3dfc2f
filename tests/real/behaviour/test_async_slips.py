"""The ways in which a newcomer mixes up `start_link` and `start_async`."""

import asyncio

import pytest

from tests.support.script import captured_logs
from watcher import Watcher


class Feed(Watcher):
    kind = "ConfigMap"

    async def handle_event(self, event_type, obj, state):
        pass


def test_start_async_that_is_never_entered_warns_at_the_line_of_the_call():
    with pytest.warns(RuntimeWarning, match="Feed was never started; write: async with") as caught:
        Feed.start_async()
    assert [each.filename for each in caught] == [__file__]


def test_start_async_without_async_with_names_the_cure():
    async def awaited():
        await Feed.start_async()

    with pytest.raises(TypeError, match=r"async with Feed\.start_async"):
        asyncio.run(awaited())
    with pytest.raises(TypeError, match=r"async with Feed\.start_async"), Feed.start_async():
        pass


def test_start_link_on_a_loop_warns_and_under_async_with_stops_again(cluster, namespace):
    async def main():
        ref = Feed.start_link(cluster=cluster, namespace=namespace)
        with pytest.raises(TypeError, match="call start_async"):
            async with ref:
                pass
        return ref

    with captured_logs() as logs:
        assert asyncio.run(main()).wait() == "shutdown"
    assert sum("start_async()" in line["event"] for line in logs) == 1
