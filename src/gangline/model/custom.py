"""An admin's own policies in Python, as the scheduler holds them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

Pairs = tuple[tuple[str, str], ...]
Hook = Literal["filter", "score", "order"]

RETRY_SECONDS = 60.0  # a policy that has failed is asked again after this long


class Marks(Struct, frozen=True, gc=False):
    """An object has these of the labels and annotations that policies read."""

    labels: Pairs = ()
    annotations: Pairs = ()


class Keys(Struct, frozen=True):
    """These are the keys of the labels and annotations that are read."""

    labels: frozenset[str] = frozenset()
    annotations: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.labels or self.annotations)

    def __or__(self, other: "Keys") -> "Keys":
        return Keys(self.labels | other.labels, self.annotations | other.annotations)

    def pick(self, labels: Mapping[str, str], annotations: Mapping[str, str]) -> Marks | None:
        found = _picked(self.labels, labels), _picked(self.annotations, annotations)
        return Marks(*found) if any(found) else None

    def narrow(self, marks: Marks | None) -> Marks | None:
        return marks and self.pick(dict(marks.labels), dict(marks.annotations))


def _picked(keys: Iterable[str], values: Mapping[str, str]) -> Pairs:
    return tuple(sorted([(key, values[key]) for key in keys if key in values]))


class Failure(Struct, frozen=True, gc=False):
    """This stands for the answer of a call that raised, returned rubbish or took too long."""

    text: str


class Code(Protocol):
    """This is a policy's code behind a guard, so that calling it is safe."""

    keys: Keys
    hooks: Collection[Hook]
    failures: Mapping[Hook, int]

    def ask(self, hook: Hook, calls: Sequence[tuple[object, ...]]) -> list[Any]:
        """This returns a valid answer, or a Failure, for each call's arguments."""

    def problems(self) -> list[str]:
        """This says what has gone wrong so far, in sentences."""


class CustomPolicy(Struct, frozen=True, kw_only=True):
    name: str
    weight: int = 1  # of its score
    ignorable: bool = False  # a filter that fails lets the pod pass
    arguments: Mapping[str, Any] = {}
    code: Code | None = None  # set once it is loaded
