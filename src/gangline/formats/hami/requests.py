"""What a pod asks of cards. A request is valid or it is refused: it never counts as absent."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gangline.formats.hami.vendors import LARGEST, Vendor, Vendors
from gangline.model import quantity
from gangline.model.cards import (
    CardAsk,
    CardFilter,
    CardPolicy,
    CardRequest,
    Container,
    NameFilter,
    Prefer,
    Stage,
)
from gangline.model.errors import InvalidError, UnsupportedError
from gangline.model.quantity import Quantity

NODE_POLICY = "hami.io/node-scheduler-policy"
CARD_POLICY = "hami.io/gpu-scheduler-policy"
WEIGHTS = "hami.io/device-scoring-weights"
GROUP_POLICY = "volcano.sh/vgpu-podgroup-policy"
POLICY_KEYS = (NODE_POLICY, CARD_POLICY, WEIGHTS, GROUP_POLICY)

_NODE_ORDERS = {"binpack": Prefer.FULLEST, "spread": Prefer.EMPTIEST}
_CARD_ORDERS = _NODE_ORDERS | {"numa": Prefer.HIGHEST_NUMA}
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")
_WEIGHT = re.compile(r"(slot|core|memory)\s*=\s*(\d{1,6})", re.ASCII)


class Stated(Struct, frozen=True, gc=False):
    """A container's resources as its spec writes them: limits, else requests."""

    container: Container
    field: str
    amounts: Mapping[str, Quantity]

    def invalid(self, resource: str, problem: str) -> InvalidError:
        value = str(self.amounts[resource])[:80]
        return InvalidError(f"{self.field}[{resource}]", f"{value} {problem}")

    def is_number(self, resource: str) -> bool:
        try:
            return self.number(resource, quantity.LARGEST) is not None
        except InvalidError:
            return False

    def number(self, resource: str, most: int, unit: str = "") -> int | None:
        if resource not in self.amounts:
            return None
        try:
            value = quantity.parse(self.amounts[resource])
        except ValueError:
            raise self.invalid(resource, "is not a number") from None
        if value.denominator != 1:
            raise self.invalid(resource, "is not a whole number")
        if not 0 <= value <= most:
            raise self.invalid(resource, f"is out of range: use 0 to {most}{unit}")
        return int(value)


def read_ask(
    vendors: Vendors, containers: Sequence[Stated], annotations: Mapping[str, str], group: str = ""
) -> CardAsk | None:
    """None for a pod that asks for no card. Raises InvalidError."""
    named = {
        vendor.count: vendor
        for stated in containers
        for resource in stated.amounts
        if (vendor := vendors.by_resource.get(resource))
    }
    asking = [
        (vendor, requests)
        for _, vendor in sorted(named.items())
        if (requests := tuple(filter(None, (read_request(vendor, one) for one in containers))))
    ]
    if not asking:
        return None
    if len(asking) > 1:
        both = " and ".join(vendor.count for vendor, _ in asking)
        raise UnsupportedError("spec.containers", f"one pod cannot ask for both {both}")
    vendor, requests = asking[0]
    totals = _totals(vendor, containers)
    wanted = _filter(vendor, annotations)
    policy = _policy(vendor, annotations, group)
    plain = not (
        any(resource != vendor.priority for resource, _ in totals)
        or wanted != CardFilter()
        or policy.same_numa
        or vendor.volcano
    )
    return CardAsk(vendor.units, requests, wanted, policy, totals, plain, len(containers), vendor)


def read_request(vendor: Vendor, stated: Stated) -> CardRequest | None:
    """Raises InvalidError."""
    if vendor.unsupported:
        _refuse(vendor, stated)
        return None
    count = stated.number(vendor.count, LARGEST)
    memory_mib, percent = _memory(vendor, stated)
    several = vendor.several_are_whole and (count or 0) > 1
    cores = stated.number(vendor.cores, 100 * (count or 1) if several else 100, " (percent)")
    if count is None:
        count = _implied_count(vendor, stated)
    if not count:
        return None
    if vendor.volcano and stated.container.stage is not Stage.APP:
        raise UnsupportedError(stated.field, f"{vendor.count} is for app containers only")
    if vendor.templates:
        return _from_template(vendor, stated, count, memory_mib, cores)
    if vendor.cores_relative and cores == 0:
        raise stated.invalid(vendor.cores, "is out of range: use 1 to 100 (percent)")
    whole = percent == 100 or not (memory_mib or percent)
    if several or (cores is None and whole and vendor.whole_is_exclusive):
        cores = 100
    if percent and (vendor.volcano or not memory_mib):
        memory_mib = 0
    else:
        memory_mib = memory_mib or vendor.default_memory_mib
        percent = 0 if memory_mib else vendor.default_percent
    cores = vendor.default_cores if cores is None else cores
    return CardRequest(stated.container, count, memory_mib, percent, cores, vendor.cores_relative)


def _refuse(vendor: Vendor, stated: Stated) -> None:
    for resource in (vendor.count, *vendor.details):
        if stated.number(resource, quantity.LARGEST):
            problem = f"{vendor.word} is not supported: it needs {vendor.unsupported}"
            raise UnsupportedError(f"{stated.field}[{resource}]", problem)


def _memory(vendor: Vendor, stated: Stated) -> tuple[int, int]:
    unit = vendor.memory_unit_mib
    units = " (MiB)" if unit == 1 else f" (units of {unit} MiB)"
    memory = stated.number(vendor.memory, vendor.largest_request_mib // unit, units)
    return (memory or 0) * unit, stated.number(vendor.percentage, 100, " (percent)") or 0


def _implied_count(vendor: Vendor, stated: Stated) -> int:
    for resource in (vendor.memory, vendor.percentage, vendor.cores):
        if stated.number(resource, LARGEST):
            if vendor.volcano and resource != vendor.cores:
                return 1
            # The kubelet calls the device plugin only for the count, which cannot be added later.
            raise stated.invalid(resource, f"needs {vendor.count} beside it")
    return 0


def _from_template(
    vendor: Vendor, stated: Stated, count: int, memory_mib: int, cores: int | None
) -> CardRequest:
    if cores:
        field = f"{stated.field}[{vendor.cores}]"
        raise UnsupportedError(field, "soft splitting is not supported: a template fixes the cores")
    whole = vendor.templates[-1]
    template = next((one for one in vendor.templates if 0 < memory_mib <= one.memory), whole)
    if count > 1 and template is not whole:
        raise stated.invalid(vendor.memory, "is part of a card, but several cards must be whole")
    return CardRequest(stated.container, count, template.memory)


def _totals(vendor: Vendor, containers: Sequence[Stated]) -> tuple[tuple[str, int], ...]:
    """Adds up containers as the kubelet does."""
    totals = []
    for resource in vendor.details:
        lasting = peak = 0
        for stated in containers:
            amount = lasting + (stated.number(resource, quantity.LARGEST) or 0)
            peak = max(peak, amount)
            if stated.container.stage is not Stage.INIT:
                lasting = amount
        if peak:
            totals.append((resource, peak))
    return tuple(totals)


def _words(annotations: Mapping[str, str], key: str) -> tuple[str, ...]:
    return tuple(filter(None, (word.strip() for word in annotations.get(key, "").split(","))))


def _filter(vendor: Vendor, annotations: Mapping[str, str]) -> CardFilter:
    allow, deny = (tuple(map(str.upper, _words(annotations, key))) for key in vendor.model_keys)
    models = allow, () if allow and vendor.volcano else deny
    ids = (_words(annotations, key) for key in vendor.id_keys)
    mode = annotations.get(vendor.mode_key, "").strip()
    modes = tuple(known for known in vendor.modes if known in mode)
    if mode and not modes and (vendor.modes or mode == "hami-core"):
        raise UnsupportedError(_field(vendor.mode_key), f"mode {mode[:80]!r} is not supported")
    return CardFilter(NameFilter(*models), NameFilter(*ids), modes)


def _policy(vendor: Vendor, annotations: Mapping[str, str], group: str) -> CardPolicy:
    node = _chosen(annotations, NODE_POLICY, tuple(_NODE_ORDERS))
    cards = _chosen(annotations, CARD_POLICY, (*_CARD_ORDERS, "mutex", "topology-aware"))
    numa = _chosen(annotations, vendor.numa_key, _TRUE + _FALSE)
    apart = vendor.volcano and "spread" in _chosen(annotations, GROUP_POLICY, tuple(_NODE_ORDERS))
    return CardPolicy(
        node=_NODE_ORDERS[node[0]] if node else None,
        cards=tuple(_CARD_ORDERS[word] for word in cards if word in _CARD_ORDERS),
        weights=_weights(annotations),
        best_linked="topology-aware" in cards,
        idle_only="mutex" in cards,
        same_numa=any(word in _TRUE for word in numa),
        apart=group if apart else "",
    )


def _chosen(annotations: Mapping[str, str], key: str, known: tuple[str, ...]) -> list[str]:
    words = [word.lower() for word in _words(annotations, key)]
    for word in words:
        if word not in known:
            raise InvalidError(_field(key), f"{word[:80]!r} is not one of {', '.join(known)}")
    return words


def _weights(annotations: Mapping[str, str]) -> tuple[int, int, int]:
    words = _words(annotations, WEIGHTS)
    if not words:
        return 1, 1, 1
    weights = {match[1]: int(match[2]) for word in words if (match := _WEIGHT.fullmatch(word))}
    if len(words) != 3 or len(weights) != 3 or not any(weights.values()):
        problem = "is not like slot=1,core=1,memory=3: three whole numbers, not all 0"
        raise InvalidError(_field(WEIGHTS), f"{annotations[WEIGHTS][:80]!r} {problem}")
    return weights["slot"], weights["core"], weights["memory"]


def _field(key: str) -> str:
    return f"metadata.annotations[{key}]"
