"""The cards that a node's device plugins have registered."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from gangline.formats.hami.hooks.table import hook_for
from gangline.formats.hami.protocol import LARGEST, Vendor
from gangline.formats.hami.registers import Host
from gangline.formats.hami.vendors import Vendors
from gangline.formats.wire import Wire, decode
from gangline.model.cards import MOST_CARDS, NO_CARDS, Card, NodeCards
from gangline.model.errors import InvalidError

CORDON = "hami.io/device-cordon"

_Score = Annotated[int, Meta(ge=-LARGEST, le=LARGEST)]


class _Links(Wire):
    uuid: str = ""
    score: dict[str, _Score | None] | None = None


def read_cards(vendors: Vendors, host: Host) -> NodeCards:
    """Never raises: what cannot be read is left out, and named in `problems`."""
    present = [
        vendor
        for vendor in vendors.supported
        if (
            host.capacity.get(vendor.count)
            if vendor.counted
            else vendor.register in host.annotations
        )
    ]
    if not present:
        return NO_CARDS
    cards: list[Card] = []
    links: dict[tuple[str, str], int] = {}
    losses: dict[int, int] = {}
    gains: dict[int, int] = {}
    problems = []
    for vendor in present:
        try:
            own = hook_for(vendor).cards(host)
            _check(cards + own)
        except InvalidError as error:
            source = vendor.register or "status.capacity"
            problems.append(f"{source} is invalid, so its cards are not used: {error}")
            continue
        cards += _as_offered(vendors, vendor, host, own)
        problems += _doubts(vendor, host, own)
        try:
            links |= _links(host.annotations.get(vendor.links) or "null")
        except InvalidError as error:
            problems.append(f"{vendor.links} is invalid, so links count as 0: {error}")
        for key, ratings in zip(vendor.ratings, (losses, gains), strict=True):
            try:
                if text := host.annotations.get(key):
                    ratings |= decode(text.encode(errors="replace"), dict[int, _Score])
            except InvalidError as error:
                problems.append(f"{key} is invalid, so it is not used: {error}")
    limits = {name: amount for name, amount in host.allocatable.items() if name in vendors.details}
    shared = tuple(vendor.count for vendor in present)
    return NodeCards(tuple(cards), links, limits, shared, tuple(problems), losses, gains)


def _check(cards: list[Card]) -> None:
    if len(cards) > MOST_CARDS:
        raise InvalidError("", f"a node may have at most {MOST_CARDS} cards")
    if len({card.id for card in cards}) < len(cards):
        raise InvalidError("id", "two cards have the same, or two device plugins offer one card")


def _as_offered(vendors: Vendors, vendor: Vendor, host: Host, cards: list[Card]) -> list[Card]:
    """A node that the selector leaves out keeps its cards, as pods may still hold them."""
    needed = (vendor.count, vendor.memory, vendor.cores) if vendor.volcano else (vendor.count,)
    usable = all(host.allocatable.get(resource) for resource in needed)
    selected = vendors.node_labels.items() <= host.labels.items()
    cordoned = {part.strip() for part in host.annotations.get(CORDON, "").split(",")}
    return [
        replace(card, healthy=card.healthy and usable, cordoned=card.id in cordoned or not selected)
        for card in cards
    ]


def _doubts(vendor: Vendor, host: Host, cards: list[Card]) -> list[str]:
    doubts = [
        f"a second device plugin offers {rival}, so it may give out the cards in "
        f"{vendor.register} too"
        for rival in vendor.rivals
        if host.allocatable.get(rival)
    ]
    if any(card.profiles == () for card in cards):
        lacking = f"{vendor.register} lists no migProfiles"
        if vendor.volcano:
            lacking = "the device config has no knownMigGeometries for this model"
        doubts.append(f"{lacking}, so MIG cards are not used")
    return doubts


def _links(text: str) -> dict[tuple[str, str], int]:
    rows = decode(text.encode(errors="replace"), list[_Links | None] | None)  # type: ignore[arg-type]
    links: dict[tuple[str, str], int] = {}
    for row in filter(None, rows or ()):
        for peer, score in (row.score or {}).items():
            pair = min(row.uuid, peer), max(row.uuid, peer)
            links[pair] = min(links.get(pair, LARGEST), max(score or 0, 0))
    return links
