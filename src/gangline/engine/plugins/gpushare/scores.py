"""Keeps the fragmentation scores in step with the ledger, for shared and unshared cards alike."""

from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.plugins.gpushare.demands import CardDemand
from gangline.engine.plugins.gpushare.fragmentation import Fragmentation, NodeState
from gangline.engine.plugins.gpushare.occupancy import Occupancy
from gangline.model.accelerators import is_accelerator
from gangline.model.cards import MOST_CARDS, WHOLE, Card, Container, NameFilter
from gangline.model.nodes import Node
from gangline.model.pods import Shape
from gangline.model.quantity import CPU, MEMORY

_NOTHING_FREE = NodeState(None, 0, 0, ())
_ANY_CONTAINER = Container(0, "")
_SPARE_STATES = 4096


class Scores:
    """This class keeps each node's free accelerators up to date for `Fragmentation` to score."""

    def __init__(self, ledger: Ledger, occupancy: Occupancy) -> None:
        self._ledger = ledger
        self._occupancy = occupancy
        self._fragmentations: dict[str, Fragmentation] = {}
        # By resource, each node's state number.
        self._states = ledger.nodes.columns()
        self._allocatable = ledger.nodes.columns()
        self._nodes_version = -1
        # Booking is the hot path, so it only notes what to catch up on.
        self.stale: set[int] = set()
        self.arrivals: dict[Shape, int] = {}

    def node_changed(self, row: int, node: Node | None) -> None:
        self.stale.add(row)
        if node:
            for resource in node.cards.shared:
                self._fragmentation(resource)

    def supply(self, model: Card, cards: int) -> None:
        self._fragmentation(model.units.count).scarcity.supply(model, cards)

    def score(self, shape: Shape, rows: Rows) -> Vector | None:
        self._catch_up()
        # A pod without accelerators fragments them too, by taking the CPU that they need.
        demands = _demands(shape, self._ledger.policy.accelerators) or dict.fromkeys(
            self._fragmentations, _host_demand(shape)
        )
        total = None
        for resource, demand in demands.items():
            if fragmentation := self._fragmentations.get(resource):
                scores = fragmentation.scores(demand, self._states[resource][rows])
                total = scores if total is None else total + scores
        return total

    def aim(self, shape: Shape, resource: str, row: int) -> int:
        """This returns how much is free on the card where the pod adds least fragmentation."""
        self._catch_up()
        state = self._states[resource].item(row)
        return self._fragmentations[resource].aim(
            _demands(shape, self._ledger.policy.accelerators)[resource], state
        )

    def _fragmentation(self, resource: str) -> Fragmentation:
        if resource not in self._fragmentations:
            self._fragmentations[resource] = Fragmentation(self._ledger.meter)
        return self._fragmentations[resource]

    def _catch_up(self) -> None:
        for shape, pods in self.arrivals.items():
            for resource, demand in _demands(shape, self._ledger.policy.accelerators).items():
                self._fragmentation(resource).count(demand, pods)
        work = 4 * len(self.arrivals)
        self.arrivals.clear()
        self._notice_lending()
        self._forget_unused()
        size = self._ledger.nodes.size
        for resource, fragmentation in self._fragmentations.items():
            rows = self.stale
            if fragmentation.spare <= len(rows):
                fragmentation.forget_states(size + _SPARE_STATES)
                fragmentation.number(_NOTHING_FREE)  # 0, which is also what new rows start with
                rows = rows | set(np.flatnonzero(self._ledger.allocatable[resource]).tolist())
                self._states.pop(resource, None)
            states = self._states.open(resource)
            for row in rows:
                states[row] = fragmentation.number(self._state(resource, row))
            work += 5 * len(rows)
        self.stale.clear()
        self._ledger.meter.add(work)

    def _forget_unused(self) -> None:
        for resource in self._fragmentations.keys() - self._ledger.allocatable.keys():
            nodes = self._occupancy.at.values()
            if not (
                self._fragmentations[resource].in_demand
                or any(resource in node.registered.shared for node in nodes)
            ):
                del self._fragmentations[resource]
                self._states.pop(resource, None)
                self._allocatable.pop(resource, None)

    def _notice_lending(self) -> None:
        """The DRA plugin can add to a node's allocatable, which only `nodes.version` shows."""
        if self._nodes_version == self._ledger.nodes.version:
            return
        self._nodes_version = self._ledger.nodes.version
        for resource in filter(self._ledger.policy.is_accelerator, self._ledger.allocatable):
            allocatable = self._ledger.allocatable[resource]
            self._fragmentation(resource)
            self.stale.update(np.flatnonzero(allocatable != self._allocatable[resource]).tolist())
            self._allocatable.open(resource)[:] = allocatable

    def _state(self, resource: str, row: int) -> NodeState:
        free = self._ledger.free
        shared = self._occupancy.at.get(row)
        if shared and resource in shared.registered.shared:
            card = shared.models.get(resource)
            fills = (fill for fill in shared.fills.values() if fill.card.units.count == resource)
            parts = tuple(sorted(filter(None, (fill.free for fill in fills))))
        else:
            card, parts = None, (WHOLE,) * min(free[resource].item(row), MOST_CARDS)
        if not parts:
            return _NOTHING_FREE
        return NodeState(card, free[CPU].item(row), free[MEMORY].item(row), parts)


def _host_demand(shape: Shape) -> CardDemand:
    return CardDemand(shape.requests.get(CPU, 0), shape.requests.get(MEMORY, 0))


@lru_cache(maxsize=4096)
def _demands(shape: Shape, accelerators: frozenset[str]) -> dict[str, CardDemand]:
    """By resource. Empty for a pod that asks for no accelerator."""
    host = _host_demand(shape)
    demands = {
        resource: replace(host, count=min(count, MOST_CARDS + 1))
        for resource, count in shape.requests.items()
        if count and is_accelerator(resource, accelerators)
    }
    if ask := shape.cards:
        # Several containers are judged by the largest, unless they all take whole cards.
        largest = max(ask.requests, key=lambda one: (one.memory_percent, one.memory_mib, one.cores))
        count = shape.requests[ask.units.count] if ask.plain else largest.count
        demands[ask.units.count] = replace(
            host,
            count=min(count, MOST_CARDS + 1),
            request=replace(largest, container=_ANY_CONTAINER, count=1),
            filter=replace(ask.filter, ids=NameFilter()),
            plain=ask.plain,
        )
    return demands
