"""Keeps new pods off the nodes whose measured load is high, as Volcano's `usage` plugin does."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Check,
    Checker,
    Filter,
    Obstacle,
    Score,
)
from gangline.engine.work import Cycle
from gangline.model.containers import Cache
from gangline.model.node_load import LoadRules, NodeLoads, Overloaded
from gangline.model.quantity import CPU, PODS
from gangline.model.reasons import Reason

Floats = NDArray[np.float64]


class OverloadPlugin(Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        rules = self.ledger.policy.node_load
        if rules is None or (overloaded := self.ledger.all(Overloaded).get("")) is None:
            return None
        nodes, job = self.ledger.nodes, info.job
        own = cycle.shared.fetch((OverloadPlugin, job), lambda: self._own_nodes(cycle, job))
        closed = {}
        for resource, names in overloaded.by_resource.items():
            # Even if all are its own, the check is needed: it marks the placer as this job's.
            if resource in rules.thresholds and names:
                cycle.budget.spend(5 + len(names) // 8)
                load = "CPU" if resource == CPU else resource
                text = f"with a {load} load above {rules.thresholds[resource]:.0%}"
                closed[text] = np.zeros(nodes.size, bool)
                rows = [nodes.rows[name] for name in names - own if name in nodes.rows]
                closed[text][rows] = True
        return Overload(closed) if closed else None

    def _own_nodes(self, cycle: Cycle, job: Job) -> set[str]:
        """A job may use the nodes that were cleared or held for it. Their load is that of pods
        that have gone, and turning it away would only make it evict others.
        """
        cycle.budget.spend(len(job.pods) // 8)
        held = self.ledger.held.get(job.identity, ())
        return {info.pod.nominated for info in job.pods.values()} | {e.pod.node for e in held}


class Overload(Filter):
    """Load passes, so it is not part of the ceiling. But an average is slow to show an eviction."""

    plain = True
    wake = ((Overloaded, ""),)

    def __init__(self, closed: Mapping[str, Mask]) -> None:
        self._closed = closed
        self._room: Vector = ~np.any([*closed.values()], axis=0) * UNLIMITED

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def room_at(self, row: int) -> int:
        return self._room.item(row)

    def ceiling(self) -> Vector:
        return np.full(len(self._room), UNLIMITED)

    def after_eviction(self) -> Vector:
        return self._room

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        for text, mask in self._closed.items():
            yield Obstacle(mask, Reason.NODES_OVERLOADED, text, self.wake)


class LoadScorePlugin(Checker):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._latest = Cache(1)

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        ledger, rules = self.ledger, self.ledger.policy.node_load
        if rules is None or (loads := ledger.all(NodeLoads).get("")) is None:
            return None
        if not (rules.weight and any(rules.weights.values())):
            return None
        key = loads, ledger.nodes.layout
        return Idleness(ledger, rules, *self._latest.fetch(key, lambda: self._columns(loads)))

    def _columns(self, loads: NodeLoads) -> tuple[dict[str, Floats], dict[str, Floats]]:
        nodes = self.ledger.nodes
        self.ledger.meter.add(nodes.size)
        return (
            {name: _column(nodes, each, np.nan) for name, each in loads.measured.items()},
            {name: _column(nodes, each, 0) for name, each in loads.booked.items()},
        )


def _column(nodes: Nodes, by_node: Mapping[str, float], absent: float) -> Floats:
    return np.array([by_node.get(name, absent) for name in nodes.names], float)


class Idleness(Score):
    """What has been booked since counts too, or every new pod would go to the idlest node."""

    plain = stepwise = True
    passes = 3

    def __init__(
        self,
        ledger: Ledger,
        rules: LoadRules,
        measured: Mapping[str, Floats],
        booked: Mapping[str, Floats],
    ) -> None:
        self._ledger, self._rules, self._measured, self._booked = ledger, rules, measured, booked

    def score(self, rows: Rows) -> Vector:
        rules, pods = self._rules, self._growth(PODS, rows)
        added = {
            name: np.maximum(self._growth(name, rows) * rules.request_ratio, pods * least)
            / np.maximum(self._ledger.allocatable[name][rows], 1)
            for name, least in rules.least.items()
        }
        load = self._load(rows, added, 1.0)
        load = np.where(
            load >= rules.risk_threshold, self._load(rows, added, rules.risk_factor), load
        )
        return np.nan_to_num((1 - load) * (rules.weight * SCORE)).astype(np.int64)

    def _growth(self, name: str, rows: Rows) -> Floats:
        booked = self._ledger.allocatable[name][rows] - self._ledger.free[name][rows]
        return np.maximum(booked - self._booked[name][rows], 0)

    def _load(self, rows: Rows, added: Mapping[str, Floats], factor: float) -> Floats:
        """This is NaN for a node that has not been measured, which so gets no points."""
        weights = {name: weight for name, weight in self._rules.weights.items() if weight}
        parts = [np.minimum(self._measured[r][rows] + factor * added[r], 1) for r in weights]
        return np.asarray(np.dot([*weights.values()], parts) / sum(weights.values()))
