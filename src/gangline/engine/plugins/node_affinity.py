"""What depends on the node alone: selectors, node affinity, taints, cordons and node groups."""

from collections.abc import Iterable, Iterator

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Nodes, Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Check,
    Checker,
    FixedFilter,
    Obstacle,
    Score,
)
from gangline.engine.quota.hierarchy import lineage
from gangline.engine.work import Budget, Cycle
from gangline.model.pods import Shape
from gangline.model.reasons import Reason
from gangline.model.selectors import (
    BARRING,
    NodeTerm,
    Selector,
    Taint,
    Toleration,
    describe,
    tolerated,
)

_CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")
# No real pod can have this. It tolerates every taint but those that say a node is out of service.
ADMINS_TAINTS = Toleration("*")


def selected(nodes: Nodes, shape: Shape, budget: Budget | None = None) -> Mask:
    """The nodes that match a shape's node selector and required node affinity."""
    budget = budget or Budget()
    mask = _meeting(nodes, NodeTerm(shape.node_selector), budget)
    if shape.node_affinity is None:
        return mask
    any_term = np.zeros(nodes.size, bool)
    for term in shape.node_affinity:
        if term.labels or term.names:
            any_term |= _meeting(nodes, term, budget)
    return mask & any_term


def _meeting(nodes: Nodes, term: NodeTerm, budget: Budget) -> Mask:
    """This goes by one requirement at a time, as a term may have thousands."""
    mask = nodes.present
    for key, part, requirement in (
        *((each.key, NodeTerm((each,)), each) for each in term.labels),
        *((None, NodeTerm(names=(each,)), each) for each in term.names),
    ):
        values = len(nodes.label(key)[1])
        asked = len(requirement.values)
        # Numbering the values of a label that no node has takes a pass over the nodes too.
        work = (
            asked // 8 if requirement.operator in ("In", "NotIn") else values * (16 + asked) // 64
        )
        budget.spend(10 + work + nodes.size // (8 if values == 1 else 300))
        mask = mask & nodes.matching_term(part)
    return mask


def untolerated(
    nodes: Nodes, shape: Shape, budget: Budget, *effects: str
) -> Iterator[tuple[Taint, Mask]]:
    """Each taint with one of these effects that the shape does not tolerate, and its nodes."""

    def index() -> dict[Taint, list[int]]:
        rows: dict[Taint, list[int]] = {}
        for row, node in enumerate(nodes.at):
            if node:
                for taint in node.taints:
                    rows.setdefault(taint, []).append(row)
        return dict(sorted(rows.items(), key=lambda item: str(item[0])))

    for taint, rows in nodes.cached("taints", index).items():
        budget.spend(2 + len(shape.tolerations) // 4)
        if ADMINS_TAINTS in shape.tolerations and not taint.key.startswith("node.kubernetes.io/"):
            continue
        if taint.effect in effects and not tolerated(taint, shape.tolerations):
            mask = np.zeros(nodes.size, bool)
            mask[rows] = True
            yield taint, mask


class NodeAffinityPlugin(Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check:
        return eligibility(self.ledger, info.pod.shape, info.job.queue, cycle.budget)


class Eligibility(FixedFilter, Score):
    """This check filters and scores nodes by selectors, node affinity, taints and node groups."""

    lasting = True

    def __init__(self, nodes: Nodes, obstacles: Iterable[Obstacle], score: Vector | None) -> None:
        self._present, self._score = nodes.present, score
        self._obstacles = [each for each in obstacles if (each.nodes & nodes.present).any()]
        self._room = self._room_despite(self._obstacles)

    def uncordoned(self) -> Vector:
        lasting = [each for each in self._obstacles if each.reason is not Reason.NODES_DRAINING]
        return self._room_despite(lasting)

    def score(self, rows: Rows) -> Vector | None:
        return None if self._score is None else self._score[rows]

    def preference(self, rows: Rows) -> Vector | None:
        return self.score(rows)

    def why(self, info: PodInfo) -> list[Obstacle]:
        return self._obstacles

    def _room_despite(self, obstacles: list[Obstacle]) -> Vector:
        eligible = self._present.copy()
        for obstacle in obstacles:
            eligible &= ~obstacle.nodes
        return eligible.astype(np.int64) * UNLIMITED


def eligibility(ledger: Ledger, shape: Shape, queue: str, budget: Budget) -> Eligibility:
    """Pods that differ only in what they request share this check."""
    nodes, policy = ledger.nodes, ledger.policy
    owner = next((q for q in lineage(ledger, queue) if q.nodes or q.node_preferences), None)
    groups = owner.nodes if owner else policy.default_nodes
    preferences = shape.node_preferences + (owner.node_preferences if owner else ())

    def make() -> Eligibility:
        liked = _liked(nodes, preferences, budget)
        disliked = np.zeros(nodes.size, np.int64)
        for _, mask in untolerated(nodes, shape, budget, "PreferNoSchedule"):
            disliked += mask
        score = _scale(liked, policy.node_affinity_weight) - _scale(disliked, policy.taint_weight)
        obstacles = _obstacles(nodes, shape, queue, groups, budget)
        return Eligibility(nodes, obstacles, score if score.any() else None)

    asked = shape.node_selector, shape.node_affinity, shape.tolerations, shape.features
    weights = policy.node_affinity_weight, policy.taint_weight
    return nodes.cached((Eligibility, asked, groups, groups and queue, preferences, weights), make)


def _obstacles(
    nodes: Nodes, shape: Shape, queue: str, groups: Selector, budget: Budget
) -> Iterator[Obstacle]:
    mismatch = Reason.NO_MATCHING_NODE
    text = f"not matching the node selector ({describe(shape.node_selector)})"
    yield Obstacle(~_meeting(nodes, NodeTerm(shape.node_selector), budget), mismatch, text)
    if shape.node_affinity is not None:
        yield Obstacle(~selected(nodes, shape, budget), mismatch, "not matching the node affinity")
    yield Obstacle(~nodes.matching(groups), mismatch, f"outside the node groups of queue {queue}")
    for feature in shape.features:
        yield Obstacle(~nodes.declaring(feature), mismatch, f"not declaring {feature}")
    draining = np.zeros(nodes.size, bool)
    if not tolerated(_CORDON, shape.tolerations):
        draining |= nodes.where("cordoned", lambda node: node.cordoned)
    for taint, mask in untolerated(nodes, shape, budget, *BARRING):
        if taint == _CORDON:
            draining |= mask
        else:
            yield Obstacle(mask, mismatch, f"with the untolerated taint {taint}")
    yield Obstacle(draining, Reason.NODES_DRAINING, "draining (cordoned)")


def _liked(nodes: Nodes, terms: tuple[tuple[int, NodeTerm], ...], budget: Budget) -> Vector:
    total = np.zeros(nodes.size, np.int64)
    for weight, term in terms:
        if term.labels or term.names:
            total += weight * _meeting(nodes, term, budget)
    return total


def _scale(values: Vector, weight: int) -> Vector:
    return values * (weight * SCORE) // int(np.abs(values).max(initial=1))
