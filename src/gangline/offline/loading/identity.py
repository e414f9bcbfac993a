"""An object's kind, name, UID and age, as the API server would assign them."""

import hashlib
import uuid
from typing import Any

from gangline.controllers.parts import reference
from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.formats.versions import upgraded
from gangline.formats.wire import Meta, Wire, timestamp
from gangline.model.api import Json, Kind

# Kind, namespace and name.
Key = tuple[Kind, str, str]

_KINDS = {
    (version, kind.name): kind
    for kind in vars(kinds).values()
    if isinstance(kind, Kind)
    for version in kind.api_versions
}


class _Typed(Wire):
    api_version: str = ""
    kind: str = ""


class _NewMeta(Meta):
    generate_name: str = ""


class _New(Wire):
    metadata: _NewMeta = _NewMeta()


def kind_of(document: Document) -> Kind | None:
    """None for a kind, or a version of one, that we do not read. Raises InvalidError."""
    typed = document.read(_Typed)
    if not typed.kind and not document.body.keys().isdisjoint(("actions", "tiers")):
        raise document.error("", "is a scheduler configuration: give it as --scheduler-conf")
    if not (typed.api_version and typed.kind):
        raise document.error("kind" if typed.api_version else "apiVersion", "is required")
    return _KINDS.get((typed.api_version, typed.kind))


def in_our_version(document: Document, kind: Kind) -> Document:
    version = document.body["apiVersion"]
    if version == kind.api_version:
        return document
    return changed(document, **upgraded(kind, version, document.body))


def wanted_key(document: Document, kind: Kind) -> tuple[Key, bool]:
    """The key that an object asks for, and whether its name is only a prefix."""
    meta = document.read(_New).metadata
    if not (meta.name or meta.generate_name):
        raise document.error("metadata.name", "is required, or else generateName")
    namespace = (meta.namespace or "default") if kind.namespaced else ""
    return (kind, namespace, meta.name or meta.generate_name), not meta.name


def identified(document: Document, key: Key, now: float) -> Document:
    _, namespace, name = key
    meta = document.body["metadata"] | {"name": name, "namespace": namespace}
    if not namespace:
        del meta["namespace"]
    meta["uid"] = meta.get("uid") or uid(key)
    if "creationTimestamp" not in meta:
        meta["creationTimestamp"] = timestamp(now)
    meta.setdefault("resourceVersion", "1")
    return changed(document, metadata=meta)


def uid(key: Key) -> str:
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


def changed(document: Document, **fields: object) -> Document:
    return Document(document.source, document.place, document.body | fields, document.stored)


def merged(old: Any, patch: Any) -> Any:
    """A JSON merge patch, applied."""
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


def child(parent: Document, kind: Kind, metadata: Json, spec: Json) -> Document:
    """An object that a controller makes for `parent`. Errors in it point to the parent."""
    metadata = metadata | {"namespace": parent.body["metadata"]["namespace"]}
    body = kind.typed(metadata=metadata, spec=spec)
    return Document(parent.source, f"{parent.place} ({parent.title})".lstrip(), body)


def from_template(template: Json, name: str, labels: dict[str, str]) -> Json:
    """The metadata of an object made from a template, with its controller's labels added."""
    meta = template.get("metadata", {})
    return {
        "name": name,
        "labels": meta.get("labels", {}) | labels,
        "annotations": meta.get("annotations", {}),
    }


def owned_by(kind: Kind, name: str, uid: str) -> Json:
    return {"ownerReferences": [reference(kind, Meta(name, uid=uid))]}
