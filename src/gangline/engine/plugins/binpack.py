"""Scores by how full a node would be."""

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import SCORE, Check, Checker, Score
from gangline.engine.work import Cycle
from gangline.model.pods import Shape
from gangline.model.policy import ResourceScore
from gangline.model.quantity import CPU, MEMORY, Resources


class BinpackPlugin(Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        shape, policy = info.pod.shape, self.ledger.policy
        # By default gpushare ranks the nodes with accelerators, and so can a pod's own policy.
        if policy.scores_for(shape.requests) is None:
            if shape.cards or any(map(policy.is_accelerator, shape.requests)):
                return None
        elif shape.cards and shape.cards.policy.node:
            return None
        return Packing(self.ledger, shape, info.charge)


class Packing(Score):
    """This score ranks nodes by how full they would be, as MostAllocated and LeastAllocated do."""

    plain = True

    def __init__(self, ledger: Ledger, shape: Shape, charge: Resources) -> None:
        self._ledger, self._requests = ledger, shape.requests
        policy = ledger.policy
        scores = policy.scores_for(shape.requests)
        self._avoids_accelerators = scores is None and not any(map(policy.is_accelerator, charge))
        if scores is None:
            scores = (ResourceScore(1, {CPU: 1, MEMORY: 1}),)
        # Emptiness is one minus fullness, so all scores fold into one weight per resource.
        self._weights: dict[str, float] = {}
        for score in scores:
            signed = {**score.packed, **{name: -weight for name, weight in score.spread.items()}}
            asked = {name: w for name, w in signed.items() if w and name in shape.requests}
            for name, weight in asked.items():
                part = score.weight * SCORE * weight / sum(map(abs, asked.values()))
                self._weights[name] = self._weights.get(name, 0.0) + part
        self.stepwise = any(weight < 0 for weight in self._weights.values())

    def score(self, rows: Rows) -> Vector:
        ledger, nodes = self._ledger, self._ledger.nodes
        total = np.zeros(nodes.size)[rows]
        for name, weight in sorted(self._weights.items()):
            if name in ledger.allocatable:
                left = ledger.free[name][rows] - self._requests[name]
                total -= weight * (left * self._per_unit(name)[rows])
        if (avoided := self.preference(rows)) is not None:
            total = np.where(avoided, avoided, total)
        return total.astype(np.int64)

    def preference(self, rows: Rows) -> Vector | None:
        if not self._avoids_accelerators:
            return None
        has = self._ledger.nodes.where(
            f"accelerated {sorted(self._ledger.policy.accelerators)}",
            lambda node: any(
                units and self._ledger.policy.is_accelerator(name)
                for name, units in node.allocatable.items()
            ),
        )
        return has[rows] * (-3 * SCORE)

    def _per_unit(self, name: str) -> np.ndarray:
        allocatable = self._ledger.allocatable[name]
        return self._ledger.nodes.cached(("per unit", name), lambda: 1 / np.maximum(allocatable, 1))
