"""The snapshot file: what the scheduler read from a cluster at one time."""

import re
from collections.abc import Iterable, Iterator, Set
from datetime import datetime
from typing import Any

import msgspec

from gangline.formats import wire
from gangline.formats.carried import Configuration
from gangline.formats.documents import Document, objects_in
from gangline.formats.marks import MARKED
from gangline.formats.redaction import redact
from gangline.formats.sources import Source
from gangline.model.api import Json

_GROUP, _KIND = "gangline.io", "Snapshot"
_VERSION = 1


class _Snapshot(wire.Wire):
    time: datetime
    items: list[Any]
    configuration: Configuration = Configuration()


def item(source: Source, body: bytes | msgspec.Raw, annotations: Set[str] = frozenset()) -> bytes:
    """An object from a list, as a snapshot holds it. Policies in Python read `annotations`."""
    whole = msgspec.json.decode(body)
    kept = redact(whole, source.wire)
    if annotations and source.model in MARKED:
        for key, value in (whole["metadata"].get("annotations") or {}).items():
            if key in annotations:
                kept["metadata"]["annotations"][key] = value
    return msgspec.json.encode(source.kind.typed() | kept)


def write(items: Iterable[bytes], now: float, configuration: Configuration | None = None) -> bytes:
    """JSON with an object on each line, for grep and diff."""
    head: Json = {"apiVersion": f"{_GROUP}/v{_VERSION}", "kind": _KIND, "time": wire.timestamp(now)}
    head |= {"configuration": configuration} if configuration else {}
    return b'%b,"items":[\n%b\n]}\n' % (msgspec.json.encode(head)[:-1], b",\n".join(items))


def is_snapshot(document: Document) -> bool:
    body = document.body
    return body.get("kind") == _KIND and str(body.get("apiVersion")).startswith(f"{_GROUP}/")


def read(document: Document) -> tuple[float, Iterator[Document], Configuration]:
    """Its time, objects and configuration. Raises InvalidError."""
    version = document.body["apiVersion"].partition("/")[2]
    if version != f"v{_VERSION}":
        number = re.match(r"v([0-9]{1,9})", version)
        newer = number and int(number[1]) > _VERSION
        problem = f"version {version[:80]} is {'newer than' if newer else 'not'} v{_VERSION}"
        advice = ": upgrade Gangline" if newer else ""
        raise document.error("apiVersion", f"{problem}, which this Gangline reads{advice}")
    snapshot = document.read(_Snapshot)
    inside = objects_in(document.source, document.place, {"kind": "List", "items": snapshot.items})
    stored = (Document(each.source, each.place, each.body, stored=True) for each in inside)
    return wire.seconds(snapshot.time), stored, snapshot.configuration
