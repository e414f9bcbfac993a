"""Pieces that many Kubernetes objects share, holding only the fields we read."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar, dataclass_transform

import msgspec
from msgspec import Raw, Struct

from gangline.model import quantity
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity
from gangline.model.selectors import NodeSelector, NodeTerm, Requirement, Selector, equal_to

T = TypeVar("T")

_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(rf"(\d{{1,9}}(?:\.\d{{0,9}})?)({'|'.join(_SECONDS)})", re.ASCII)
_DAYS = re.compile(r"(\d{1,5}(?:\.\d{1,9})?)d(.*)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)
_NODE_OPERATORS = (*_LABEL_OPERATORS, "Gt", "Lt")


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Wire(Struct, rename="camel", frozen=True, omit_defaults=True, gc=False):
    """Base of every struct that mirrors a piece of API JSON."""


def read_later_as(wire: type) -> msgspec.Meta:
    """Marks JSON that is decoded in a second step, so that a snapshot keeps those fields.

    Its reader refuses unknown fields, so a snapshot keeps their names as well.
    """
    return msgspec.Meta(extra={"wire": wire})


class Owner(Wire):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False

    @property
    def key(self) -> str:
        return f"{self.name}/{self.kind}.{self.api_version.rpartition('/')[0]}"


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


class PhaseStatus(Wire):
    """A status of which only the phase is read."""

    phase: str = ""


class Condition(Wire):
    """A reader that needs more fields adds them, since a snapshot keeps every field named."""

    type: str = ""
    status: str = ""


class ExplainedCondition(Condition):
    reason: str = ""
    message: str = ""


class Named(Wire):
    name: str = ""


class Requirements(Wire):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    claims: tuple[Named, ...] = ()


class Container(Wire):
    name: str = ""
    resources: Requirements = Requirements()
    restart_policy: str = ""

    @property
    def is_sidecar(self) -> bool:
        return self.restart_policy == "Always"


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


_decoders: dict[type, msgspec.json.Decoder[Any]] = {}


def decode(body: Raw | bytes, wire: type[T], at: str = "") -> T:
    """JSON to a wire struct. Raises InvalidError, naming the field as a part of the field `at`."""
    decoder = _decoders.get(wire) or _decoders.setdefault(wire, msgspec.json.Decoder(wire))
    try:
        decoded: T = decoder.decode(body)
    except msgspec.DecodeError as error:
        problem, _, field = str(error).partition(" - at `$")
        field = f"{at}.{field.strip('.`')}".strip(".")
        raise InvalidError(field, problem.replace("`", "")) from None
    return decoded


def listed_resources(text: str, flag: str) -> dict[str, str]:
    """This reads a flag such as cpu=2,memory=1Gi. Raises InvalidError."""
    amounts = {}
    for pair in filter(None, text.split(",")):
        name, _, amount = map(str.strip, pair.partition("="))
        if not (name and amount):
            raise InvalidError(flag, f"{pair[:80]!r} is not like cpu=2")
        amounts[name] = amount
    resources(amounts, flag)
    return amounts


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


def moment(text: str, field: str) -> float:
    """This is the Unix time of an RFC 3339 text. Raises InvalidError."""
    try:
        return seconds(msgspec.convert(text, datetime))
    except msgspec.ValidationError:
        problem = f"{text[:80]!r} is not a time such as 2026-01-05T10:00:00Z"
        raise InvalidError(field, problem) from None


def timestamp(now: float) -> str:
    return datetime.fromtimestamp(int(now), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def duration(text: str, field: str) -> float:
    """The seconds in a duration such as 90s or 1h30m. Raises InvalidError."""
    spans = _SPAN.findall(text)
    if text != "0" and (not spans or "".join(map("".join, spans)) != text):
        raise InvalidError(field, f"{text[:80]!r} is not a duration such as 90s or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in spans)


def run_time(text: str, field: str) -> float:
    """This also reads days, as in 3d, and Slurm's 48:00:00 and 2-00:00:00. Raises InvalidError."""
    if clock := _CLOCK.fullmatch(text := text.strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((24 * days + hours) * 60 + minutes) * 60 + seconds)
    try:
        if found := _DAYS.fullmatch(text):
            return 86400 * float(found[1]) + duration(found[2] or "0", field)
        return duration(text, field)
    except InvalidError:
        forms = "90m, 3d, 48:00:00 or 2-00:00:00"
        raise InvalidError(field, f"{text[:80]!r} is not a duration such as {forms}") from None


def is_true(text: str) -> bool:
    """The spellings that Go programs take for true."""
    return text in ("1", "t", "T", "true", "True", "TRUE")


class _Identity(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class _Identified(Wire):
    metadata: _Identity


def identify(body: Raw | bytes) -> Meta:
    """The metadata of an object that may be malformed, or at least what names it."""
    try:
        return decode(body, Object).metadata
    except InvalidError:
        return Meta(*msgspec.structs.astuple(decode(body, _Identified).metadata))


def json_annotation(annotations: Mapping[str, str], key: str, shape: type[T]) -> T:
    """An absent annotation reads as an empty object. Raises InvalidError."""
    try:
        return msgspec.json.decode(annotations.get(key, "").strip() or "{}", type=shape)
    except msgspec.DecodeError as error:
        raise InvalidError(f"metadata.annotations[{key}]", str(error)) from None
