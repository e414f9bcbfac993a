"""A reconciler's writes as requests, and what their replies mean."""

import base64

import msgspec
from msgspec import Struct

from gangline.controllers.writes import Confirm, Create, Delete, Ensure, Note, Patch
from gangline.formats import kinds, wire
from gangline.formats.wire import Meta
from gangline.model import api
from gangline.model.api import Json, Kind, Reply
from gangline.model.errors import InvalidError
from gangline.scheduler.tasks import Task

Act = Create | Ensure | Patch | Delete | Confirm


class Result(Struct, frozen=True):
    """`version` is what the watch must reach to show the write. A quiet failure has no note."""

    ok: bool
    version: int = 0
    note: Note | None = None
    forbidden: bool = False


def version_of(meta: Meta) -> int:
    return int(meta.resource_version) if meta.resource_version.isdecimal() else 0


def carry_out(act: Act) -> Task[Result]:
    match act:
        case Create():
            return _create(act.kind, act.body)
        case Ensure():
            return _ensure(act)
        case Patch():
            return _patch(act)
        case Delete():
            return _delete(act)
        case Confirm():
            return _confirm(act)


def _meta(reply: Reply) -> Meta:
    try:
        return wire.decode(reply.body, wire.Object).metadata
    except InvalidError:
        return Meta()


def _failure(verb: str, kind: Kind, name: str, reply: Reply) -> Result:
    # A 500 may last, as when an admission webhook is down, so the user hears of it.
    if reply.status == 409 or (reply.transient and reply.status != 500):
        return Result(False)
    message = f"cannot {verb} {kind.name} {name}: {reply.message}"
    if reply.status == 404 and verb == "create" and kind.optional:
        message += f"; is the CRD {kind} installed?"
    note = Note(f"Failed{verb.title()}", message, warning=True)
    return Result(False, note=note, forbidden=reply.status == 403)


def _path(kind: Kind, body: Json) -> str:
    return kind.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])


def _claim(kind: Kind, body: Json, found: Reply) -> Result:
    """A namesake will do only if it has the controller that we would have given it."""
    name = body["metadata"]["name"]
    if not found.ok:
        return Result(False) if found.status == 404 else _failure("get", kind, name, found)
    meta, wanted = _meta(found), next(iter(body["metadata"].get("ownerReferences", ())), None)
    if wanted is None or (meta.controller and meta.controller.uid == wanted["uid"]):
        return Result(True, version_of(meta))
    message = f"{kind.name} {name} already exists, and not for this {wanted['kind']}"
    return Result(False, note=Note("ErrResourceExists", message, warning=True))


def _create(kind: Kind, body: Json) -> Task[Result]:
    reply: Reply = yield api.post(kind.path(body["metadata"].get("namespace", "")), body)
    if reply.status == 409:
        return _claim(kind, body, (yield api.get(_path(kind, body))))
    if not reply.ok:
        if kind == kinds.SECRET:
            # An admission policy may quote the object that it refuses.
            reply = Reply(reply.status, f"the API server answered {reply.status}".encode())
        return _failure("create", kind, body["metadata"]["name"], reply)
    return Result(True, version_of(_meta(reply)))


def _ensure(act: Ensure) -> Task[Result]:
    found: Reply = yield api.get(_path(act.kind, act.body))
    if found.status == 404:
        data = {key: base64.b64encode(text.encode()).decode() for key, text in act.data().items()}
        result = yield from _create(act.kind, act.body | {"data": data})
    else:
        result = _claim(act.kind, act.body, found)
    return msgspec.structs.replace(result, version=0)


def _patch(act: Patch) -> Task[Result]:
    target = act.target
    guard = {"resourceVersion": target.resource_version} if act.guarded else {"uid": target.uid}
    body = act.body | {"metadata": act.body.get("metadata", {}) | guard}
    reply: Reply = yield api.patch(
        act.kind.path(target.namespace, target.name, act.subresource), body
    )
    if reply.ok:
        return Result(True, version_of(_meta(reply)))
    replaced = reply.status == 404 or "metadata.uid" in reply.message
    return Result(False) if replaced else _failure("update", act.kind, target.name, reply)


def _delete(act: Delete) -> Task[Result]:
    path = act.kind.path(act.target.namespace, act.target.name)
    reply: Reply = yield api.delete(path, act.target.uid, propagationPolicy=act.propagation)
    if reply.ok or reply.status in (404, 409):
        return Result(True, version_of(_meta(reply)))
    return _failure("delete", act.kind, act.target.name, reply)


def is_gone(kind: Kind, meta: Meta) -> Task[bool]:
    """Whether a live read shows that the object was deleted, or replaced by a namesake."""
    reply: Reply = yield api.get(kind.path(meta.namespace, meta.name))
    if not reply.ok:
        return reply.status == 404
    live = _meta(reply)
    return live.uid != meta.uid or live.deletion_timestamp is not None


def _confirm(act: Confirm) -> Task[Result]:
    reply: Reply = yield api.get(act.kind.path(act.namespace, act.name))
    if reply.ok or reply.status == 404:
        return Result(not reply.ok or _meta(reply).deletion_timestamp is not None)
    return _failure("get", act.kind, act.name, reply)
