"""Kubernetes quantities, and amounts of resources."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"

# Millicores for CPU, whole units (bytes, counts) for all else.
Resources = Mapping[str, int]
Quantity = str | int | float

# Larger amounts are clamped, so that thousands of them still add up within an int64 column.
LARGEST = 2**52

_SPELLING = re.compile(
    r"([+-]?(?:\d{1,64}\.?\d{0,64}|\.\d{1,64}))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]))?",
    re.ASCII,
)
_SIZED = ("hugepages-", "memory.deviceclass/")
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_SUFFIXES = _BINARY | {
    prefix: Fraction(1000) ** power for power, prefix in enumerate("num kMGTPE", -3)
}


@lru_cache(maxsize=4096)
def parse(quantity: Quantity) -> Fraction:
    """The exact value of any spelling. Raises ValueError."""
    match = _SPELLING.fullmatch(str(quantity).strip())
    if not match:
        raise ValueError(f"{str(quantity)[:80]!r} is not a quantity")
    number, exponent, suffix = match.groups()
    return Fraction(number) * (_SUFFIXES[suffix] if suffix else Fraction(10) ** int(exponent or 0))


@lru_cache(maxsize=4096)
def amount(resource: str, quantity: Quantity) -> int:
    """A quantity in its resource's unit, rounded up as Kubernetes does. Raises ValueError."""
    value = parse(quantity)
    if value < 0:
        raise ValueError(f"{quantity} is negative")
    return min(math.ceil(value * 1000 if resource == CPU else value), LARGEST)


def in_bytes(resource: str) -> bool:
    return resource in (MEMORY, "ephemeral-storage", "storage") or resource.startswith(_SIZED)


def spell(resource: str, units: int) -> str:
    """The shortest exact quantity for an amount."""
    if resource == CPU:
        return f"{units}m" if units % 1000 else str(units // 1000)
    if units and in_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if units % size == 0:
                return f"{units // size}{suffix}"
    return str(units)


def add(total: dict[str, int], more: Resources, times: int = 1) -> None:
    """Add in place, dropping zeros so that equal totals compare equal."""
    for resource, units in more.items():
        if result := total.get(resource, 0) + units * times:
            total[resource] = result
        else:
            total.pop(resource, None)


def in_thousandths(resources: Resources) -> dict[str, int]:
    """Queues count in thousandths of a unit, so that a share can be a fraction of a card."""
    return {name: units if name == CPU else units * 1000 for name, units in resources.items()}


# Queues are also charged for parts of a resource: `nvidia.com/gpu@H100` is what they hold of it in
# one pool, and `nvidia.com/gpu!` what they hold in pods that cannot be evicted. Kubernetes allows
# neither sign in a resource's name.


def pooled(resource: str, pool: str) -> str:
    return f"{resource}@{pool}"


def unevictable(resource: str) -> str:
    return f"{resource}!"


@lru_cache(maxsize=4096)
def base_of(name: str) -> str:
    return name.removesuffix("!").partition("@")[0]


@lru_cache(maxsize=4096)
def pool_of(name: str) -> str:
    return name.removesuffix("!").partition("@")[2]


def figure(resource: str, thousandths: float) -> str:
    """An amount for people, such as "2.5" or "64Gi"."""
    units = thousandths / 1000
    sizes = reversed(_BINARY.items()) if in_bytes(base_of(resource)) else ()
    suffix = next((suffix for suffix, size in sizes if units >= size), "")
    return f"{units / _BINARY.get(suffix, 1):.3f}".rstrip("0").rstrip(".") + suffix


@lru_cache(maxsize=4096)
def say(resource: str, thousandths: float) -> str:
    """An amount in words, such as "2.5 CPUs" or "64Gi of memory"."""
    if (base := base_of(resource)) != resource:
        where = f" in pool {pool_of(resource)}" if pool_of(resource) else ""
        return (
            say(base, thousandths) + where + " for pods that cannot be evicted" * ("!" in resource)
        )
    number = figure(resource, thousandths)
    if noun := {CPU: "CPU", PODS: "pod"}.get(resource):
        return f"{number} {noun}{'' if number == '1' else 's'}"
    return f"{number} of {resource}" if in_bytes(resource) else f"{number} {resource}"
