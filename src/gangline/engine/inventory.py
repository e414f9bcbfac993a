"""Which accelerators a node has and who holds them, however they are advertised."""

from collections.abc import Iterator

from msgspec import Struct

from gangline.engine.holdings import Holding, allocated, holding_of, part_of
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.model.api import Json
from gangline.model.cards import MOST_CARDS, WHOLE, Card, Load
from gangline.model.devices import Device
from gangline.model.nodes import Node
from gangline.model.policy import Policy
from gangline.model.quantity import Resources


class Accelerator(Struct, gc=False):
    id: str  # empty where the kubelet picks the card, so that only their number is known
    model: str
    healthy: bool = True
    holders: list[tuple[PodInfo, int]] = []  # with the thousandths of it that each has

    @property
    def used(self) -> int:
        return min(sum([part for _, part in self.holders]), WHOLE)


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
        cards = {
            name: Accelerator(name, card.model, card.healthy and not card.cordoned)
            for name, card in node.cards.items()
        }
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
                for name in map(_card_of, pool.offered[node.key]):
                    cards[name] = Accelerator(name, driver, not pool.flaw)
        grants = {g.key: (info, g) for info in residents for g in allocated(self._ledger, info)}
        for info, grant in grants.values():
            for result in grant.allocation.results:
                own = pools.get(result.device[:2])
                device = own.devices.get(result.device) if own and not result.admin else None
                if own and device and _card_of(device) in cards:
                    cards[_card_of(device)].holders.append((info, part_of(own, device, result)))
        return list(cards.values())


def _whole(policy: Policy, node: Node, residents: list[PodInfo]) -> Iterator[Accelerator]:
    for resource, total in node.allocatable.items():
        if policy.is_accelerator(resource) and resource not in node.cards.shared:
            shown = min(total, MOST_CARDS)
            asked = (
                (info, min(info.pod.shape.requests.get(resource, 0), shown)) for info in residents
            )
            held = [info for info, cards in asked for _ in range(cards)][:shown]
            yield from (Accelerator("", resource, True, [(info, WHOLE)]) for info in held)
            yield from (Accelerator("", resource) for _ in range(shown - len(held)))


def _card_of(device: Device) -> str:
    """The partitions of one card draw on one set of counters."""
    driver, pool, name = device.id
    return f"{driver}/{pool}/{device.counters[0][0][0] if device.counters else name}"
