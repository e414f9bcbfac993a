"""Extended resources that a device class answers to, on nodes with no device plugin for them."""

from collections.abc import Callable

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.plugins.dra.demand import Demand, DeviceFilter, demand
from gangline.engine.plugins.dra.supply import TOTAL, DeviceSupply
from gangline.model.devices import Ask, ClaimSpec, DeviceClass
from gangline.model.pods import Pod


class Extended:
    """This class serves extended resources from DRA devices, on nodes with no device plugin.

    It adds one to such a node's allocatable for each device, so that the resource's own fit, score
    and preemption need not know. The device check says which devices are free.
    """

    def __init__(self, ledger: Ledger, supply: Callable[[DeviceFilter], DeviceSupply]) -> None:
        self.classes: dict[str, DeviceClass] = {}  # by resource
        self._ledger, self._supply = ledger, supply
        self._lent = ledger.nodes.columns()

    def read_classes(self) -> None:
        """On a clash the newest class wins, and then the first by name."""
        classes = sorted(self._ledger.all(DeviceClass).values(), key=lambda c: (-c.created, c.key))
        self.classes = {name: each for each in reversed(classes) for name in each.resources}
        for resource in self._lent.keys() - self.classes.keys():
            self._set(resource, np.zeros(self._ledger.nodes.size, np.int64))

    def asks(self, pod: Pod) -> dict[str, Ask]:
        """By resource."""
        return {
            resource: Ask(resource, self.classes[resource].key, units)
            for resource, units in pod.shape.requests.items()
            if resource in self.classes
        }

    def demand(self, asks: tuple[Ask, ...]) -> Demand:
        return demand(ClaimSpec(tuple((ask,) for ask in asks)), self._ledger.all(DeviceClass))

    def plugged(self, resource: str) -> Mask:
        return self._ledger.nodes.where(("offers", resource), lambda n: n.allocatable.get(resource))

    def lend(self, resource: str) -> Vector:
        supply = self._supply(DeviceFilter(self.classes[resource].selectors))
        self._set(resource, supply.counts[TOTAL] * ~self.plugged(resource))
        return self._lent[resource]

    def _set(self, resource: str, amounts: Vector) -> None:
        change = amounts - self._lent[resource]
        if change.any():
            self._lent.open(resource)[:] = amounts
            self._lent.prune(resource)
            self._ledger.lend(resource, change)
