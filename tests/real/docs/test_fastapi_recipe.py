"""Runs the FastAPI recipe as it stands on the page."""

import asyncio
import runpy

import httpx

from tests.support.manual import write_examples
from tests.support.waiting import TIMEOUT


def test_recipe_feeds_changes_to_a_request_that_waits_on_the_applications_own_queue(
    cluster, api, namespace, tmp_path, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    write_examples(tmp_path)
    recipe = tmp_path / "pod_feed.py"
    assert len(recipe.read_text().splitlines()) < 25
    app = runpy.run_path(str(recipe))["app"]

    async def ask_twice():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
        async with asyncio.timeout(TIMEOUT), app.router.lifespan_context(app), client:
            first, pod = await asyncio.gather(
                client.get("/next"), asyncio.to_thread(api.create_pod, namespace, "web")
            )
            api.label(pod, step="two")
            return [first.json(), (await client.get("/next")).json()]

    # In debug mode, asyncio refuses to wake a waiting request from another thread.
    replies = asyncio.run(ask_twice(), debug=True)
    assert replies == [{"type": "created", "pod": "web"}, {"type": "modified", "pod": "web"}]
