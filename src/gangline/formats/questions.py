"""Questions to the running scheduler, which are custom resources with the answer in their status.

The API server's RBAC decides who may create and read one. So a Question proves that its asker may
view its namespace, and a ClusterQuestion that they may view them all.
"""

import base64
import gzip
from enum import StrEnum

import msgspec

from gangline.formats import wire
from gangline.model.api import Json, Kind, Request

# The definition allows no other names, which bounds what is stored even while no scheduler runs.
NAMES = tuple(f"q{number}" for number in range(32))
LONGEST_ARGUMENTS = 4096
KEPT_SECONDS = 180.0  # if its asker does not delete it
_LARGEST_ANSWER = 1_000_000  # etcd takes 1.5 MiB for an object


class UnansweredError(Exception):
    """The scheduler gives no answer to a question that is valid."""


class State(StrEnum):
    NEW = ""
    ACCEPTED = "Accepted"
    ANSWERED = "Answered"
    INVALID = "Invalid"
    FAILED = "Failed"


class Spec(wire.Wire):
    about: str = ""
    arguments: str = "{}"  # JSON


class Status(wire.Wire):
    state: str = State.NEW
    message: str = ""
    answer: str = ""

    @property
    def is_final(self) -> bool:
        return self.state not in (State.NEW, State.ACCEPTED)


class Question(wire.Object):
    spec: Spec = Spec()
    status: Status = Status()


def manifest(kind: Kind, name: str, about: str, arguments: object) -> Json:
    spec = Spec(about, msgspec.json.encode(arguments).decode())
    return kind.typed(metadata={"name": name}, spec=spec)


def packed(answer: bytes) -> str:
    """Raises UnansweredError."""
    text = base64.b64encode(gzip.compress(answer, 6)).decode()
    if len(text) > _LARGEST_ANSWER:
        raise UnansweredError("the answer is too long for the API server; ask for less")
    return text


def unpacked(text: str) -> bytes:
    return gzip.decompress(base64.b64decode(text))


def status_patch(kind: Kind, meta: wire.Meta, status: Status) -> Request:
    """Names are used again, so the patch holds only for the question with this UID."""
    steps = [
        {"op": "test", "path": "/metadata/uid", "value": meta.uid},
        {"op": "add", "path": "/status", "value": status},
    ]
    path = kind.path(meta.namespace, meta.name, "status")
    return Request("PATCH", path, msgspec.json.encode(steps), "application/json-patch+json")
