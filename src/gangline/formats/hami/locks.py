"""Node locks. The kubelet does not tell a device plugin which pod it is starting: the lock does."""

import re
from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from gangline.formats.hami.protocol import LOCKS, Lock
from gangline.formats.kinds import NODE
from gangline.formats.wire import seconds, timestamp
from gangline.model.api import Request, patch

_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


class Holder(Struct, frozen=True, gc=False):
    # None when the value cannot be read.
    since: float | None
    namespace: str = ""
    name: str = ""


def locks_in(annotations: Mapping[str, str]) -> dict[str, str] | None:
    return {lock.key: annotations[lock.key] for lock in LOCKS if lock.key in annotations} or None


def read_lock(value: str) -> Holder:
    moment, *pod = value.split(",")
    try:
        since = seconds(datetime.fromisoformat(moment))
    except (ValueError, OverflowError):
        return Holder(None)
    # The names go into the path of a request.
    valid = len(pod) in (0, 2) and all(map(_NAME.fullmatch, pod))
    return Holder(since, *pod) if valid else Holder(None)


def lock_value(lock: Lock, namespace: str, name: str, now: float) -> str:
    return f"{timestamp(now)},{namespace},{name}" if lock.names_pod else timestamp(now)


def swap(lock: Lock, node: str, resource_version: str, value: str | None) -> Request:
    """Set or clear a lock, only if the node is still as it was read."""
    metadata = {"resourceVersion": resource_version, "annotations": {lock.key: value}}
    return patch(NODE.path(name=node), {"metadata": metadata})
