"""kopf at its cheapest: async handlers, indexes in place of reads, one apply a child, and no Events."""

import asyncio
import ssl
import sys
from datetime import UTC, datetime

import aiohttp
import kopf

from tests.bench.access import Access
from tests.bench.operators import GROUP, deployment_for, is_available

SITES = (GROUP, "v1", "websites")
ACCESS, NAMESPACE = Access(sys.argv[1]), sys.argv[2]


@kopf.on.login()
def login(**_):
    return kopf.ConnectionInfo(server=ACCESS.url, token=ACCESS.token, ca_data=ACCESS.authority)


@kopf.on.startup()
async def start(settings, memo, **_):
    settings.posting.enabled = False
    settings.scanning.disabled = True
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=ACCESS.authority))
    memo.http = aiohttp.ClientSession(
        ACCESS.url, headers=ACCESS.headers, connector=connector, raise_for_status=True
    )


@kopf.index("configmaps")
async def settings_by_name(name, body, **_):
    return {name: dict(body.get("data", {}))}


@kopf.index(*SITES)
async def sites_by_source(name, spec, body, meta, **_):
    wanted = [("Deployment", name), ("ConfigMap", spec["settings"])]
    return {} if "deletionTimestamp" in meta else dict.fromkeys(wanted, body)


async def send_patch(http, path, content_type, body):
    async with http.patch(path, json=body, headers={"Content-Type": content_type}) as reply:
        return await reply.json()


async def converge(site, settings_by_name, http):
    """Apply the child, and return the conditions if they must change."""
    name, generation = site["metadata"]["name"], site["metadata"]["generation"]
    settings = next(iter(settings_by_name.get(site["spec"]["settings"], ())), {})
    child = deployment_for(name, site["spec"], settings)
    kopf.append_owner_reference(child, owner=site)
    path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{name}?fieldManager=websites&force=true"
    available = is_available(await send_patch(http, path, "application/apply-patch+yaml", child))
    ready = {"type": "Ready", "status": str(available), "observedGeneration": generation}
    ready |= {"reason": "Ready" if available else "NotReady", "message": ""}
    if any(ready.items() <= old.items() for old in site.get("status", {}).get("conditions", ())):
        return None
    return [{**ready, "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}]


@kopf.on.resume(*SITES)
@kopf.on.create(*SITES)
@kopf.on.update(*SITES)
async def reconcile(body, patch, settings_by_name, memo, **_):
    if conditions := await converge(body, settings_by_name, memo.http):
        patch.status["conditions"] = conditions


@kopf.on.event("configmaps")
@kopf.on.event("apps", "deployments", labels={"site": kopf.PRESENT})
async def source_changed(type, name, body, sites_by_source, settings_by_name, memo, **_):
    # The first list is covered by `resume`, and a new Deployment is the echo of our own write.
    if type is None or (type, body["kind"]) == ("ADDED", "Deployment"):
        return
    for site in list(sites_by_source.get((body["kind"], name), ())):
        if conditions := await converge(site, settings_by_name, memo.http):
            path = f"/apis/{GROUP}/v1/namespaces/{NAMESPACE}/websites/{site['metadata']['name']}/status"
            patch = {"status": {"conditions": conditions}}
            await send_patch(memo.http, path, "application/merge-patch+json", patch)


@kopf.on.delete(*SITES)
async def finalize(**_):
    pass


asyncio.run(kopf.operator(standalone=True, namespaces=[NAMESPACE]))
