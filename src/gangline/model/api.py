"""What passes between the pure core and whatever stands in for the API server."""

from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import Any

import msgspec
from msgspec import Raw, Struct

Json = dict[str, Any]

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

# Seconds after it is sent during which a write may still land. The client tells the server so.
WRITE_TIMEOUT = 15.0


class Kind(Struct, frozen=True, cache_hash=True):
    """A type of API object. An optional kind that is not served counts as empty."""

    name: str
    api_version: str
    plural: str
    namespaced: bool = True
    optional: bool = False
    # Every version that we read, newest first, if there are several. Discovery picks one.
    versions: tuple[str, ...] = ()
    # An earlier release's role lacks it, so a list that is forbidden also counts as empty.
    deniable: bool = False

    @property
    def api_versions(self) -> list[str]:
        return [f"{self.group}/{version}" for version in self.versions] or [self.api_version]

    def at(self, api_version: str) -> "Kind":
        """This returns the kind in another version, to build paths with."""
        return msgspec.structs.replace(self, api_version=api_version)

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        path = f"/apis/{self.api_version}" if self.group else f"/api/{self.api_version}"
        if namespace and self.namespaced:
            path += f"/namespaces/{namespace}"
        return "/".join(filter(None, (path, self.plural, name, subresource)))

    def path_of(self, key: str, subresource: str = "") -> str:
        """The path of the object whose key is namespace/name, or only a name."""
        namespace, _, name = key.rpartition("/")
        return self.path(namespace, name, subresource)

    def typed(self, **fields: Any) -> Json:
        """An object of this kind, or a reference to one, with these fields."""
        return {"apiVersion": self.api_version, "kind": self.name, **fields}


class Change(Enum):
    """What a list or a watch reports. A list is LIST_STARTED, a PUT per item, LIST_FINISHED."""

    LIST_STARTED = auto()
    PUT = auto()
    DELETED = auto()
    LIST_FINISHED = auto()


class Listing(Struct, rename="camel", frozen=True, omit_defaults=True):
    """LIST_STARTED comes with this, or with nothing if the kind is not served."""

    metadata: dict[str, str] = {}  # the list's own
    api_version: str = ""  # of the objects that follow, if the kind has several
    forbidden: bool = False

    @staticmethod
    def of(body: Raw | bytes) -> "Listing":
        return msgspec.json.decode(body, type=Listing) if body else Listing()


# Receives each change with the object's JSON. LIST_FINISHED comes with nothing.
# The JSON may point into a large buffer, so a sink copies what it keeps.
Sink = Callable[[Kind, Change, Raw], None]


class Lane(IntEnum):
    """Which requests go first when there are more than can be in flight."""

    BIND = 0
    OBJECT = 1
    STATUS = 2
    EVENT = 3


class Request(Struct, frozen=True, gc=False):
    method: str
    path: str
    body: bytes = b""
    content_type: str = JSON


class Reply(Struct, frozen=True, gc=False):
    """Status 0 means that no answer came: a write may still have landed, or may land later."""

    status: int
    body: bytes = b""
    retry_after: float = 0.0

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def refused_by_budget(self) -> bool:
        """Whether a PodDisruptionBudget refused an eviction. Overload is answered with 429 too."""
        return b"DisruptionBudget" in self.body

    @property
    def uid_mismatch(self) -> bool:
        """Whether the object is gone, and a namesake has replaced it."""
        return self.status == 409 and b"UID" in self.body

    @property
    def message(self) -> str:
        """The server's own words. Overload and unknown paths are answered in plain text."""
        try:
            return str(msgspec.json.decode(self.body)["message"])
        except (msgspec.DecodeError, KeyError, TypeError):
            return self.body[:500].decode(errors="replace").strip()


def may_yet_land(request: Request, reply: Reply) -> bool:
    """The server answers 409 for any failure to store a Binding, even a lost link to etcd."""
    status = reply.status
    return status == 0 or status >= 500 or (status == 409 and request.path.endswith("/binding"))


def get(path: str) -> Request:
    return Request("GET", path)


def post(path: str, body: object) -> Request:
    return Request("POST", path, msgspec.json.encode(body))


def put(path: str, body: object) -> Request:
    return Request("PUT", path, msgspec.json.encode(body))


def patch(path: str, body: object, content_type: str = MERGE_PATCH) -> Request:
    return Request("PATCH", path, msgspec.json.encode(body), content_type)


def delete(path: str, uid: str, **options: object) -> Request:
    """Delete the object with this UID, never a namesake that has replaced it."""
    body = {"preconditions": {"uid": uid}, "propagationPolicy": "Background", **options}
    return Request("DELETE", path, msgspec.json.encode(body))
