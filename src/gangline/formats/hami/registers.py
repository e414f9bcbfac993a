"""A node's cards, as most device plugins list them or as its capacity implies them."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gangline.formats.hami.protocol import LARGEST, Counted, Vendor
from gangline.formats.wire import Wire, decode
from gangline.model.cards import MOST_CARDS, Card, Profile, Wiring
from gangline.model.errors import InvalidError
from gangline.model.quantity import Resources

Amount = Annotated[int, Meta(ge=0, le=LARGEST)]
# An id or a model is written into allocations, where these characters are separators.
Name = Annotated[str, Meta(pattern=r"\A[^,:;\x00-\x1f]{1,253}\Z")]
_COLUMNS = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")
_VOLCANO_COLUMNS = ("id", "count", "devmem", "type", "health", "mode")
_GROUP_SIZES: dict[Wiring | None, int] = {Wiring.PAIRS: 2, Wiring.WINGS: 4}


class Placement(Wire, omit_defaults=False):
    start: Annotated[int, Meta(ge=0, le=63)] = 0
    size: Annotated[int, Meta(ge=1, le=64)] = 1


class _Profile(Wire):
    name: str
    memory: Amount = msgspec.field(name="memoryMB")
    core: Amount = 0
    slice_count: Amount = 0
    placements: tuple[Placement, ...] | None = None

    def read(self) -> Profile:
        # These two sizes leave the most room for others when they sit at the far end.
        from_end = self.name.startswith(("1g.", "3g."))
        spans = sorted(((at.start, at.size) for at in self.placements or ()), reverse=from_end)
        return Profile(self.name, self.memory, self.core, tuple(spans))


class Listed(Wire):
    id: Name
    type: Name = "unknown"
    index: Amount = 0
    count: Amount = 0
    devmem: Amount = 0
    devcore: Amount = 0
    numa: Annotated[int, Meta(ge=-1, le=LARGEST)] = 0
    mode: str = ""
    health: bool = False
    mig_profiles: tuple[_Profile, ...] | None = None
    custominfo: Any = None


class Host(Struct, frozen=True):
    """These are the parts of a Node that describe its cards."""

    name: str
    annotations: Mapping[str, str]
    capacity: Resources
    allocatable: Resources
    labels: Mapping[str, str] = {}


def to_cards(vendor: Vendor, listed: Sequence[Listed]) -> list[Card]:
    groups = {"": 0}
    cards = []
    for card in listed:
        profiles = sorted(card.mig_profiles or (), key=lambda one: (one.memory, one.slice_count))
        cards.append(
            Card(
                card.id,
                vendor.units,
                card.index,
                card.type,
                card.count,
                card.devmem,
                card.devcore,
                card.numa,
                card.mode or "hami-core",
                card.health,
                profiles=tuple(one.read() for one in profiles) if card.mode == "mig" else None,
                group=groups.setdefault(_group(vendor, card), len(groups)),
                wiring=vendor.wiring,
            )
        )
    return cards


def _group(vendor: Vendor, card: Listed) -> str:
    if size := _GROUP_SIZES.get(vendor.wiring):
        return str(card.index // size)
    return str(card.custominfo.get(vendor.group_key, "")) if type(card.custominfo) is dict else ""


def registered(vendor: Vendor, text: str) -> list[Listed]:
    if re.match(r"\s*(\[|\{|null)", text):
        cards = decode(text.encode(errors="replace"), list[Listed] | None) or []  # type: ignore[arg-type]
    else:
        cards = [_row(vendor, row.split(",")) for row in text.strip().split(":") if row]
    return sorted(cards, key=lambda card: (card.index, card.id))


def _row(vendor: Vendor, values: list[str]) -> Listed:
    columns, lengths = (_VOLCANO_COLUMNS, (5, 6)) if vendor.volcano else (_COLUMNS, (7, 9))
    if len(values) not in lengths:
        raise InvalidError("", f"a card has {lengths[0]} or {lengths[1]} fields, not {len(values)}")
    fields = {"devcore": "100"} | dict(zip(columns, values, strict=False))
    try:
        return msgspec.convert(fields, Listed, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidError("", str(error).replace("`", "").replace("$.", "")) from None


def implied(vendor: Vendor, counted: Counted, host: Host) -> list[Listed]:
    count, memory_mib = host.capacity[vendor.count], counted.memory_mib
    if vendor.memory and not memory_mib:
        cores = host.capacity.get(vendor.cores, 0)
        count = -(-cores // counted.cores)
        total_mib = host.capacity.get(vendor.memory, 0) * vendor.memory_unit_mib
        memory_mib = total_mib * counted.cores // max(cores, 1)
        if not 0 < memory_mib <= LARGEST or not cores:
            raise InvalidError("", f"it needs a usable {vendor.memory} and {vendor.cores}")
    sizes = counted.slots, memory_mib, counted.cores
    return [
        Listed(f"{host.name}-{counted.infix}-{i}", vendor.word, i, *sizes, health=True)
        for i in range(min(count, MOST_CARDS + 1))
    ]
