"""What a reconciler asks for. Writes happen in order, and the first to fail ends the pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gangline.formats.wire import Meta
from gangline.model.api import Json, Kind


class Create(Struct, frozen=True):
    """A namesake with the same controller counts as success, so repeating one is harmless."""

    kind: Kind
    body: Json


class CreateEach(Struct, frozen=True):
    """Each is built when its turn comes, so that a huge job neither fills memory nor stalls."""

    creations: Iterator[Create]


class Ensure(Struct, frozen=True):
    """Create an object of a kind that is not watched, unless a live read finds it.

    The data is made only then, so a private key is never held in a write that could be shown.
    """

    kind: Kind
    body: Json
    data: Callable[[], Mapping[str, str]]


class Patch(Struct, frozen=True):
    """A merge patch. A guarded one fails if the object has changed since it was read."""

    kind: Kind
    target: Meta
    body: Json
    subresource: str = ""
    guarded: bool = False


class Delete(Struct, frozen=True):
    kind: Kind
    target: Meta
    propagation: str = "Background"


class Confirm(Struct, frozen=True):
    """Go on only if a live read finds the object gone or going. A watch may simply be late."""

    kind: Kind
    namespace: str
    name: str


class Note(Struct, frozen=True):
    """An Event on the reconciled object, and the name of a counter to raise with it."""

    reason: str
    message: str
    warning: bool = False
    counter: str = ""


class Optional(Struct, frozen=True):
    """An earlier release's role does not allow this write. The pass goes on if it is refused."""

    write: Create | Patch
    otherwise: str  # what the log then says that the user is missing


Single = Create | Ensure | Patch | Delete | Confirm | Note | Optional
Write = Single | CreateEach


class Outcome(Struct, frozen=True):
    writes: list[Write] = []
    again_at: float | None = None


class Precaution(Struct, frozen=True):
    """A patch that must land before a pod is evicted. It follows from a live read of its object."""

    kind: Kind
    key: str
    patch: Callable[[Any, float], Patch | None]


def singly(writes: Iterable[Write]) -> Iterator[Single]:
    for write in writes:
        yield from write.creations if isinstance(write, CreateEach) else (write,)


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> Json:
    """The merge patch that turns `old` into `new`."""
    patch: Json = dict.fromkeys(key for key in old if key not in new)
    for key, value in new.items():
        before = old.get(key)
        if value != before:
            nested = isinstance(value, dict) and isinstance(before, dict)
            patch[key] = difference(old[key], value) if nested else value
    return patch


def set_status(kind: Kind, target: Meta, old: Struct, new: Struct) -> list[Write]:
    """Guarded, because a status counts retries: one computed from a stale copy must not land."""
    if new == old:
        return []
    patch = difference(msgspec.to_builtins(old), msgspec.to_builtins(new))
    return [Patch(kind, target, {"status": patch}, "status", guarded=True)]
