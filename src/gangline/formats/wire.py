"""Pieces that many Kubernetes objects share, holding only the fields we read."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from gangline.model import quantity
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity
from gangline.model.selectors import NodeSelector, NodeTerm, Requirement, Selector, equal_to

T = TypeVar("T")

_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_NODE_OPERATORS = (*_LABEL_OPERATORS, "Gt", "Lt")


class Wire(Struct, rename="camel", frozen=True, omit_defaults=True, gc=False):
    """Base of every struct that mirrors a piece of API JSON."""


class Owner(Wire):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Meta(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Object(Wire):
    metadata: Meta


class LabelSelector(Wire):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def read(self, field: str) -> Selector:
        _check(self.match_expressions, _LABEL_OPERATORS, f"{field}.matchExpressions")
        return equal_to(self.match_labels) + self.match_expressions


class NodeSelectorTerm(Wire):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def read(self, field: str) -> NodeTerm:
        _check(self.match_expressions, _NODE_OPERATORS, f"{field}.matchExpressions")
        _check(self.match_fields, ("In", "NotIn"), f"{field}.matchFields")
        if any(requirement.key != "metadata.name" for requirement in self.match_fields):
            raise InvalidError(f"{field}.matchFields", "the only field is metadata.name")
        return NodeTerm(self.match_expressions, self.match_fields)


class NodeSelectorTerms(Wire):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def read(self, field: str) -> NodeSelector:
        return tuple(
            term.read(f"{field}.nodeSelectorTerms[{i}]")
            for i, term in enumerate(self.node_selector_terms)
        )


def _check(requirements: Selector, operators: tuple[str, ...], field: str) -> None:
    for i, requirement in enumerate(requirements):
        if requirement.operator not in operators:
            problem = f"{requirement.operator!r} is not one of {', '.join(operators)}"
            raise InvalidError(f"{field}[{i}].operator", problem)


@cache
def _decoder(wire: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(wire)


def decode(body: Raw | bytes, wire: type[T]) -> T:
    """JSON to a wire struct. Raises InvalidError, naming the field."""
    try:
        decoded: T = _decoder(wire).decode(body)
    except msgspec.DecodeError as error:
        problem, _, field = str(error).partition(" - at `$")
        raise InvalidError(field.strip(".`"), problem.replace("`", "")) from None
    return decoded


def resources(quantities: Mapping[str, Quantity], field: str) -> dict[str, int]:
    """A resource list in the ledger's units. Raises InvalidError."""
    amounts = {}
    for name, value in quantities.items():
        try:
            amounts[name] = quantity.amount(name, value)
        except ValueError as error:
            raise InvalidError(f"{field}[{name}]", str(error)) from None
    return amounts


def seconds(moment: datetime | None) -> float:
    """Unix time, or 0 when absent. A time with no zone is UTC, on any machine."""
    if moment is None:
        return 0.0
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def timestamp(now: float) -> str:
    return datetime.fromtimestamp(int(now), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
