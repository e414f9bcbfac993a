"""/validate and /route, which take and give AdmissionReviews."""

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


def application(admission: Admission, client: Client) -> web.Application:
    served = {_Resource(kind.group, kind.plural): kind for kind in admission.kinds}

    async def validate(request: _Request) -> Json:
        if request.resource not in served:
            return {}
        change = Change(served[request.resource], request.object, request.old_object)
        queues = []
        if change.needs_queues:
            # Not from the watch: one `kubectl apply` may create a queue, its child and a job.
            reply = await client.send(api.get(kinds.QUEUE.path()))
            if reply.ok:
                queues = msgspec.json.decode(reply.body)["items"]
            elif reply.status != 404:
                return {"warnings": ["Gangline did not check this: it cannot read the queues"]}
        namespace = None
        if change.needs_queues and request.namespace:
            # A list, as the released role has no right to get one.
            query = urlencode({"fieldSelector": f"metadata.name={request.namespace}"})
            reply = await client.send(api.get(f"{kinds.NAMESPACE.path()}?{query}"))
            if not reply.ok:
                return {"warnings": ["Gangline did not check this: it cannot read the namespace"]}
            namespace = next(iter(msgspec.json.decode(reply.body)["items"]), None)
        return {"warnings": admission.check(change, queues, namespace)}

    async def route(request: _Request) -> Json:
        edited = admission.routing.route(request.object) if request.object else Edited()
        if edited.shares and request.namespace:
            # If the quotas cannot be read, the scheduler still holds the pod to them.
            reply = await client.send(api.get(kinds.RESOURCE_QUOTA.path(request.namespace)))
            check_quotas(edited, msgspec.json.decode(reply.body)["items"] if reply.ok else ())
        if not (patch := edited.patch):
            return {}
        encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
        return {"patchType": "JSONPatch", "patch": encoded}

    app = web.Application(client_max_size=_MAX_BYTES)
    app.add_routes(web.post(f"/{f.__name__}", partial(_answer, f)) for f in (validate, route))
    return app


async def _answer(judge: Callable[[_Request], Awaitable[Json]], http: web.Request) -> web.Response:
    try:
        request = wire.decode(await http.read(), _Review).request
    except InvalidError as error:
        return web.Response(status=400, text=f"not an AdmissionReview: {error}\n")
    try:
        verdict = {"allowed": True} | await judge(request)
    except InvalidError as error:
        verdict = {"allowed": False, "status": {"code": 403, "message": str(error)}}
    except Exception:
        # A bug of ours must not stop anyone's work.
        log.exception("cannot review an object", resource=request.resource.resource)
        verdict = {"allowed": True, "warnings": ["Gangline did not check this: see its log"]}
    head = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return web.json_response(head | {"response": {"uid": request.uid} | verdict})
