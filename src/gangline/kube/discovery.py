"""Asks the API server which version of a kind it serves.

Trying each version's path would not do: where the role lacks the kind, the answer is 403 even for
a version that is not served. Every account may read discovery.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from gangline.kube.client import Client, ReplyError
from gangline.model.api import Kind, Reply, get

T = TypeVar("T")


class _Version(Struct, rename="camel"):
    group_version: str


class _Group(Struct):
    versions: list[_Version]


class _Resource(Struct):
    name: str


class _Resources(Struct):
    resources: list[_Resource]


async def newest_served(client: Client, kind: Kind) -> str:
    """This returns an `apiVersion`. It raises ReplyError, with 404 if none of ours is served."""
    group = await _read(client, f"/apis/{kind.group}", _Group)
    served = {each.group_version for each in group.versions}
    for api_version in filter(served.__contains__, kind.api_versions):
        listed = await _read(client, f"/apis/{api_version}", _Resources)
        if _Resource(kind.plural) in listed.resources:
            return api_version
    raise ReplyError(Reply(404, f"no version of {kind} that we read is served".encode()))


async def _read(client: Client, path: str, wire: type[T]) -> T:
    reply = await client.send(get(path))
    if not reply.ok:
        raise ReplyError(reply)
    try:
        return msgspec.json.decode(reply.body, type=wire)
    except msgspec.DecodeError as error:
        raise ReplyError(Reply(0, f"{path}: {error}".encode())) from None
