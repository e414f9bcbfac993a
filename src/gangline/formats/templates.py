"""Pod templates inside jobs. They pass through as JSON; only what we check or count is typed."""

import re
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from gangline.formats import wire
from gangline.formats.wire import Wire
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity

T = TypeVar("T")

# A job's host list must fit in one ConfigMap, and a typo must not flood the API server.
MAX_PODS = 20_000

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class Container(wire.Container):
    image: str = ""
    env: tuple[Json, ...] = ()
    ports: tuple[Json, ...] = ()
    volume_mounts: tuple[Json, ...] = ()


class _Dns(Wire):
    searches: tuple[str, ...] = ()


class PodSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: dict[str, Quantity] = {}
    priority_class_name: str = ""
    scheduler_name: str = ""
    restart_policy: str = ""
    hostname: str = ""
    subdomain: str = ""
    volumes: tuple[Json, ...] = ()
    dns_config: _Dns = _Dns()

    def total(self, side: Literal["requests", "limits"]) -> dict[str, int]:
        """The most that the pod uses at any moment of its life."""
        running: dict[str, int] = {}
        peak: dict[str, int] = {}
        for container in (*self.init_containers, *self.containers):
            moment = dict(running)
            quantity.add(moment, wire.resources(getattr(container.resources, side), side))
            peak |= {name: units for name, units in moment.items() if units > peak.get(name, 0)}
            if container.is_sidecar or container in self.containers:
                running = moment
        quantity.add(peak, wire.resources(self.overhead, "overhead"))
        return peak


class _TemplateMeta(Wire):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Template(Wire):
    metadata: _TemplateMeta = _TemplateMeta()
    spec: PodSpec = PodSpec()


class Role(Struct, frozen=True):
    """Like pods with an index each: a Volcano task, or an MPIJob's launcher or workers."""

    name: str
    replicas: int
    minimum: int
    template: Json
    pod: PodSpec


def convert(value: Any, into: type[T], field: str) -> T:
    """Plain JSON to a wire struct. Raises InvalidError, naming the field from the object's root."""
    return wire.decode(msgspec.json.encode(_without_nulls(value)), into, field)


def _without_nulls(value: Any) -> Any:
    # The API server drops them, but a manifest read from a file still has them.
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def require(holds: object, field: str, problem: str) -> None:
    if not holds:
        raise InvalidError(field, problem)


def whole_number(text: str) -> int | None:
    """One that is small enough for the API's 32 bits, or None."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def is_dns_label(name: str) -> bool:
    return _DNS_LABEL.fullmatch(name) is not None


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def read_template(template: Json, field: str) -> PodSpec:
    """Refuse what a job's CRD lets through but no pod could be made from. Raises InvalidError."""
    spec = convert(template, _Template, field).spec
    require(spec.containers, f"{field}.spec.containers", "needs at least one container")
    wire.resources(spec.overhead, f"{field}.spec.overhead")
    names: set[str] = set()
    for key, group in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for i, container in enumerate(group):
            at = f"{field}.spec.{key}[{i}]"
            name = container.name
            require(is_dns_label(name), f"{at}.name", f"{name!r} is not a DNS label")
            require(name not in names, f"{at}.name", f"{name!r} is used twice")
            require(container.image, f"{at}.image", "is required")
            names.add(name)
            _check_resources(container.resources, f"{at}.resources")
    return spec


def _check_resources(resources: wire.Requirements, field: str) -> None:
    for side, quantities in (("requests", resources.requests), ("limits", resources.limits)):
        wire.resources(quantities, f"{field}.{side}")
        for name, value in quantities.items():
            whole = not is_extended(name) or quantity.amount(quantity.CPU, value) % 1000 == 0
            large = quantity.amount(quantity.CPU, value) == quantity.LARGEST
            require(whole or large, f"{field}.{side}[{name}]", f"{value} is not a whole number")
    for name in resources.requests.keys() & resources.limits.keys():
        within = quantity.parse(resources.requests[name]) <= quantity.parse(resources.limits[name])
        require(within, f"{field}.requests[{name}]", "is above the limit")
