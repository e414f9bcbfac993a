"""Keeps pods off the models of card that other pods insist on, while another model will do.

Suppose that a tenth of the cards are T4s, and that pods which accept only a T4 hold a tenth of
all that is held. If the cluster fills up with more of the same, such pods will need every T4.
The model's scarcity is then 1, and a pod that takes any model should go elsewhere first.
"""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from gangline.engine.ledger.nodes import Vector
from gangline.engine.plugins.gpushare.demands import CardDemand, rough
from gangline.engine.plugins.interface import SCORE
from gangline.engine.work import Meter
from gangline.model.cards import WHOLE, Card
from gangline.model.containers import Cache, tally

Models = frozenset[Card]

# What a whole card costs if its model's scarcity is 1. A higher price keeps more such cards for
# those who need them, but outweighs fragmentation, so that a full cluster holds less.
_HIGHEST_PRICE = SCORE // 2
_CACHED_DEMANDS = 4096


class Scarcity:
    """This class compares the demand for each model of shared card with its supply."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._cards: dict[Card, int] = {}
        self._pods: dict[CardDemand, int] = {}
        self._reaches = Cache(_CACHED_DEMANDS)
        # Thousandths of cards, by the models that their holders accept. None until it is needed.
        self._held: dict[Models, int] | None = None
        self._prices: dict[Card | None, int] | None = None

    def supply(self, model: Card, cards: int) -> None:
        if tally(self._cards, model, cards) in (0, cards):  # the first of its model, or the last
            self._reaches.clear()
            self._held = None
        self._prices = None

    def count(self, demand: CardDemand, pods: int) -> None:
        tally(self._pods, demand, pods)
        if self._held is not None:
            models, size = self._reach(demand)
            after = tally(self._held, models, pods * size)
            # Amounts are rounded, so that prices seldom change.
            if rough(after) != rough(after - pods * size):
                self._prices = None

    def penalties(self, demand: CardDemand, cards: Iterable[Card | None]) -> Vector | None:
        """What a pod's score loses on each of these models, or None where none is scarce."""
        if len(self._cards) < 2 or not demand.count:
            return None
        if self._prices is None:
            self._prices = self._price()
        if not (prices := self._prices):
            return None
        models, size = self._reach(demand)
        # A pod that has only scarce models to choose from pays just the difference.
        least = min((prices.get(model, 0) for model in models), default=0)
        extra = [max(prices.get(card, 0) - least, 0) for card in cards]
        return np.array(extra, np.int64) * min(size, WHOLE) // WHOLE

    def _reach(self, demand: CardDemand) -> tuple[Models, int]:
        """The models that a pod accepts, and how much it takes of the smallest."""

        def find() -> tuple[Models, int]:
            self._meter.add(3 * len(self._cards))
            models = frozenset(filter(demand.suits, self._cards))
            return models, demand.count * max(map(demand.part_of, models), default=0)

        return self._reaches.fetch(replace(demand, cpu=0, memory=0), find)

    def _price(self) -> dict[Card | None, int]:
        if self._held is None:
            self._held = {}
            for demand, pods in self._pods.items():
                models, size = self._reach(demand)
                tally(self._held, models, pods * size)
        self._meter.add(5 + len(self._held) * len(self._cards))
        everything, cards = sum(map(rough, self._held.values())), sum(self._cards.values())
        wanted: dict[Card | None, int] = {}  # thousandths of each model's cards
        for models, held in self._held.items():
            if len(models) < len(self._cards):
                accepted = sum(self._cards[model] for model in models)
                for model in models:
                    tally(wanted, model, WHOLE * rough(held) * cards // (everything * accepted))
        return {model: _HIGHEST_PRICE * min(n, WHOLE) // WHOLE for model, n in wanted.items()}
