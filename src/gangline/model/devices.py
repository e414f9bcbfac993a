"""Dynamic Resource Allocation: the devices that drivers publish, and the claims on them."""

import math

from msgspec import Struct

from gangline.model import quantity
from gangline.model.selectors import NodeSelector, NodeTerm, Taint, Toleration

MOST_DEVICES = 32
MOST_CONSUMERS = 256

# Capacities and counters are kept in billionths, the finest step that a quantity has.
NANO = 10**9
Amounts = tuple[tuple[str, int], ...]

PoolId = tuple[str, str]  # driver, pool
DeviceId = tuple[str, str, str]  # driver, pool, device
CounterId = tuple[str, str]  # counter set, counter

# Where a device can be used: on the named node, on nodes that match, or (None) on all.
Reach = str | NodeTerm | None

# A type's name and a value. The name keeps 1 from equalling true, and a version from a string.
Scalar = int | bool | str
Attribute = tuple[str, Scalar | tuple[Scalar, ...]]

# A node must declare this to use a device whose slice has `skipNodeOperations`.
OPTIONAL_NODE_OPERATIONS = "DRAOptionalNodeOperations"


def nanos(value: quantity.Quantity) -> int:
    """Raises ValueError."""
    return math.ceil(quantity.parse(value) * NANO)


def values_of(attribute: Attribute | None) -> set[Attribute]:
    """Constraints compare these. A scalar is a list of one."""
    if attribute is None:
        return set()
    kind, value = attribute
    return {(kind, each) for each in value} if isinstance(value, tuple) else {attribute}


def qualified(name: str, driver: str) -> str:
    return name if "/" in name else f"{driver}/{name}"


def class_resource(device_class: str, capacity: str = "") -> str:
    """What queues call the devices of a class, or one of their capacities."""
    return f"{capacity}{'.' if capacity else ''}deviceclass/{device_class}"


def extended_claim(pod_key: str, pod_uid: str) -> str:
    """The key of the claim behind a pod's extended resources.

    It is not random, so that creating it can be repeated, and what a crash leaves can be found.
    """
    namespace, _, name = pod_key.partition("/")
    return f"{namespace}/{name[:200].rstrip('.')}-extended-resources-{pod_uid[:8]}"


class Capacity(Struct, frozen=True, gc=False):
    """How much of something a device has, and in what portions a shared device gives it out."""

    value: int
    default: int | None = None
    portions: tuple[int, ...] = ()
    minimum: int | None = None
    maximum: int | None = None
    step: int | None = None

    def portion(self, asked: int | None) -> int | None:
        """What a request takes, or None if no portion is large enough."""
        if asked is None:
            return self.value if self.default is None else self.default
        if self.portions:
            return min((size for size in self.portions if size >= asked), default=None)
        if self.minimum is not None:
            asked = max(asked, self.minimum)
            if self.step:
                asked += (self.minimum - asked) % self.step
        return asked if self.maximum is None or asked <= self.maximum else None


class NodeCost(Struct, frozen=True, gc=False):
    """A device takes this much of one of its node's resources, in billionths."""

    resource: str
    capacity_key: str = ""  # the multiplier is for what is consumed of this, or else for the device
    multiplier: int = 0
    per_pod: int = 0
    per_container: int = 0
    as_map: bool = False  # it was stated in the form of 1.36, and is recorded in that form


class ClaimCost(Struct, frozen=True, gc=False):
    """These are the node costs of one claim's devices for one pod, in the ledger's units."""

    key: str
    containers: tuple[str, ...]
    mapped: quantity.Resources
    per_pod: quantity.Resources
    per_container: quantity.Resources
    as_map: bool


class Device(Struct, frozen=True, gc=False):
    """Attributes are keyed by `domain/name`, and capacities as their driver spelled them."""

    id: DeviceId
    reach: Reach
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    counters: tuple[tuple[CounterId, int], ...] = ()
    taints: tuple[Taint, ...] = ()
    shareable: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    failure_conditions: tuple[str, ...] = ()
    # For each counter set that it uses: its compatibility groups, or only "" if it has none.
    groups: tuple[tuple[str, tuple[str, ...]], ...] = ()
    skipped_operations: tuple[str, ...] = ()
    node_costs: tuple[NodeCost, ...] = ()
    # The field that keeps us from offering this device, if any.
    unsupported: str = ""

    @property
    def numa_nodes(self) -> tuple[int, ...]:
        """Kubernetes' standard attribute is `numaNode`. Some drivers have had `numa` for longer."""
        for name, (_, value) in self.attributes.items():
            if name.endswith(("/numaNode", "/numa")):
                values = value if isinstance(value, tuple) else (value,)
                return tuple(each for each in values if type(each) is int and each >= 0)
        return ()


class Slice(Struct, frozen=True, gc=False):
    key: str
    pool: PoolId
    generation: int
    pool_size: int
    reaches: tuple[Reach, ...]
    devices: tuple[Device, ...] = ()
    counter_sets: tuple[tuple[str, Amounts], ...] = ()
    problem: str = ""

    @property
    def withheld(self) -> str:
        """This says why not all its devices are offered, if so."""
        if self.problem:
            return f"no device of its pool is offered: {self.problem}"
        fields = ", ".join(sorted({each.unsupported for each in self.devices} - {""})[:5])
        return fields and f"devices with {fields} are not offered, as that is not supported"


class TaintRule(Struct, frozen=True, gc=False):
    """Taints the devices whose id has every part that the pattern gives."""

    key: str
    pattern: tuple[str | None, str | None, str | None] | None  # None if it blocks nothing
    taint: Taint

    def covers(self, device: DeviceId) -> bool:
        return self.pattern is not None and all(
            part in (None, own) for part, own in zip(self.pattern, device, strict=True)
        )


class Config(Struct, frozen=True, gc=False):
    """JSON for a driver, and the requests that it is for. No requests means all."""

    opaque: bytes
    requests: tuple[str, ...] = ()
    from_class: bool = False


class DeviceClass(Struct, frozen=True, gc=False, cache_hash=True):
    key: str
    selectors: tuple[str, ...] = ()
    config: tuple[bytes, ...] = ()
    # The extended resources that it answers to.
    resources: tuple[str, ...] = ()
    created: float = 0.0
    problem: str = ""  # no claim that names it is allocated


class DeviceToleration(Toleration, frozen=True, gc=False):
    seconds: int | None = None


class Ask(Struct, frozen=True, gc=False, cache_hash=True):
    """A request, or one of its alternatives, which is named `request/alternative`."""

    name: str
    device_class: str
    # None asks for every device that matches.
    count: int | None = 1
    selectors: tuple[str, ...] = ()
    admin: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: Amounts = ()


def names_request(requests: tuple[str, ...], name: str) -> bool:
    """Whether a constraint's or a config's list of requests applies to an ask."""
    return not requests or name in requests or name.partition("/")[0] in requests


class Constraint(Struct, frozen=True, gc=False):
    attribute: str
    distinct: bool = False
    requests: tuple[str, ...] = ()


class ClaimSpec(Struct, frozen=True, gc=False, cache_hash=True):
    """Each request is its alternatives, best first."""

    requests: tuple[tuple[Ask, ...], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[Config, ...] = ()
    problem: str = ""

    @property
    def asks(self) -> list[Ask]:
        return [ask for alternatives in self.requests for ask in alternatives]

    @property
    def least(self) -> int:
        """The fewest devices that it can take."""
        return sum(min(ask.count or 0 for ask in alternatives) for alternatives in self.requests)


class Result(Struct, frozen=True, gc=False):
    """One device given to one request: all of it, or the share in `consumed`."""

    request: str
    device: DeviceId
    admin: bool = False
    consumed: Amounts | None = None
    binding_conditions: tuple[str, ...] = ()
    failure_conditions: tuple[str, ...] = ()
    skipped_operations: tuple[str, ...] = ()


class Allocation(Struct, frozen=True, gc=False):
    results: tuple[Result, ...] = ()
    # The nodes that can use it. None means all.
    nodes: NodeSelector | None = None
    config: tuple[Config, ...] = ()

    @property
    def whole(self) -> list[DeviceId]:
        """The devices that no other claim may have."""
        return [each.device for each in self.results if each.consumed is None and not each.admin]

    def matches(self, other: "Allocation") -> bool:
        """Whether both take the same, whatever their requests are called."""
        return self is other or _takes(self) == _takes(other)


def _takes(allocation: Allocation) -> list[tuple[DeviceId, bool, Amounts]]:
    return sorted((each.device, each.admin, each.consumed or ()) for each in allocation.results)


class ClaimRef(Struct, frozen=True, gc=False):
    """A pod's claim. One from a template has no key until the claim controller has made it."""

    key: str
    template: str = ""
    containers: tuple[str, ...] = ()  # that refer to it


class Claim(Struct, frozen=True, gc=False):
    key: str
    uid: str
    spec: ClaimSpec
    version: str = ""
    owner: str = ""
    deleting: bool = False
    finalizers: tuple[str, ...] = ()
    allocation: Allocation | None = None
    allocated_at: float = 0.0
    # The UIDs that it is reserved for.
    consumers: tuple[str, ...] = ()
    # Whether its devices are given back once those consumers have gone.
    freeable: bool = False
    # The conditions that drivers report as true.
    conditions: frozenset[tuple[DeviceId, str]] = frozenset()

    @property
    def awaited(self) -> list[str]:
        """Binding conditions that are not true yet."""
        return [
            condition
            for result in (self.allocation.results if self.allocation else ())
            for condition in result.binding_conditions
            if (result.device, condition) not in self.conditions
        ]

    @property
    def failures(self) -> list[str]:
        return [
            condition
            for result in (self.allocation.results if self.allocation else ())
            for condition in result.failure_conditions
            if (result.device, condition) in self.conditions
        ]
