"""The cards that a node's device plugins have registered."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from gangline.formats.hami.vendors import LARGEST, Counted, Vendor, Vendors
from gangline.formats.wire import Wire, decode
from gangline.model.cards import MOST_CARDS, NO_CARDS, Card, NodeCards, Profile
from gangline.model.errors import InvalidError
from gangline.model.quantity import Resources

CORDON = "hami.io/device-cordon"

_Amount = Annotated[int, Meta(ge=0, le=LARGEST)]
# An id or a model is written into allocations, where these characters are separators.
_Name = Annotated[str, Meta(pattern=r"\A[^,:;\x00-\x1f]{1,253}\Z")]
_COLUMNS = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")
_VOLCANO_COLUMNS = ("id", "count", "devmem", "type", "health", "mode")


class Placement(Wire, omit_defaults=False):
    start: Annotated[int, Meta(ge=0, le=63)] = 0
    size: Annotated[int, Meta(ge=1, le=64)] = 1


class _Profile(Wire):
    name: str
    memory: _Amount = msgspec.field(name="memoryMB")
    core: _Amount = 0
    slice_count: _Amount = 0
    placements: tuple[Placement, ...] | None = None

    def read(self) -> Profile:
        # These two sizes leave the most room for others when they sit at the far end.
        from_end = self.name.startswith(("1g.", "3g."))
        spans = sorted(((at.start, at.size) for at in self.placements or ()), reverse=from_end)
        return Profile(self.name, self.memory, self.core, tuple(spans))


class _Card(Wire):
    id: _Name
    type: _Name = "unknown"
    index: _Amount = 0
    count: _Amount = 0
    devmem: _Amount = 0
    devcore: _Amount = 0
    numa: Annotated[int, Meta(ge=-1, le=LARGEST)] = 0
    mode: str = ""
    health: bool = False
    mig_profiles: tuple[_Profile, ...] | None = None


class _Links(Wire):
    uuid: str = ""
    score: dict[str, Annotated[int, Meta(ge=-LARGEST, le=LARGEST)] | None] | None = None


def read_cards(
    vendors: Vendors,
    name: str,
    annotations: Mapping[str, str],
    capacity: Resources,
    allocatable: Resources,
) -> NodeCards:
    """Never raises: what cannot be read is left out, and named in `problems`."""
    cards: list[Card] = []
    links: dict[tuple[str, str], int] = {}
    shared, problems = [], []
    cordoned = {part.strip() for part in annotations.get(CORDON, "").split(",")}
    for vendor in vendors.supported:
        if not (capacity.get(vendor.count) if vendor.counted else vendor.register in annotations):
            continue
        shared.append(vendor.count)
        try:
            if vendor.counted:
                listed = _counted(vendor, vendor.counted, name, capacity)
            else:
                listed = _registered(vendor, annotations[vendor.register])
            _check(cards, listed)
        except InvalidError as error:
            source = vendor.register or "status.capacity"
            problems.append(f"{source} is invalid, so its cards are not used: {error}")
            continue
        needed = (vendor.count, vendor.memory, vendor.cores) if vendor.volcano else (vendor.count,)
        usable = all(allocatable.get(resource) for resource in needed)
        cards += [_card(vendor, card, usable, card.id in cordoned) for card in listed]
        if any(card.mode == "mig" and not card.mig_profiles for card in listed):
            problems.append(f"{vendor.register} lists no migProfiles, so MIG cards are not used")
        problems += [
            f"a second device plugin offers {rival}, so it may give out the cards in "
            f"{vendor.register} too"
            for rival in vendor.rivals
            if allocatable.get(rival)
        ]
        try:
            links |= _links(annotations.get(vendor.links) or "null")
        except InvalidError as error:
            problems.append(f"{vendor.links} is invalid, so links count as 0: {error}")
    if not shared:
        return NO_CARDS
    limits = {name: amount for name, amount in allocatable.items() if name in vendors.details}
    return NodeCards(tuple(cards), links, limits, tuple(shared), tuple(problems))


def _check(cards: list[Card], listed: list[_Card]) -> None:
    ids = [card.id for card in cards] + [card.id for card in listed]
    if len(ids) > MOST_CARDS:
        raise InvalidError("", f"a node may have at most {MOST_CARDS} cards")
    if len(set(ids)) < len(ids):
        raise InvalidError("id", "two cards have the same, or two device plugins offer one card")


def _card(vendor: Vendor, card: _Card, usable: bool, cordoned: bool) -> Card:
    profiles = sorted(card.mig_profiles or (), key=lambda one: (one.memory, one.slice_count))
    return Card(
        card.id,
        vendor.units,
        card.index,
        card.type,
        card.count,
        card.devmem,
        card.devcore,
        card.numa,
        card.mode or "hami-core",
        card.health and usable,
        cordoned,
        tuple(profile.read() for profile in profiles) if card.mode == "mig" else None,
    )


def _registered(vendor: Vendor, text: str) -> list[_Card]:
    if re.match(r"\s*(\[|\{|null)", text):
        cards = decode(text.encode(errors="replace"), list[_Card] | None) or []  # type: ignore[arg-type]
    else:
        cards = [_row(vendor, row.split(",")) for row in text.strip().split(":") if row]
    return sorted(cards, key=lambda card: (card.index, card.id))


def _row(vendor: Vendor, values: list[str]) -> _Card:
    columns, lengths = (_VOLCANO_COLUMNS, (5, 6)) if vendor.volcano else (_COLUMNS, (7, 9))
    if len(values) not in lengths:
        raise InvalidError("", f"a card has {lengths[0]} or {lengths[1]} fields, not {len(values)}")
    fields = {"devcore": "100"} | dict(zip(columns, values, strict=False))
    try:
        return msgspec.convert(fields, _Card, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidError("", str(error).replace("`", "").replace("$.", "")) from None


def _counted(vendor: Vendor, counted: Counted, node: str, capacity: Resources) -> list[_Card]:
    count, memory_mib = capacity[vendor.count], counted.memory_mib
    if not memory_mib:
        cores = capacity.get(vendor.cores, 0)
        count = -(-cores // 100)
        memory_mib = capacity.get(vendor.memory, 0) * vendor.memory_unit_mib * 100 // max(cores, 1)
        if not 0 < memory_mib <= LARGEST or not cores:
            raise InvalidError("", f"it needs a usable {vendor.memory} and {vendor.cores}")
    return [
        _Card(
            f"{node}-{counted.infix}-{i}",
            vendor.word,
            i,
            counted.slots,
            memory_mib,
            100,
            health=True,
        )
        for i in range(min(count, MOST_CARDS + 1))
    ]


def _links(text: str) -> dict[tuple[str, str], int]:
    rows = decode(text.encode(errors="replace"), list[_Links | None] | None)  # type: ignore[arg-type]
    links: dict[tuple[str, str], int] = {}
    for row in filter(None, rows or ()):
        for peer, score in (row.score or {}).items():
            pair = min(row.uuid, peer), max(row.uuid, peer)
            links[pair] = min(links.get(pair, LARGEST), max(score or 0, 0))
    return links
