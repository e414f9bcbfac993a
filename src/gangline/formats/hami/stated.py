"""A container's resources and a pod's annotations, as most vendors read them."""

from collections.abc import Mapping

from msgspec import Struct

from gangline.formats.hami.protocol import LARGEST, Vendor
from gangline.model import quantity
from gangline.model.cards import CardRequest, Container
from gangline.model.errors import InvalidError
from gangline.model.quantity import Quantity

TRUE, FALSE = ("1", "t", "true"), ("0", "f", "false")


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


def usual_request(vendor: Vendor, stated: Stated) -> CardRequest | None:
    """Raises InvalidError."""
    memory_mib, percent = memory_of(vendor, stated)
    count = count_of(vendor, stated)
    several = vendor.several_are_whole and count > 1
    cores = stated.number(vendor.cores, 100 * count if several else 100, " (percent)")
    if not count:
        return None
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


def count_of(vendor: Vendor, stated: Stated) -> int:
    count = stated.number(vendor.count, LARGEST)
    if count and vendor.counts and count not in vendor.counts:
        raise stated.invalid(vendor.count, f"is not one of {', '.join(map(str, vendor.counts))}")
    if count is not None:
        return count
    for resource in vendor.sizes:
        if stated.number(resource, quantity.LARGEST):
            if vendor.implies_count and resource != vendor.cores:
                return 1
            # The kubelet calls the device plugin only for the count, which cannot be added later.
            raise stated.invalid(resource, f"needs {vendor.count} beside it")
    return 0


def memory_of(vendor: Vendor, stated: Stated) -> tuple[int, int]:
    unit = vendor.memory_unit_mib
    units = " (MiB)" if unit == 1 else f" (units of {unit} MiB)"
    memory = stated.number(vendor.memory, vendor.largest_request_mib // unit, units)
    return (memory or 0) * unit, stated.number(vendor.percentage, 100, " (percent)") or 0


def words(annotations: Mapping[str, str], key: str) -> tuple[str, ...]:
    return tuple(filter(None, (word.strip() for word in annotations.get(key, "").split(","))))


def chosen(annotations: Mapping[str, str], key: str, known: tuple[str, ...]) -> list[str]:
    given = [word.lower() for word in words(annotations, key)]
    for word in given:
        if word not in known:
            raise InvalidError(field(key), f"{word[:80]!r} is not one of {', '.join(known)}")
    return given


def field(key: str) -> str:
    return f"metadata.annotations[{key}]"
