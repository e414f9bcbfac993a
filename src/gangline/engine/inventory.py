"""Which accelerators a node has and who holds them, however they are advertised."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from gangline.engine.holdings import Holding, allocated, holding_of, part_of
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.engine.plugins.gpushare.fill import Fill
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.model.api import Json
from gangline.model.cards import MOST_CARDS, WHOLE, Card, Load
from gangline.model.devices import Device
from gangline.model.nodes import Node
from gangline.model.policy import Policy
from gangline.model.quantity import Resources
from gangline.model.selectors import BARRING


class Accelerator(Struct, gc=False):
    id: str  # empty where the kubelet picks the card, so that only their number is known
    model: str
    problem: str = ""  # why no new pod can use it
    used: int = 0  # the thousandths of it that no further pod can have
    holders: list[tuple[PodInfo, int]] = []  # with the thousandths of it that each has
    shared: tuple[Card, Load] | None = None


def accelerators_in(policy: Policy, charge: Resources) -> float:
    return sum(units for name, units in charge.items() if policy.is_accelerator(name)) / 1000


class Inventory:
    """The inventory lists each node's accelerators, and the bound pods that hold them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cards, self._devices = ledger.plugin(GpuSharePlugin), ledger.plugin(DraPlugin)

    def residents(self, row: int) -> list[PodInfo]:
        return [info for info in self._ledger.pods_on_node.get(row, ()) if info.pod.node]

    def devices_of(self, info: PodInfo) -> list[Json]:
        """A booked pod's cards and devices, as a plan lists them."""
        assert info.booking
        grants = (*info.booking.grants, *allocated(self._ledger, info))
        return [device for grant in grants for device in grant.devices()]

    def held_by(self, info: PodInfo) -> Holding:
        return holding_of(self._ledger, info)

    def loads(self) -> Iterator[tuple[str, Card, Load]]:
        return self._cards.loads()

    def on(self, row: int) -> list[Accelerator]:
        node, residents = self._ledger.nodes.at[row], self.residents(row)
        if node is None:
            return []
        # A node that runs both a device plugin and a DRA driver lists its cards twice.
        advertised = [*self._shared(row, residents), *_whole(self._ledger.policy, node, residents)]
        return advertised or self._claimed(node, residents)

    def _shared(self, row: int, residents: list[PodInfo]) -> list[Accelerator]:
        node = self._cards.occupancy.at.get(row)
        if node is None:
            return []
        cards = {name: _shared_card(fill) for name, fill in node.fills.items()}
        for info in residents:
            if holding := node.holdings.get(info.pod.uid):
                for name, load in holding.loads.items():
                    cards[name].holders.append((info, node.cards[name].part(load)))
        return list(cards.values())

    def _claimed(self, node: Node, residents: list[PodInfo]) -> list[Accelerator]:
        pools = self._devices.claims.settle().by_reach.get(node.key, {})
        cards: dict[str, Accelerator] = {}
        for (driver, _), pool in sorted(pools.items()):
            if self._ledger.policy.is_accelerator(f"/{driver.partition('.')[0]}"):
                for name, devices in _by_card(pool.devices.values(), node.key).items():
                    cards[name] = Accelerator(name, driver, pool.flaw or _taint_of(devices))
        counted = set[str]()  # several pods may name one claim
        for info, grant in ((e, g) for e in residents for g in allocated(self._ledger, e)):
            for result in grant.allocation.results:
                own = pools.get(result.device[:2])
                device = own.devices.get(result.device) if own and not result.admin else None
                if own and device and (card := cards.get(_card_of(device))):
                    card.holders.append((info, part := part_of(own, device, result)))
                    card.used = min(card.used + part * (grant.key not in counted), WHOLE)
            counted.add(grant.key)
        return list(cards.values())


def _shared_card(fill: Fill) -> Accelerator:
    card, load = fill.card, fill.load
    problems = {
        "it is unhealthy": not card.healthy,
        "it is cordoned": card.cordoned,
        "a pod holds an unknown partition of it": fill.unmapped,
    }
    problem = next((text for text, holds in problems.items() if holds), "")
    used = WHOLE if load.slots >= card.slots else min(card.part(load), WHOLE)
    return Accelerator(card.id, card.model, problem, used * bool(load.slots), shared=(card, load))


def _by_card(devices: Iterable[Device], node: str) -> dict[str, list[Device]]:
    cards: dict[str, list[Device]] = {}
    for device in devices:
        if device.reach == node:
            cards.setdefault(_card_of(device), []).append(device)
    return cards


def _taint_of(partitions: list[Device]) -> str:
    """A card is of use while any of its partitions has no taint."""
    barring = [[t for t in device.taints if t.effect in BARRING] for device in partitions]
    return f"it has the taint {barring[0][0]}" if all(barring) else ""


def _whole(policy: Policy, node: Node, residents: list[PodInfo]) -> Iterator[Accelerator]:
    for resource, total in node.allocatable.items():
        if policy.is_accelerator(resource) and resource not in node.cards.shared:
            shown = min(total, MOST_CARDS)
            asked = (
                (info, min(info.pod.shape.requests.get(resource, 0), shown)) for info in residents
            )
            held = [info for info, cards in asked for _ in range(cards)][:shown]
            yield from (Accelerator("", resource, "", WHOLE, [(info, WHOLE)]) for info in held)
            yield from (Accelerator("", resource) for _ in range(shown - len(held)))


def _card_of(device: Device) -> str:
    """The partitions of one card draw on one set of counters."""
    driver, pool, name = device.id
    return f"{driver}/{pool}/{device.counters[0][0][0] if device.counters else name}"
