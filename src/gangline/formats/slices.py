"""What DRA drivers and administrators publish: ResourceSlices and DeviceTaintRules."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from gangline.formats import node_costs
from gangline.formats.unknown_fields import unknown_field
from gangline.formats.wire import NodeSelectorTerms, Object, Wire, decode, read_later_as
from gangline.model.api import Json
from gangline.model.devices import (
    Amounts,
    Attribute,
    Capacity,
    Device,
    PoolId,
    Reach,
    Slice,
    TaintRule,
    nanos,
    qualified,
)
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity
from gangline.model.selectors import BARRING, Taint

_SCALARS = {"int": int, "bool": bool, "string": str, "version": str}
_TYPES = frozenset((*_SCALARS, *(f"{kind}s" for kind in _SCALARS)))


class _Taint(Wire):
    key: str
    value: str = ""
    effect: str = ""
    time_added: str | None = None


class _Range(Wire):
    min: Quantity = 0
    max: Quantity | None = None
    step: Quantity | None = None


class _Policy(Wire):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: _Range | None = None


class _Amount(Wire):
    value: Quantity
    request_policy: _Policy | None = None


class _CounterSet(Wire):
    name: str
    counters: dict[str, _Amount] = {}


class _Consumption(Wire):
    counter_set: str
    compatibility_groups: tuple[str, ...] = ()
    counters: dict[str, _Amount] = {}


class _Placed(Wire):
    node_name: str = ""
    node_selector: NodeSelectorTerms | None = None
    all_nodes: bool = False

    def reach(self, field: str) -> Reach:
        if bool(self.node_name) + bool(self.node_selector) + self.all_nodes != 1:
            raise InvalidError(field, "needs exactly one of nodeName, nodeSelector and allNodes")
        if self.node_selector is None:
            return self.node_name or None
        terms = self.node_selector.read(f"{field}.nodeSelector")
        if len(terms) != 1:
            raise InvalidError(f"{field}.nodeSelector", "needs exactly one term")
        return terms[0]


class _Device(_Placed, kw_only=True):
    name: str
    attributes: dict[str, dict[str, int | bool | str | list[int | bool | str]]] = {}
    capacity: dict[str, _Amount] = {}
    consumes_counters: tuple[_Consumption, ...] = ()
    taints: tuple[_Taint, ...] = ()
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    node_allocatable_resource_mappings: dict[str, node_costs.OldMapping] = {}
    node_allocatable_resources: dict[str, node_costs.Cost] = {}


class _Pool(Wire):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class _Head(_Placed, kw_only=True):
    driver: str
    pool: _Pool
    per_device_node_selection: bool = False


class _Spec(_Head, kw_only=True):
    devices: tuple[_Device, ...] | None = None
    shared_counters: tuple[_CounterSet, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class SliceObject(Object):
    spec: Annotated[Json, read_later_as(_Spec)]


def read_slice(wire: SliceObject) -> Slice:
    """A slice with a bad device still counts toward its pool, which it makes unusable.

    Raises InvalidError if even the pool is unknown.
    """
    body = msgspec.json.encode(wire.spec)
    head = decode(body, _Head, "spec")
    pool = (sys.intern(head.driver), head.pool.name)
    place = (wire.metadata.name, pool, head.pool.generation)
    size = head.pool.resource_slice_count
    shared = () if head.per_device_node_selection else (head.reach("spec"),)
    try:
        spec = decode(body, _Spec, "spec")
        if unknown := unknown_field(wire.spec | {"devices": None}, _Spec):
            raise InvalidError(f"spec.{unknown}", "this field is not supported")
        devices = tuple(
            replace(
                _device(device, pool, shared, f"spec.devices[{i}]"),
                skipped_operations=spec.skip_node_operations,
                unsupported=_unsupported(wire.spec["devices"][i]),
            )
            for i, device in enumerate(spec.devices or ())
        )
        counter_sets = tuple(
            (each.name, _counters(each.counters, f"spec.sharedCounters[{i}]"))
            for i, each in enumerate(spec.shared_counters)
        )
    except InvalidError as error:
        return Slice(*place, size, shared, problem=str(error))
    reaches = shared or tuple(dict.fromkeys(device.reach for device in devices))
    return Slice(*place, size, reaches, devices, counter_sets)


def _device(wire: _Device, pool: PoolId, shared: tuple[Reach, ...], field: str) -> Device:
    return Device(
        id=(*pool, wire.name),
        reach=shared[0] if shared else wire.reach(field),
        attributes={
            sys.intern(qualified(name, pool[0])): attribute
            for name, typed in wire.attributes.items()
            if (attribute := _attribute(typed, f"{field}.attributes[{name}]"))
        },
        capacity={
            name: _capacity(amount, f"{field}.capacity[{name}]")
            for name, amount in wire.capacity.items()
        },
        counters=tuple(
            ((each.counter_set, name), amount)
            for i, each in enumerate(wire.consumes_counters)
            for name, amount in _counters(each.counters, f"{field}.consumesCounters[{i}]")
        ),
        taints=tuple(Taint(t.key, t.value, t.effect) for t in wire.taints if t.effect in BARRING),
        shareable=wire.allow_multiple_allocations,
        binds_to_node=wire.binds_to_node,
        binding_conditions=wire.binding_conditions,
        failure_conditions=wire.binding_failure_conditions,
        node_costs=tuple(
            node_costs.read(
                wire.node_allocatable_resource_mappings, wire.node_allocatable_resources, field
            )
        ),
        groups=tuple(
            (each.counter_set, tuple(sorted({*each.compatibility_groups})) or ("",))
            for each in wire.consumes_counters
        ),
    )


def _unsupported(device: Json) -> str:
    """This names a field of the device that we do not know, if it has one."""
    types = (
        f"attributes[{name}].{kind[:80]}"
        for name, typed in device.get("attributes", {}).items()
        for kind in typed
        if kind not in _TYPES
    )
    return unknown_field(device, _Device) or next(types, "")


def _attribute(typed: Mapping[str, Any], field: str) -> Attribute | None:
    """A list goes by the type of its items. A type that we do not know gives None."""
    if not _TYPES.issuperset(typed):
        return None
    if len(typed) == 1:  # the usual case, which a match statement would make much slower
        ((kind, value),) = typed.items()
        if type(value) is _SCALARS.get(kind):
            return sys.intern(kind), typed[kind]
    match list(typed.items()):
        case [(kind, [*values])] if {*map(type, values)} == {_SCALARS.get(kind[:-1])}:
            return sys.intern(kind[:-1]), tuple(values)
    raise InvalidError(
        field, "needs exactly one of int, bool, string and version, or of their lists"
    )


def _amount(value: Quantity, field: str) -> int:
    try:
        amount = nanos(value)
    except ValueError as error:
        raise InvalidError(field, str(error)) from None
    if amount < 0:
        raise InvalidError(field, f"{value} is negative")
    return amount


def amounts(values: Mapping[str, Quantity], field: str) -> Amounts:
    return tuple((name, _amount(values[name], f"{field}[{name}]")) for name in sorted(values))


def _counters(counters: Mapping[str, _Amount], field: str) -> Amounts:
    return amounts({name: each.value for name, each in counters.items()}, f"{field}.counters")


def _capacity(wire: _Amount, field: str) -> Capacity:
    def optional(value: Quantity | None) -> int | None:
        return None if value is None else _amount(value, f"{field}.requestPolicy")

    value, policy = _amount(wire.value, f"{field}.value"), wire.request_policy
    if policy is None:
        return Capacity(value)
    portions = tuple(_amount(size, f"{field}.requestPolicy") for size in policy.valid_values)
    span = policy.valid_range
    limits = (optional(span.min), optional(span.max), optional(span.step)) if span else ()
    return Capacity(value, optional(policy.default), portions, *limits)


class _DeviceSelector(Wire):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class_name: str = ""
    selectors: tuple[object, ...] = ()


class _RuleSpec(Wire):
    taint: Taint
    device_selector: _DeviceSelector | None = None


class TaintRuleObject(Object):
    spec: _RuleSpec


def read_taint_rule(wire: TaintRuleObject) -> TaintRule:
    """Raises InvalidError."""
    spec, chosen = wire.spec, wire.spec.device_selector
    if chosen is None or spec.taint.effect not in BARRING:
        return TaintRule(wire.metadata.name, None, spec.taint)
    if chosen.device_class_name or chosen.selectors:
        problem = "deviceClassName and selectors are not supported; use driver, pool and device"
        raise InvalidError("spec.deviceSelector", problem)
    return TaintRule(wire.metadata.name, (chosen.driver, chosen.pool, chosen.device), spec.taint)
