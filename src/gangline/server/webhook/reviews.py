"""/validate, /default and /route, which take and give AdmissionReviews.

Under /strict, each refuses what it cannot check.
"""

import base64
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import urlencode

import msgspec
import structlog
from aiohttp import web

from gangline.controllers.admission import Admission, Change
from gangline.controllers.routing import check_quotas
from gangline.formats import kinds, wire
from gangline.formats.hami.edits import Edited
from gangline.formats.wire import Wire
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.api import Json
from gangline.model.errors import InvalidError

log = structlog.get_logger()

_MAX_BYTES = 8 * 2**20  # an update carries two objects, each of up to 3 MiB


class _Resource(Wire):
    group: str = ""
    resource: str = ""


class _Request(Wire):
    uid: str
    resource: _Resource
    namespace: str = ""
    object: Json | None = None
    old_object: Json | None = None


class _Review(Wire):
    request: _Request


class _UncheckedError(Exception):
    """What a check needs cannot be read."""


def application(admission: Admission, client: Client) -> web.Application:
    served = {_Resource(kind.group, kind.plural): kind for kind in admission.kinds}

    async def queues() -> list[Json]:
        # Not from the watch: one `kubectl apply` may create a queue, its child and a job.
        reply = await client.send(api.get(kinds.QUEUE.path()))
        if not (reply.ok or reply.status == 404):
            raise _UncheckedError("it cannot read the queues")
        return msgspec.json.decode(reply.body)["items"] if reply.ok else []

    async def namespace(request: _Request) -> Json | None:
        if not request.namespace:
            return None
        # A list, as the released role has no right to get one.
        query = urlencode({"fieldSelector": f"metadata.name={request.namespace}"})
        reply = await client.send(api.get(f"{kinds.NAMESPACE.path()}?{query}"))
        if not reply.ok:
            raise _UncheckedError("it cannot read the namespace")
        return next(iter(msgspec.json.decode(reply.body)["items"]), None)

    async def validate(request: _Request) -> Json:
        if request.resource not in served:
            return {}
        change = Change(served[request.resource], request.object, request.old_object)
        if not change.needs_queues:
            return {"warnings": admission.check(change, [])}
        return {"warnings": admission.check(change, await queues(), await namespace(request))}

    async def default(request: _Request) -> Json:
        if not (request.object and (kind := served.get(request.resource))):
            return {}
        home = await namespace(request) if kind == kinds.VOLCANO_GROUP else None
        return _patched(admission.defaults(kind, request.object, home))

    async def route(request: _Request) -> Json:
        edited = admission.routing.route(request.object) if request.object else Edited()
        if edited.shares and request.namespace:
            # If the quotas cannot be read, the scheduler still holds the pod to them.
            reply = await client.send(api.get(kinds.RESOURCE_QUOTA.path(request.namespace)))
            check_quotas(edited, msgspec.json.decode(reply.body)["items"] if reply.ok else ())
        return _patched(edited.patch)

    app = web.Application(client_max_size=_MAX_BYTES)
    for judge in (validate, default, route):
        app.router.add_post(f"/{judge.__name__}", partial(_answer, judge, False))
        app.router.add_post(f"/strict/{judge.__name__}", partial(_answer, judge, True))
    return app


def _patched(patch: list[Json]) -> Json:
    encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
    return {"patchType": "JSONPatch", "patch": encoded} if patch else {}


def _unchecked(why: str, strict: bool) -> Json:
    if strict:
        message = f"Gangline cannot check this: {why}"
        return {"allowed": False, "status": {"code": 503, "message": message}}
    return {"allowed": True, "warnings": [f"Gangline did not check this: {why}"]}


async def _answer(
    judge: Callable[[_Request], Awaitable[Json]], strict: bool, http: web.Request
) -> web.Response:
    try:
        request = wire.decode(await http.read(), _Review).request
    except InvalidError as error:
        return web.Response(status=400, text=f"not an AdmissionReview: {error}\n")
    try:
        verdict = {"allowed": True} | await judge(request)
    except InvalidError as error:
        verdict = {"allowed": False, "status": {"code": 403, "message": str(error)}}
    except _UncheckedError as error:
        verdict = _unchecked(str(error), strict)
    except Exception:
        log.exception("cannot review an object", resource=request.resource.resource)
        verdict = _unchecked("see its log", strict)
    head = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return web.json_response(head | {"response": {"uid": request.uid} | verdict})
