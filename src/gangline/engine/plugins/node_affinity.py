"""What depends on the node alone: selectors, node affinity, taints, cordons and node groups."""

from collections.abc import Iterator

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Check,
    Checker,
    Filter,
    Obstacle,
    Score,
)
from gangline.engine.quota.queues import lineage
from gangline.engine.work import Cycle
from gangline.model.pods import Shape
from gangline.model.reasons import Reason
from gangline.model.selectors import NodeTerm, Taint, describe, tolerated

_CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")


def selected(nodes: Nodes, shape: Shape) -> Mask:
    """The nodes that match a shape's node selector and required node affinity."""
    mask = nodes.matching(shape.node_selector)
    return mask if shape.node_affinity is None else mask & nodes.matching_any(shape.node_affinity)


def untolerated(nodes: Nodes, shape: Shape, *effects: str) -> Iterator[tuple[Taint, Mask]]:
    """Each taint with one of these effects that the shape does not tolerate, and its nodes."""

    def index() -> dict[Taint, list[int]]:
        rows: dict[Taint, list[int]] = {}
        for row, node in enumerate(nodes.at):
            if node:
                for taint in node.taints:
                    rows.setdefault(taint, []).append(row)
        return dict(sorted(rows.items(), key=lambda item: str(item[0])))

    for taint, rows in nodes.cached("taints", index).items():
        if taint.effect in effects and not tolerated(taint, shape.tolerations):
            mask = np.zeros(nodes.size, bool)
            mask[rows] = True
            yield taint, mask


class NodeAffinityPlugin(Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check:
        return Eligibility(self.ledger, info.pod.shape, info.job.queue)


class Eligibility(Filter, Score):
    """This check filters and scores nodes by selectors, node affinity, taints and node groups."""

    plain = True

    def __init__(self, ledger: Ledger, shape: Shape, queue: str) -> None:
        self._nodes, self._shape, self._policy = ledger.nodes, shape, ledger.policy
        owner = next((q for q in lineage(ledger, queue) if q.nodes or q.node_preferences), None)
        self._queue = queue
        self._queue_nodes = owner.nodes if owner else ledger.policy.default_nodes
        self._preferences = shape.node_preferences + (owner.node_preferences if owner else ())
        key = (shape.node_selector, shape.node_affinity, shape.tolerations, self._queue_nodes)
        weights = (self._policy.node_affinity_weight, self._policy.taint_weight)
        self._room, self._score = self._nodes.cached(
            ("eligibility", key, self._preferences, weights),
            lambda: (self._eligible() * UNLIMITED, self._preferred()),
        )

    def room(self, rows: Rows) -> Vector:
        return self._room[rows]

    def room_at(self, row: int) -> int:
        return self._room.item(row)

    def ceiling(self) -> Vector:
        return self._room

    def uncordoned(self) -> Vector:
        return self._eligible(but=Reason.NODES_DRAINING) * UNLIMITED

    def score(self, rows: Rows) -> Vector | None:
        return None if self._score is None else self._score[rows]

    def why(self, info: PodInfo | None = None) -> Iterator[Obstacle]:
        nodes, shape, mismatch = self._nodes, self._shape, Reason.NO_MATCHING_NODE
        text = f"not matching the node selector ({describe(shape.node_selector)})"
        yield Obstacle(~nodes.matching(shape.node_selector), mismatch, text)
        yield Obstacle(~selected(nodes, shape), mismatch, "not matching the node affinity")
        text = f"outside the node groups of queue {self._queue}"
        yield Obstacle(~nodes.matching(self._queue_nodes), mismatch, text)
        draining = np.zeros(nodes.size, bool)
        if not tolerated(_CORDON, shape.tolerations):
            draining |= nodes.where("cordoned", lambda node: node.cordoned)
        for taint, mask in untolerated(nodes, shape, "NoSchedule", "NoExecute"):
            if taint == _CORDON:
                draining |= mask
            else:
                yield Obstacle(mask, mismatch, f"with the untolerated taint {taint}")
        yield Obstacle(draining, Reason.NODES_DRAINING, "draining (cordoned)")

    def _eligible(self, but: Reason | None = None) -> Vector:
        eligible = self._nodes.present.copy()
        for obstacle in self.why():
            if obstacle.reason is not but:
                eligible &= ~obstacle.nodes
        return eligible.astype(np.int64)

    def _preferred(self) -> Vector | None:
        liked = self._weigh(self._preferences)
        disliked = np.zeros(self._nodes.size, np.int64)
        for _, mask in untolerated(self._nodes, self._shape, "PreferNoSchedule"):
            disliked += mask
        score = _scale(liked, self._policy.node_affinity_weight)
        score -= _scale(disliked, self._policy.taint_weight)
        return score if score.any() else None

    def _weigh(self, terms: tuple[tuple[int, NodeTerm], ...]) -> Vector:
        total = np.zeros(self._nodes.size, np.int64)
        for weight, term in terms:
            total += weight * self._nodes.matching_term(term)
        return total


def _scale(values: Vector, weight: int) -> Vector:
    return values * (weight * SCORE) // int(np.abs(values).max(initial=1))
