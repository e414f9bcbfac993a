"""Serves the dashboard. It names every tenant's jobs, so it has an address of its own."""

import asyncio
import ipaddress
import time
from collections.abc import Callable
from importlib.resources import files

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gangline.scheduler.core import Core
from gangline.server.dashboard.overview import node_detail, overview
from gangline.server.dashboard.waiting import waiting
from gangline.server.pace import Pace

_FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/map.js": ("map.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_FRESH_SECONDS = 1.0
_REST_PER_SECOND_WORKED = 20


def application(core: Core, leading: Callable[[], bool], host: str) -> web.Application:
    """`host` is the one that it listens on."""
    turn, body, stale_at = asyncio.Lock(), b"", 0.0
    search, rested_at = asyncio.Lock(), 0.0

    async def state(_: web.Request) -> web.Response:
        """Made on request, and shared by all viewers so that many cost no more than one."""
        nonlocal body, stale_at
        async with turn:
            if time.monotonic() >= stale_at:
                pace = Pace()
                body = await overview(core, leading(), pace)
                rest = max(_FRESH_SECONDS, _REST_PER_SECOND_WORKED * pace.worked)
                stale_at = time.monotonic() + rest
        return web.Response(body=body, content_type="application/json")

    async def find(request: web.Request) -> web.Response:
        """One search at a time, and a rest after each."""
        nonlocal rested_at
        async with search:
            await asyncio.sleep(rested_at - time.monotonic())
            pace = Pace()
            found = await waiting(core.engine, pace, request.query.get("find", ""))
            rested_at = time.monotonic() + _REST_PER_SECOND_WORKED * pace.worked
        return web.Response(body=msgspec.json.encode(found), content_type="application/json")

    async def node(request: web.Request) -> web.Response:
        detail = node_detail(core.engine, request.query.get("name", ""))
        return web.Response(body=msgspec.json.encode(detail), content_type="application/json")

    async def file(request: web.Request) -> web.Response:
        name, content_type = _FILES[request.path]
        text = (files(__package__) / "static" / name).read_text("utf-8")
        return web.Response(text=text, content_type=content_type)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_ours(request.headers.get("Host", ""), host):
            raise web.HTTPForbidden(text="Open the dashboard as localhost, or by its IP address.\n")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    app = web.Application(middlewares=[guard])
    answers = {"state": state, "waiting": find, "node": node}
    app.add_routes(web.get(f"/api/{name}", answer) for name, answer in answers.items())
    app.add_routes(web.get(path, file) for path in _FILES)
    return app


def _is_ours(header: str, host: str) -> bool:
    """Any site can point its own name at our address, and a browser would let it read us."""
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", host.lower() or "localhost")
    return True
