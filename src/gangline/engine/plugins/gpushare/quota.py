"""A ResourceQuota's limits on the memory and cores of cards, which Kubernetes does not enforce."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.plugins.gpushare.index import CardIndex
from gangline.engine.plugins.interface import UNLIMITED, Obstacle
from gangline.model.cards import CardAsk
from gangline.model.quantity import Resources, say
from gangline.model.reasons import ClusterEvent, Reason


class Quota:
    """This applies a namespace's ResourceQuotas on card memory and cores to one kind of pod."""

    def __init__(self, index: CardIndex, namespace: str, ask: CardAsk) -> None:
        self._index, self._namespace, self._ask = index, namespace, ask
        self.limits = [
            (key, resource, quota.hard[f"limits.{resource}"])
            for key, quota in sorted(index.quotas.get(namespace, {}).items())
            for resource in (ask.units.memory, ask.units.cores)
            if f"limits.{resource}" in quota.hard
        ]

    def _left(self, resource: str, hard: int) -> int:
        return max(hard - self._index.used.get(self._namespace, {}).get(resource, 0), 0)

    @cached_property
    def _charges(self) -> tuple[list[Resources], Vector]:
        """The least that the pod costs on each size of card, and each node's size."""
        cards, sizes = self._index.sizes(self._ask.units.count)
        return [self._ask.least_charge(card) if card else {} for card in cards], sizes

    def room(self) -> Vector:
        charges, sizes = self._charges
        most = [
            min(
                (
                    self._left(name, hard) // charge[name]
                    for _, name, hard in self.limits
                    if name in charge
                ),
                default=UNLIMITED,
            )
            for charge in charges
        ]
        return np.minimum(most, UNLIMITED)[sizes]

    def obstacles(self) -> Iterator[Obstacle]:
        if self.limits:
            charges, sizes = self._charges
            found = (self.obstacle(charge, sizes == size) for size, charge in enumerate(charges))
            yield from filter(None, found)

    def obstacle(self, charge: Resources, nodes: Mask) -> Obstacle | None:
        for key, resource, hard in self.limits:
            if (needed := charge.get(resource, 0)) > (left := self._left(resource, hard)):
                text = (
                    f"where the pod would take {say(resource, needed)}, "
                    f"and ResourceQuota {key} has {left // 1000} left (ResourceQuotaNotFit)"
                )
                return Obstacle(nodes, Reason.NAMESPACE_QUOTA, text, (ClusterEvent.QUOTA,))
        return None
