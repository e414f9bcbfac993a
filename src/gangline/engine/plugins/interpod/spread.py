"""Topology spread constraints."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.records import Entry
from gangline.engine.plugins.interface import SCORE, UNLIMITED, Check, Obstacle
from gangline.engine.plugins.interpod.domains import Domains, capacity, divide
from gangline.engine.plugins.interpod.index import (
    EVICTING,
    PLACED,
    PROMISED,
    Census,
    CensusRule,
    Crowd,
)
from gangline.engine.plugins.node_affinity import selected, untolerated
from gangline.model.affinity import Spread
from gangline.model.pods import Shape
from gangline.model.reasons import Reason, count

# A promise fills its domain, but may never be kept, so it does not raise the minimum.
_PRESENT = PLACED | EVICTING
_EXPECTED = _PRESENT | PROMISED


class Constraint(NamedTuple):
    spread: Spread
    domains: Domains
    crowd: Crowd
    joins: bool  # whether the pod itself is counted


def _constraints(census: Census, entry: Entry, hard: bool) -> list[Constraint]:
    shape = entry.pod.shape
    spreads = [s for s in shape.company.spread if s.hard is hard] if shape.company else []
    keys = tuple(spread.key for spread in spreads)
    return [
        Constraint(
            spread,
            _domains(census.ledger.nodes, shape, spread, keys),
            census.matching((spread.pods,)),
            census.matches((spread.pods,), entry.pod),
        )
        for spread in spreads
    ]


def _domains(nodes: Nodes, shape: Shape, spread: Spread, keys: tuple[str, ...]) -> Domains:
    """Only nodes with the keys of all the constraints count, and only those the policies admit."""

    def make() -> Domains:
        among = (selected(nodes, shape) if spread.honours_node_affinity else nodes.present).copy()
        for key in keys:
            among &= nodes.label(key)[0] > 0
        if spread.honours_taints:
            for _, mask in untolerated(nodes, shape, "NoSchedule", "NoExecute"):
                among &= ~mask
        return divide(nodes, spread.key, among)

    affinity = spread.honours_node_affinity and (shape.node_selector, shape.node_affinity)
    tolerations = spread.honours_taints and shape.tolerations
    return nodes.cached(("spread", spread.key, keys, affinity, tolerations), make)


class SpreadRule(CensusRule):
    def check(self, entry: Entry) -> Check | None:
        constraints = entry.pod.shape.company and _constraints(self.census, entry, hard=True)
        return Skew(self.census, entry, constraints) if constraints else None


class Skew(Check):
    coupled = precise = True

    def __init__(self, census: Census, entry: Entry, constraints: list[Constraint]) -> None:
        self._census, self._entry, self._constraints = census, entry, constraints
        for crowd in (constraint.crowd for constraint in constraints):
            self.wake += (crowd.topic(_EXPECTED, -1), crowd.topic(_PRESENT, 1))

    def ceiling(self) -> Vector:
        inside: Mask = np.logical_and.reduce([c.domains.inside for c in self._constraints])
        return inside * UNLIMITED

    def _minimum(self, constraint: Constraint) -> int:
        if _too_few(constraint):
            return 0
        return int(self._census.tally(constraint.crowd, constraint.domains, _PRESENT)[1:].min())

    def _allowed(self, constraint: Constraint) -> Mask:
        """By domain."""
        spread, domains, crowd, joins = constraint
        most = self._minimum(constraint) + spread.max_skew - joins
        allowed = self._census.tally(crowd, domains, _EXPECTED) <= most
        allowed[0] = False
        return allowed

    def gate(self, entry: Entry) -> Mask:
        first, *others = [self._allowed(c).take(c.domains.ids) for c in self._constraints]
        for other in others:
            first &= other
        return first

    def limit(self) -> int:
        """The domain that can hold the fewest caps all the others."""
        census, entry, most = self._census, self._entry, UNLIMITED
        if len(entry.job.entries) == 1:
            return most  # the gate says it all
        room = capacity(census.ledger, entry)
        for constraint in self._constraints:
            spread, domains, crowd, joins = constraint
            if joins and not census.helped((spread.pods,), entry):
                free = domains.total(room)[1:]
                reach = census.tally(crowd, domains, _PRESENT)[1:] + free
                top = spread.max_skew + (0 if _too_few(constraint) else int(reach.min()))
                below = top - census.tally(crowd, domains, _EXPECTED)[1:]
                most = min(most, int(np.clip(below, 0, free).sum()))
        return most

    def why(self, entry: Entry) -> Iterator[Obstacle]:
        for constraint in self._constraints:
            yield constraint.domains.unlabelled(self._census.ledger.nodes, "topology spread")
        for constraint in self._constraints:
            spread, domains, crowd, _ = constraint
            if _too_few(constraint):
                found = count(len(domains.values) - 1, "domain")
                cause = f"minDomains is {spread.min_domains}, and {domains.key} has {found}"
            else:
                counts = self._census.tally(crowd, domains, _PRESENT)
                lowest = np.flatnonzero(counts[1:] == counts[1:].min()) + 1
                name = min(map(domains.name, lowest.tolist()))
                cause = f"{name} has {count(self._minimum(constraint), 'such pod')}"
            skew = f"maxSkew {spread.max_skew}"
            text = f"where the topology spread of {spread.pods} would pass {skew} ({cause})"
            closed = ~self._allowed(constraint)[domains.ids] & domains.inside
            yield Obstacle(closed, Reason.TOPOLOGY_SPREAD, text)


def _too_few(constraint: Constraint) -> bool:
    return len(constraint.domains.values) - 1 < constraint.spread.min_domains


class EvennessRule(CensusRule):
    def check(self, entry: Entry) -> Check | None:
        wanted = entry.pod.shape.company and self.ledger.policy.spread_weight
        constraints = wanted and _constraints(self.census, entry, hard=False)
        return Evenness(self.census, constraints) if constraints else None


class Evenness(Check):
    """ScheduleAnyway: the emptiest domains score best, and nodes in none score worst."""

    plain = precise = True

    def __init__(self, census: Census, constraints: list[Constraint]) -> None:
        self._census, self._constraints = census, constraints
        self.coupled = any(constraint.joins for constraint in constraints)

    def score(self, rows: Rows) -> Vector:
        costs, span = [], 0.0
        for spread, domains, crowd, _ in self._constraints:
            counts = self._census.tally(crowd, domains, _EXPECTED)
            # A pod counts for more among many domains, since each holds fewer.
            cost = (counts - counts[1:].min(initial=counts.max())) * math.log(len(counts) + 1)
            cost[0] = cost.max() + 1
            span += cost[0] + spread.max_skew - 1
            costs.append(cost)
        scale = -self._census.ledger.policy.spread_weight * SCORE / span
        first, *others = (
            (cost * scale).astype(np.int64)[constraint.domains.ids[rows]]
            for cost, constraint in zip(costs, self._constraints, strict=True)
        )
        total: Vector = sum(others, first)
        return total
