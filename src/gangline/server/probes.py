"""/healthz, /readyz and /metrics."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from gangline.server.scheduler import Scheduler


def application(scheduler: Scheduler) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if missing := scheduler.missing():
            return web.Response(status=503, text="".join(f"not loaded: {m}\n" for m in missing))
        return web.Response(text="ok\n")

    async def metrics(_: web.Request) -> web.Response:
        body = await scheduler.metrics.scrape()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, metrics))
    return app
