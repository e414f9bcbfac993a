"""What a device costs its node: as a slice states it, and as a pod's status records it."""

from collections.abc import Iterator, Mapping

from gangline.formats import kinds, wire
from gangline.formats.wire import Wire
from gangline.model import api
from gangline.model.api import Json, Request
from gangline.model.devices import ClaimCost, NodeCost, nanos
from gangline.model.errors import InvalidError
from gangline.model.pods import Pod
from gangline.model.quantity import Quantity, Resources, spell


class OldMapping(Wire):
    """This is the form of 1.36."""

    capacity_key: str = ""
    allocation_multiplier: Quantity = 1


class _Mapping(Wire):
    capacity_key: str = ""
    capacity_multiplier: Quantity = 1
    device_multiplier: Quantity = 1


class _Overhead(Wire):
    per_pod: Quantity = 0
    per_container: Quantity = 0


class Cost(Wire):
    mapping: _Mapping | None = None
    overhead: _Overhead = _Overhead()


def read(old: Mapping[str, OldMapping], new: Mapping[str, Cost], field: str) -> Iterator[NodeCost]:
    """Raises InvalidError."""
    for name, each in old.items():
        (multiplier,) = _amounts(
            f"{field}.nodeAllocatableResourceMappings", name, each.allocation_multiplier
        )
        yield NodeCost(name, each.capacity_key, multiplier, as_map=True)
    for name, cost in new.items():
        mapping, overhead = cost.mapping or _Mapping(device_multiplier=0), cost.overhead
        by = mapping.capacity_multiplier if mapping.capacity_key else mapping.device_multiplier
        stated = by, overhead.per_pod, overhead.per_container
        multiplier, per_pod, per_container = _amounts(
            f"{field}.nodeAllocatableResources", name, *stated
        )
        yield NodeCost(name, mapping.capacity_key, multiplier, per_pod, per_container)


def _amounts(field: str, resource: str, *values: Quantity) -> list[int]:
    if "/" in resource:
        raise InvalidError(f"{field}[{resource}]", "must not be an extended resource")
    for value in values:
        wire.resources({resource: value}, field)
    return [nanos(value) for value in values]


def record(pod: Pod, costs: tuple[ClaimCost, ...]) -> Request:
    """The kubelet and other schedulers learn the cost from this. With no costs it is cleared."""
    status = {"nodeAllocatableResourceClaimStatuses": list(map(_entry, costs)) or None}
    body = {"metadata": {"uid": pod.uid}, "status": status}
    return api.patch(kinds.POD.path(pod.namespace, pod.name, "status"), body)


def _entry(cost: ClaimCost) -> Json:
    entry: Json = {"resourceClaimName": cost.key.partition("/")[2], "containers": cost.containers}
    mapped, per_pod, per_container = map(_spelled, (cost.mapped, cost.per_pod, cost.per_container))
    if cost.as_map:
        return entry | {"resources": mapped}
    return entry | {
        "mapping": [{"name": name, "quantity": value} for name, value in mapped.items()],
        "overhead": [
            {"name": r, "perPod": per_pod.get(r, "0"), "perContainer": per_container.get(r, "0")}
            for r in per_pod | per_container
        ],
    }


def _spelled(amounts: Resources) -> dict[str, str]:
    return {name: spell(name, units) for name, units in amounts.items()}
