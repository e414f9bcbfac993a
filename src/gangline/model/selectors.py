"""Label selectors, node selectors, taints and tolerations."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

Labels = Mapping[str, str]

_INTEGER = re.compile(r"[+-]?\d{1,19}", re.ASCII)


class Requirement(Struct, frozen=True, gc=False):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, value: str | None) -> bool:
        """Whether a label's value (None when absent) meets this requirement."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or len(self.values) != 1:
            return False
        if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0])):
            return False
        difference = int(value) - int(self.values[0])
        return difference > 0 if self.operator == "Gt" else difference < 0

    def __str__(self) -> str:
        if self.operator == "In" and len(self.values) == 1:
            return f"{self.key}={self.values[0]}"
        values = f" ({', '.join(self.values)})" if self.values else ""
        return f"{self.key} {self.operator}{values}"


# All of its requirements must hold, so the empty selector matches everything.
Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Labels) -> bool:
    return all(requirement.holds(labels.get(requirement.key)) for requirement in selector)


def equal_to(labels: Labels) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def describe(selector: Selector) -> str:
    return ", ".join(map(str, selector)) or "everything"


class NodeTerm(Struct, frozen=True, gc=False):
    """Requirements on a node's labels and on its name. A term with neither matches no node."""

    labels: Selector = ()
    names: Selector = ()

    def matches(self, name: str, labels: Labels) -> bool:
        return (
            bool(self.labels or self.names)
            and matches(self.labels, labels)
            and all(requirement.holds(name) for requirement in self.names)
        )


# Any one of its terms must match.
NodeSelector = tuple[NodeTerm, ...]


BARRING = ("NoSchedule", "NoExecute")  # the effects of the taints that keep pods away


class Taint(Struct, frozen=True, gc=False):
    key: str
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def accepts(self, value: str) -> bool:
        if self.operator in ("Gt", "Lt"):
            comparable = _is_decimal(value) and _is_decimal(self.value)
            return comparable and Requirement(self.key, self.operator, (self.value,)).holds(value)
        return self.operator == "Exists" or self.value == value


def _is_decimal(text: str) -> bool:
    """A toleration compares only 64-bit integers that have no plus sign or leading zero."""
    return (
        bool(_INTEGER.fullmatch(text)) and str(int(text)) == text and -(2**63) <= int(text) < 2**63
    )


def tolerated(taint: Taint, tolerations: Iterable[Toleration]) -> bool:
    return any(
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and toleration.accepts(taint.value)
        for toleration in tolerations
    )
