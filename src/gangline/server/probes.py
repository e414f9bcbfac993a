"""/healthz, /readyz, /metrics and /shadow, which are served beside the scheduling loop."""

import asyncio

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from gangline.scheduler.shadow import Shadow
from gangline.server.scheduler import Scheduler
from gangline.server.supervisor import Supervisor
from gangline.server.threads import run_on

_SCRAPE_SECONDS = 30.0


def application(scheduler: Scheduler, supervisor: Supervisor, job_names: bool) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return _verdict([supervisor.failure] if supervisor.failure else [])

    async def readyz(request: web.Request) -> web.Response:
        if missing := scheduler.missing():
            return _verdict([f"not loaded: {each}" for each in missing])
        return await healthz(request)

    async def metrics(_: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_SCRAPE_SECONDS):
                # Only the scheduling loop may read the ledger.
                body = await run_on(scheduler.loop, scheduler.metrics.scrape(job_names))
        except TimeoutError:
            return _verdict([f"the scheduling loop gave no metrics in {_SCRAPE_SECONDS:g} s"])
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def shadow(_: web.Request) -> web.Response:
        if not isinstance(scheduler.core, Shadow):
            raise web.HTTPNotFound(text="only `gangline run --shadow` has a summary\n")
        return web.Response(text=str(scheduler.core.summary))

    app = web.Application()
    app.add_routes([web.get("/shadow", shadow)])
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, metrics))
    return app


def _verdict(problems: list[str]) -> web.Response:
    text = "".join(f"{line}\n" for line in problems or ["ok"])
    return web.Response(status=503 if problems else 200, text=text)
