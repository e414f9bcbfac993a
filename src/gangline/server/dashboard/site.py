"""Serves the dashboard. It names every tenant's jobs, so it has an address of its own."""

import ipaddress
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from gangline.server.dashboard.api import Api

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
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


def application(api: Api, host: str) -> web.Application:
    """`host` is the one that it listens on."""
    static = {f"/{each.name}": each for each in (files(__package__) / "static").iterdir()}
    static["/"] = static["/index.html"]

    async def file(request: web.Request) -> web.Response:
        found = static[request.path]
        content_type = _TYPES[found.name.rpartition(".")[2]]
        return web.Response(text=found.read_text("utf-8"), content_type=content_type)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_ours(request.headers.get("Host", ""), host):
            raise web.HTTPForbidden(text="Open the dashboard as localhost, or by its IP address.\n")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    app = web.Application(middlewares=[guard])
    app.add_routes(api.routes())
    app.add_routes(web.get(path, file) for path in static)
    return app


def _is_ours(header: str, host: str) -> bool:
    """Any site can point its own name at our address, and a browser would let it read us."""
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", host.lower() or "localhost")
    return True
