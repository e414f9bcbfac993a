"""ResourceClaims and DeviceClasses, and the JSON of an allocation."""

import uuid
from datetime import datetime
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Raw

from gangline.formats.pod_wire import PodObject
from gangline.formats.slices import amounts
from gangline.formats.unknown_fields import unknown_field
from gangline.formats.wire import (
    Meta,
    Named,
    NodeSelectorTerms,
    Object,
    Wire,
    decode,
    read_later_as,
    seconds,
    timestamp,
)
from gangline.model import quantity
from gangline.model.api import Json
from gangline.model.devices import (
    MOST_DEVICES,
    NANO,
    Allocation,
    Ask,
    Claim,
    ClaimRef,
    ClaimSpec,
    Config,
    Constraint,
    DeviceClass,
    DeviceToleration,
    Result,
)
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity
from gangline.model.selectors import NodeTerm

FINALIZER = "resource.kubernetes.io/delete-protection"
# Every class answers to an extended resource of this prefix and its own name.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"

_MOST_REQUESTS = 32
_MOST_ALTERNATIVES = 8

_encode = msgspec.json.encode


class _Cel(Wire):
    expression: str


class _Selector(Wire):
    cel: _Cel | None = None


class _Toleration(Wire):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class _CapacityRequests(Wire):
    requests: dict[str, Quantity] = {}


class _Ask(Wire):
    device_class_name: str
    name: str = ""
    selectors: tuple[_Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 0
    admin_access: bool = False
    tolerations: tuple[_Toleration, ...] = ()
    capacity: _CapacityRequests = _CapacityRequests()


class _Request(Wire):
    name: str
    exactly: _Ask | None = None
    first_available: tuple[_Ask, ...] = ()


class _Constraint(Wire):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class _Config(Wire):
    requests: tuple[str, ...] = ()
    opaque: Json = {}


class _Devices(Wire):
    requests: tuple[_Request, ...] | None = None
    constraints: tuple[_Constraint, ...] = ()
    config: tuple[_Config, ...] = ()


class _Spec(Wire):
    devices: _Devices = _Devices()


class _Identified(Wire):
    driver: str
    pool: str
    device: str


class _Result(_Identified):
    request: str = ""
    admin_access: bool = False
    share_id: str = msgspec.field(default="", name="shareID")
    consumed_capacity: dict[str, Quantity] = {}
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class _Results(Wire):
    results: tuple[_Result, ...] = ()


class _Allocation(Wire):
    devices: _Results = _Results()
    node_selector: NodeSelectorTerms | None = None
    allocation_timestamp: datetime | None = None


class _Condition(Wire):
    type: str
    status: str


class _DeviceStatus(_Identified):
    conditions: tuple[_Condition, ...] | None = None


class _Consumer(Wire):
    uid: str
    resource: str = "pods"


class _Status(Wire):
    allocation: _Allocation | None = None
    reserved_for: tuple[_Consumer, ...] = ()
    devices: tuple[_DeviceStatus, ...] = ()


class ClaimObject(Object):
    spec: Annotated[Json, read_later_as(_Spec)] = {}
    status: _Status = _Status()


class _ClassSpec(Wire):
    selectors: tuple[_Selector, ...] = ()
    config: tuple[_Config, ...] = ()
    extended_resource_name: str = ""


class ClassObject(Object):
    spec: Annotated[Json, read_later_as(_ClassSpec)] = {}


def read_class(wire: ClassObject) -> DeviceClass:
    """Raises InvalidError."""
    name, spec = wire.metadata.name, decode(_encode(wire.spec), _ClassSpec, "spec")
    unknown = unknown_field(wire.spec, _ClassSpec)
    return DeviceClass(
        key=name,
        selectors=_expressions(spec.selectors, "spec"),
        config=tuple(_encode(each.opaque) for each in spec.config),
        resources=tuple(filter(None, (CLASS_RESOURCE + name, spec.extended_resource_name))),
        created=seconds(wire.metadata.creation_timestamp),
        problem=unknown and f"spec.{unknown} of device class {name} is not supported",
    )


def read_claim(wire: ClaimObject) -> Claim:
    """A claim whose spec we cannot use still holds its devices. Raises InvalidError."""
    meta, status = wire.metadata, wire.status
    owner, allocation = meta.controller, status.allocation
    return Claim(
        key=meta.key,
        uid=meta.uid,
        spec=_cached_spec(_encode(wire.spec)),
        version=meta.resource_version,
        owner=owner.uid if owner else "",
        deleting=meta.deletion_timestamp is not None,
        finalizers=meta.finalizers,
        allocation=_allocation(allocation) if allocation else None,
        allocated_at=seconds(allocation.allocation_timestamp) if allocation else 0.0,
        consumers=tuple(consumer.uid for consumer in status.reserved_for),
        freeable=(FINALIZER in meta.finalizers or (owner is not None and owner.kind == "Pod"))
        and all(consumer.resource == "pods" for consumer in status.reserved_for),
        conditions=frozenset(
            ((each.driver, each.pool, each.device), condition.type)
            for each in status.devices
            for condition in each.conditions or ()
            if condition.status == "True"
        ),
    )


def broken_claim(meta: Meta, error: InvalidError) -> Claim:
    return Claim(meta.key, meta.uid, ClaimSpec(problem=str(error)))


def pod_claims(pod: PodObject) -> tuple[ClaimRef, ...]:
    """Each claim once. An entry whose status names no claim needs none."""
    namespace, status = pod.metadata.namespace, pod.status
    made = {each.name: each.resource_claim_name for each in status.resource_claim_statuses}
    refs: dict[str, ClaimRef] = {}
    containers = (*pod.spec.init_containers, *pod.spec.containers)
    for entry in pod.spec.resource_claims:
        template = entry.resource_claim_template_name
        if name := entry.resource_claim_name or made.get(entry.name):
            ref = refs.get(name) or ClaimRef(f"{namespace}/{name}", template)
            users = (c.name for c in containers if Named(entry.name) in c.resources.claims)
            refs[name] = ClaimRef(ref.key, ref.template, tuple(sorted({*ref.containers, *users})))
        elif entry.name not in made:
            refs.setdefault("", ClaimRef("", template))
    # Before the pod is bound, the claim for its extended resources is only a leftover.
    if pod.spec.node_name and (extended := status.extended_resource_claim_status):
        name = extended.resource_claim_name
        refs[name] = ClaimRef(f"{namespace}/{name}")
    return tuple(refs.values())


@lru_cache(maxsize=512)
def _cached_spec(body: bytes) -> ClaimSpec:
    """The claims of one template share a spec, so it is read once."""
    try:
        devices = decode(body, _Spec).devices
        if unknown := unknown_field(msgspec.json.decode(body), _Spec):
            raise InvalidError(unknown, "this field is not supported")
        return _spec(devices)
    except InvalidError as error:
        return ClaimSpec(problem=f"spec.{error}" if error.field else f"spec: {error}")


def _spec(wire: _Devices) -> ClaimSpec:
    if len(wire.requests or ()) > _MOST_REQUESTS:
        raise InvalidError("devices.requests", f"there may be at most {_MOST_REQUESTS}")
    requests = tuple(
        _alternatives(request, f"devices.requests[{i}]")
        for i, request in enumerate(wire.requests or ())
    )
    names = [request.name for request in wire.requests or ()]
    names += [ask.name for each in requests for ask in each if "/" in ask.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidError("devices.requests", f"two are named {twice[:80]!r}")
    lists = {f"constraints[{i}]": each.requests for i, each in enumerate(wire.constraints)}
    lists |= {f"config[{i}]": each.requests for i, each in enumerate(wire.config)}
    for field, listed in lists.items():
        if unknown := sorted(set(listed).difference(names)):
            problem = f"no request is named {unknown[0][:80]!r}"
            raise InvalidError(f"devices.{field}.requests", problem)
    constraints = tuple(
        _constraint(constraint, f"devices.constraints[{i}]")
        for i, constraint in enumerate(wire.constraints)
    )
    config = tuple(Config(_encode(each.opaque), each.requests) for each in wire.config)
    spec = ClaimSpec(requests, constraints, config)
    if spec.least > MOST_DEVICES:
        problem = f"they need {spec.least} devices, and a claim holds at most {MOST_DEVICES}"
        raise InvalidError("devices.requests", problem)
    return spec


def _alternatives(wire: _Request, field: str) -> tuple[Ask, ...]:
    if bool(wire.exactly) == bool(wire.first_available):
        raise InvalidError(field, "needs either exactly or firstAvailable")
    if wire.exactly:
        return (_ask(wire.exactly, wire.name, f"{field}.exactly"),)
    if len(wire.first_available) > _MOST_ALTERNATIVES:
        raise InvalidError(f"{field}.firstAvailable", f"there may be at most {_MOST_ALTERNATIVES}")
    return tuple(
        _ask(each, f"{wire.name}/{each.name}", f"{field}.firstAvailable[{i}]")
        for i, each in enumerate(wire.first_available)
    )


def _ask(wire: _Ask, name: str, field: str) -> Ask:
    if wire.allocation_mode not in ("ExactCount", "All"):
        problem = f"{wire.allocation_mode!r} is not one of ExactCount, All"
        raise InvalidError(f"{field}.allocationMode", problem)
    if wire.count < 0:
        raise InvalidError(f"{field}.count", f"{wire.count} is negative")
    return Ask(
        name=name,
        device_class=wire.device_class_name,
        count=None if wire.allocation_mode == "All" else wire.count or 1,
        selectors=_expressions(wire.selectors, field),
        admin=wire.admin_access,
        tolerations=tuple(
            DeviceToleration(*msgspec.structs.astuple(each)) for each in wire.tolerations
        ),
        capacity=amounts(wire.capacity.requests, f"{field}.capacity.requests"),
    )


def _expressions(selectors: tuple[_Selector, ...], field: str) -> tuple[str, ...]:
    for i, selector in enumerate(selectors):
        if selector.cel is None:
            raise InvalidError(f"{field}.selectors[{i}]", "only cel selectors are supported")
    return tuple(selector.cel.expression for selector in selectors if selector.cel)


def _constraint(wire: _Constraint, field: str) -> Constraint:
    if bool(wire.match_attribute) == bool(wire.distinct_attribute):
        raise InvalidError(field, "needs either matchAttribute or distinctAttribute")
    attribute = wire.match_attribute or wire.distinct_attribute
    if "/" not in attribute:
        raise InvalidError(field, f"{attribute!r} needs a domain, as in example.com/{attribute}")
    return Constraint(attribute, bool(wire.distinct_attribute), wire.requests)


def _allocation(wire: _Allocation) -> Allocation:
    """Config is left out, as nothing that we decide depends on it."""
    field = "status.allocation"
    results = tuple(
        Result(
            each.request,
            (each.driver, each.pool, each.device),
            each.admin_access,
            amounts(each.consumed_capacity, f"{field}.consumedCapacity") if each.share_id else None,
            each.binding_conditions,
            each.binding_failure_conditions,
            each.skip_node_operations,
        )
        for each in wire.devices.results
    )
    selector = wire.node_selector
    return Allocation(results, selector.read(f"{field}.nodeSelector") if selector else None)


def allocation_json(claim: Claim, allocation: Allocation, now: float) -> Json:
    """The value of `status.allocation`."""
    asks = {ask.name: ask for ask in claim.spec.asks}
    results = [
        _result_json(result, asks[result.request], f"{claim.uid}/{claim.version}/{i}")
        for i, result in enumerate(allocation.results)
    ]
    config = [
        _present(
            source="FromClass" if each.from_class else "FromClaim",
            requests=list(each.requests),
            opaque=Raw(each.opaque),
        )
        for each in allocation.config
    ]
    terms = [_term_json(term) for term in allocation.nodes or ()]
    waits = any(result.binding_conditions for result in allocation.results)
    return {"devices": _present(results=results, config=config)} | _present(
        nodeSelector=_present(nodeSelectorTerms=terms),
        allocationTimestamp=waits and timestamp(now),
    )


def _result_json(result: Result, ask: Ask, seed: str) -> Json:
    driver, pool, device = result.device
    return _present(
        request=result.request,
        driver=driver,
        pool=pool,
        device=device,
        adminAccess=result.admin,
        tolerations=[_toleration_json(each) for each in ask.tolerations],
        shareID=result.consumed is not None and str(uuid.uuid5(uuid.NAMESPACE_OID, seed)),
        consumedCapacity={name: _spell(amount) for name, amount in result.consumed or ()},
        bindingConditions=list(result.binding_conditions),
        bindingFailureConditions=list(result.failure_conditions),
        skipNodeOperations=list(result.skipped_operations),
    )


def _toleration_json(each: DeviceToleration) -> Json:
    fields = _present(key=each.key, operator=each.operator, value=each.value, effect=each.effect)
    return fields if each.seconds is None else fields | {"tolerationSeconds": each.seconds}


def _term_json(term: NodeTerm) -> Json:
    labels, names = (
        [_present(key=each.key, operator=each.operator, values=list(each.values)) for each in part]
        for part in (term.labels, term.names)
    )
    return _present(matchExpressions=labels, matchFields=names)


def _spell(amount: int) -> str:
    return f"{amount}n" if amount % NANO else quantity.spell(quantity.MEMORY, amount // NANO)


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
