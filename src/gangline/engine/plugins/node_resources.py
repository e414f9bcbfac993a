"""CPU, memory, pod slots and every other counted resource."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from gangline.engine.ledger.index import Capacity
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Rows, Thousandths, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import UNLIMITED, Check, Checker, Filter, Obstacle, offered
from gangline.engine.work import Cycle
from gangline.model.quantity import Resources, add, in_thousandths, say
from gangline.model.reasons import ClusterEvent, Reason


def how_many(requests: Resources, room: Mapping[str, Vector], size: int, rows: Rows) -> Vector:
    """How many times the requests go into each node's room."""
    most: Vector | None = None
    for resource, units in requests.items():
        if resource not in room:
            return np.zeros(size, np.int64)[rows]
        fit = room[resource][rows] // units
        most = fit if most is None else np.minimum(most, fit, out=most)
    assert most is not None  # every pod takes a pod slot
    return np.maximum(most, 0, out=most)


class NodeResourcesPlugin(Checker, Capacity):
    def capacity(self, total: dict[str, int]) -> None:
        ledger = self.ledger
        usable = ledger.nodes.usable
        for resource, allocatable in ledger.allocatable.items():
            # An unusable node offers nothing more, but what runs there is still charged.
            unoffered = np.maximum(ledger.free[resource][~usable], 0)
            units = int(allocatable.sum(dtype=float) - unoffered.sum(dtype=float))
            add(total, in_thousandths({resource: units}))

    def by_node(self, resource: str, amounts: Thousandths) -> None:
        if resource in self.ledger.allocatable:
            amounts += self.ledger.allocatable[resource] * float(
                in_thousandths({resource: 1})[resource]
            )

    def check(self, cycle: Cycle, info: PodInfo) -> Check:
        ledger, shape = self.ledger, info.pod.shape
        return ledger.nodes.recent(shape, lambda: Fit(ledger, shape.requests))


class Fit(Filter):
    """This filter counts how many times a pod's requests fit into each node's free resources."""

    plain = lasting = True

    def __init__(self, ledger: Ledger, requests: Resources) -> None:
        self._ledger, self._requests = ledger, requests
        self.wake = tuple([offered(name) for name in requests if "/" in name])

    def room(self, rows: Rows) -> Vector:
        return how_many(self._requests, self._ledger.free, self._ledger.nodes.size, rows)

    def room_at(self, row: int) -> int:
        free, most = self._ledger.free, UNLIMITED
        for resource, units in self._requests.items():
            fit = free[resource].item(row) // units if resource in free else 0
            if fit <= 0:
                return 0
            most = min(most, fit)
        return most

    def ceiling(self) -> Vector:
        nodes, allocatable = self._ledger.nodes, self._ledger.allocatable
        return nodes.recent(self, lambda: how_many(self._requests, allocatable, nodes.size, ALL))

    def room_with(self, freed: Mapping[str, Vector]) -> Vector:
        """What `room` would be if these amounts came free."""
        free = self._ledger.free
        room = {name: free[name] + freed.get(name, 0) for name in self._requests if name in free}
        return how_many(self._requests, room, self._ledger.nodes.size, ALL)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        ledger, amounts = self._ledger, self._in_words
        if not self.ceiling()[ledger.nodes.present].all():
            for name, amount in amounts.items():
                small = ledger.allocatable[name] < self._requests[name]
                yield Obstacle(small, Reason.NEVER_FITS, f"too small for {amount}")
        for name in filter(ledger.free.__contains__, amounts):
            short = ledger.free[name] < self._requests[name]
            yield Obstacle(
                short, Reason.NO_ROOM, f"without {amounts[name]} free", (ClusterEvent.ROOM,)
            )

    @cached_property
    def _in_words(self) -> dict[str, str]:
        """The scarcest kind of resource comes first, and so takes the blame."""
        amounts = in_thousandths(self._requests)
        names = sorted(amounts, key=lambda name: ("/" not in name, name))
        return {name: say(name, amounts[name]) for name in names}
