"""Who holds what on the nodes that share their cards."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from gangline.engine.ledger.nodes import Nodes
from gangline.engine.plugins.gpushare.fill import Fill, Holding, fill_cards, holding
from gangline.engine.plugins.gpushare.fit import FIELDS, Cards, CardTypes
from gangline.engine.work import Budget, Meter
from gangline.model.cards import WHOLE, Card, CardAsk, NodeCards
from gangline.model.pods import Grant, Held, held_in
from gangline.model.quantity import add

_NOTHING = Held()
_FEW_NODES = 64


class SharedNode:
    """This holds the cards that one node has registered for sharing, and each pod's shares."""

    def __init__(self, registered: NodeCards) -> None:
        self.registered = registered
        self.cards: dict[str, Card] = {card.id: card for card in registered.cards}
        # By resource, the smallest card.
        self.models: dict[str, Card] = {
            card.units.count: card.anonymous()
            for card in sorted(registered.cards, key=lambda card: -card.memory_mib)
        }
        # Equal for nodes whose cards differ only in their ids.
        self.layout = tuple(replace(card, id="") for card in registered.cards)
        self._holdings: dict[str, Holding] = {}
        self._settled: tuple[dict[str, Fill], dict[str, Holding]] | None = None
        self._is_stale, self._changed = False, set[str]()  # since it was settled, and which cards

    def holding(self, ask: CardAsk | None, grants: tuple[Grant, ...]) -> Holding:
        held = held_in(grants) or _NOTHING
        shared = ask is not None and ask.units.count in self.registered.shared
        return holding(ask if shared else None, held, self.cards)

    def charge(self, ask: CardAsk | None, grants: tuple[Grant, ...]) -> dict[str, int]:
        """What a pod costs here: its parts of cards, and their memory and cores."""
        held = self.holding(ask, grants)
        charge: dict[str, int] = {}
        for name, load in held.loads.items():
            card = self.cards[name]
            add(charge, card.units.charge(min(card.part(load), WHOLE), load))
        if ask and held.unplaced:
            unplaced = replace(ask, requests=held.unplaced)
            add(charge, unplaced.least_charge(self.models.get(ask.units.count)))
        return charge

    def put(self, uid: str, held: Holding | None) -> None:
        old = self._holdings.pop(uid, None)
        if held is not None:
            self._holdings[uid] = held
        for each in filter(None, (old, held)):
            self._changed.update(each.loads)
            if each.unplaced:
                self._settled = None
        self._is_stale = True

    @property
    def fills(self) -> dict[str, Fill]:
        return self._settle()[0]

    @property
    def holdings(self) -> dict[str, Holding]:
        """By pod UID."""
        return self._settle()[1]

    def _settle(self) -> tuple[dict[str, Fill], dict[str, Holding]]:
        if self._settled is None or self._is_stale:
            before = self._settled[0] if self._settled else {}
            kept = {card: fill for card, fill in before.items() if card not in self._changed}
            self._settled = fill_cards(self.registered.cards, self._holdings, kept)
            self._changed.clear()
            self._is_stale = False
        return self._settled


class Occupancy:
    """This holds the sharing nodes by row, and their cards as arrays that are updated on use."""

    def __init__(self, nodes: Nodes, meter: Meter) -> None:
        self.at: dict[int, SharedNode] = {}
        self.types = CardTypes()
        self._nodes, self._meter = nodes, meter
        self._now: Cards = np.zeros((FIELDS, 0, 0), np.int64)
        self._empty: Cards = self._now.copy()
        self._stale: set[int] = set()
        self._replaced: set[int] = set()

    def register(self, row: int, cards: NodeCards) -> None:
        """Starts the node afresh, with no holders."""
        if cards.shared:
            self.at[row] = SharedNode(cards)
        else:
            self.at.pop(row, None)
        self._stale.add(row)
        self._replaced.add(row)

    def put(self, row: int, uid: str, held: Holding | None) -> None:
        self.at[row].put(uid, held)
        self._stale.add(row)

    def cards(self) -> Cards:
        self._refresh(self._meter.add)
        return self._now

    def empty_cards(self) -> Cards:
        self._refresh(self._meter.add)
        return self._empty

    def prepare(self, budget: Budget) -> None:
        """This updates many nodes ahead of use. If the budget ends, the next call goes on."""
        if len(self._stale) > _FEW_NODES:
            self._refresh(budget.invest)

    def _refresh(self, charge: Callable[[int], None]) -> None:
        _, width, size = self._now.shape
        if self._replaced or size < self._nodes.size:
            counts = (len(self.at[row].cards) for row in self._replaced if row in self.at)
            more = (0, 0), (0, max([width, *counts]) - width), (0, self._nodes.size - size)
            if more[1][1] or more[2][1]:
                self._now, self._empty = np.pad(self._now, more), np.pad(self._empty, more)
        while self._stale:
            node = self.at.get(row := self._stale.pop())
            fills = [*node.fills.values()] if node else []
            self._write(self._now, row, fills)
            if row in self._replaced:
                self._replaced.remove(row)
                self._write(self._empty, row, [Fill(fill.card) for fill in fills])
            charge(15 + 4 * len(fills) + 2 * len(node.holdings if node else ()))

    def _write(self, cards: Cards, row: int, fills: list[Fill]) -> None:
        cards[:, len(fills) :, row] = 0
        cards[:, : len(fills), row] = self.types.encode(fills)
