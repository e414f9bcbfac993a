"""Topology spread constraints."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import SCORE, UNLIMITED, Check, Filter, Obstacle, Score
from gangline.engine.plugins.interpod.domains import Domains, capacity, divide
from gangline.engine.plugins.interpod.index import (
    EVICTING,
    NOMINATED,
    PLACED,
    AffinityIndex,
    InterPodPlugin,
    MatchingPods,
)
from gangline.engine.plugins.node_affinity import selected, untolerated
from gangline.engine.work import Budget, Cycle
from gangline.model.affinity import Spread
from gangline.model.pods import Shape
from gangline.model.reasons import Reason
from gangline.model.selectors import BARRING
from gangline.model.wording import count

# A nominated pod fills its domain, but may never be bound, so it does not raise the minimum.
_PRESENT = PLACED | EVICTING
_EXPECTED = _PRESENT | NOMINATED


class SpreadCount(NamedTuple):
    spread: Spread
    domains: Domains
    matched: MatchingPods
    joins: bool  # whether the pod itself is counted


def _constraints(
    index: AffinityIndex, budget: Budget, info: PodInfo, hard: bool
) -> list[SpreadCount]:
    shape = info.pod.shape
    spreads = [s for s in shape.inter_pod.spread if s.hard is hard] if shape.inter_pod else []
    keys = tuple(spread.key for spread in spreads)
    return [
        SpreadCount(
            spread,
            _domains(index.ledger.nodes, shape, spread, keys, budget),
            index.matching((spread.pods,), budget),
            index.matches((spread.pods,), info.pod),
        )
        for spread in spreads
    ]


def _domains(
    nodes: Nodes, shape: Shape, spread: Spread, keys: tuple[str, ...], budget: Budget
) -> Domains:
    """Only nodes with the keys of all the constraints count, and only those the policies admit."""

    def make() -> Domains:
        budget.spend(len(keys) * (3 + nodes.size // 500))
        among = (
            selected(nodes, shape, budget) if spread.honours_node_affinity else nodes.present
        ).copy()
        for key in keys:
            among &= nodes.label(key)[0] > 0
        if spread.honours_taints:
            for _, mask in untolerated(nodes, shape, budget, *BARRING):
                among &= ~mask
        return divide(nodes, spread.key, among, budget)

    affinity = spread.honours_node_affinity and (shape.node_selector, shape.node_affinity)
    tolerations = spread.honours_taints and shape.tolerations
    return nodes.cached(("spread", spread.key, keys, affinity, tolerations), make)


class SpreadPlugin(InterPodPlugin):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        constraints = info.pod.shape.inter_pod and _constraints(
            self.index, cycle.budget, info, hard=True
        )
        return Skew(self.index, cycle, info, constraints) if constraints else None


class Skew(Filter):
    """This filter enforces the topology spread constraints that say DoNotSchedule."""

    coupled = precise = True

    def __init__(
        self, index: AffinityIndex, cycle: Cycle, info: PodInfo, constraints: list[SpreadCount]
    ) -> None:
        self._index, self._info, self._constraints = index, info, constraints
        self._cycle, self._tally = cycle, partial(index.tally, budget=cycle.budget)
        self.passes = len(constraints)
        inside: Mask = np.logical_and.reduce([c.domains.inside for c in constraints])
        self._room: Vector = inside * UNLIMITED
        for matched in (constraint.matched for constraint in constraints):
            self.wake += (matched.topic(_EXPECTED, -1), matched.topic(_PRESENT, 1))

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def room_at(self, row: int) -> int:
        return self._room.item(row)

    def admits(self, sample: PodInfo, row: int) -> bool:
        for constraint in self._constraints:
            spread, domains, matched, joins = constraint
            domain = domains.ids.item(row)
            over = self._tally(matched, domains, _EXPECTED).item(domain) + joins - spread.max_skew
            if not domain or (over > 0 and over > self._minimum(constraint)):
                return False
        return True

    def ceiling(self) -> Vector:
        return self._room

    def _minimum(self, constraint: SpreadCount) -> int:
        if _too_few(constraint):
            return 0
        return int(self._tally(constraint.matched, constraint.domains, _PRESENT)[1:].min())

    def _allowed(self, constraint: SpreadCount) -> Mask:
        """By domain."""
        spread, domains, matched, joins = constraint
        most = self._minimum(constraint) + spread.max_skew - joins
        allowed = self._tally(matched, domains, _EXPECTED) <= most
        allowed[0] = False
        return allowed

    def gate(self, info: PodInfo) -> Mask:
        first, *others = [self._allowed(c).take(c.domains.ids) for c in self._constraints]
        for other in others:
            first &= other
        return first

    @cached_property
    def _capping(self) -> list[SpreadCount]:
        """Only these pods can raise the minimum of these constraints."""
        helped = partial(self._index.helped, cycle=self._cycle, info=self._info)
        return [c for c in self._constraints if c.joins and not helped((c.spread.pods,))]

    @cached_property
    def _capacity(self) -> Callable[[], Vector]:
        return capacity(self._index.ledger, self._cycle, self._info)

    def most_in(self, room: Vector) -> int:
        """Evictions may empty every domain, but cannot raise the one that can hold the fewest."""
        most = UNLIMITED
        for constraint in self._capping:
            free = constraint.domains.total(room)[1:]
            most = min(most, int(np.minimum(free, self._top(constraint, free)).sum()))
        return most

    def _top(self, constraint: SpreadCount, free: Vector) -> int:
        """No domain can come to have more pods than this, if each has room for `free` more."""
        spread, domains, matched, _ = constraint
        reach = self._tally(matched, domains, _PRESENT)[1:] + free
        return spread.max_skew + (0 if _too_few(constraint) else int(reach.min()))

    def limit(self) -> int:
        """The domain that can hold the fewest caps all the others."""
        if len(self._info.job.pods) == 1 or not self._capping:
            return UNLIMITED  # the gate says it all
        room, most = self._capacity(), UNLIMITED
        for constraint in self._capping:
            _, domains, matched, _ = constraint
            free = domains.total(room)[1:]
            below = self._top(constraint, free) - self._tally(matched, domains, _EXPECTED)[1:]
            most = min(most, int(np.minimum(np.maximum(below, 0), free).sum()))
        return most

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        for constraint in self._constraints:
            yield constraint.domains.unlabelled(self._index.ledger.nodes, "topology spread")
        for constraint in self._constraints:
            spread, domains, matched, _ = constraint
            self._cycle.budget.spend(30 + len(domains.values) // 3)
            if _too_few(constraint):
                found = count(len(domains.values) - 1, "domain")
                cause = f"minDomains is {spread.min_domains}, and {domains.key} has {found}"
            else:
                counts = self._tally(matched, domains, _PRESENT)
                lowest = np.flatnonzero(counts[1:] == counts[1:].min()) + 1
                name = min(map(domains.name, lowest.tolist()))
                cause = f"{name} has {count(self._minimum(constraint), 'such pod')}"
            skew = f"maxSkew {spread.max_skew}"
            text = f"where the topology spread of {spread.pods} would pass {skew} ({cause})"
            closed = ~self._allowed(constraint)[domains.ids] & domains.inside
            yield Obstacle(closed, Reason.TOPOLOGY_SPREAD, text)


def _too_few(constraint: SpreadCount) -> bool:
    return len(constraint.domains.values) - 1 < constraint.spread.min_domains


class EvennessPlugin(InterPodPlugin):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        wanted = info.pod.shape.inter_pod and self.ledger.policy.spread_weight
        constraints = wanted and _constraints(self.index, cycle.budget, info, hard=False)
        return Evenness(self.index, cycle, constraints) if constraints else None


class Evenness(Score):
    """ScheduleAnyway: the emptiest domains score best, and nodes in none score worst."""

    plain = precise = True

    def __init__(self, index: AffinityIndex, cycle: Cycle, constraints: list[SpreadCount]) -> None:
        self._index, self._constraints, self.passes = index, constraints, 2 * len(constraints)
        self._tally = partial(index.tally, budget=cycle.budget)
        self.coupled = any(constraint.joins for constraint in constraints)

    def score(self, rows: Rows) -> Vector:
        costs, span = [], 0.0
        for spread, domains, matched, _ in self._constraints:
            counts = self._tally(matched, domains, _EXPECTED)
            # A pod counts for more among many domains, since each holds fewer.
            cost = (counts - counts[1:].min(initial=counts.max())) * math.log(len(counts) + 1)
            cost[0] = cost.max() + 1
            span += cost[0] + spread.max_skew - 1
            costs.append(cost)
        scale = -self._index.ledger.policy.spread_weight * SCORE / span
        first, *others = (
            (cost * scale).astype(np.int64)[constraint.domains.ids[rows]]
            for cost, constraint in zip(costs, self._constraints, strict=True)
        )
        total: Vector = sum(others, first)
        return total
