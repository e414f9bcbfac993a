"""Topology domains: the nodes that share the value of a label."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Mask, Nodes, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import Obstacle
from gangline.engine.plugins.node_affinity import eligibility
from gangline.engine.plugins.node_resources import Fit
from gangline.engine.work import Budget, Cycle
from gangline.model.reasons import Reason


class Domains(Struct, eq=False):
    """This numbers the values of one topology key. Domain 0 holds the nodes that are in none."""

    key: str
    ids: Vector  # by row
    values: list[str]  # by domain
    inside: Mask  # by row
    solitary: bool  # no domain has two nodes

    def total(self, by_row: Vector) -> Vector:
        return np.bincount(self.ids, by_row, len(self.values)).astype(np.int64)

    def name(self, domain: int) -> str:
        return f"{self.key}={self.values[domain]}"

    def unlabelled(self, nodes: Nodes, constraint: str) -> Obstacle:
        text = f"without the label {self.key}, which its {constraint} needs"
        return Obstacle(nodes.label(self.key)[0] == 0, Reason.NO_MATCHING_NODE, text)


def divide(nodes: Nodes, key: str, among: Mask, budget: Budget) -> Domains:
    budget.spend(30 + nodes.size // 4)
    column, numbers = nodes.label(key)
    column, names = column * among, [value or "" for value in numbers]
    sizes = np.bincount(column, minlength=1)
    sizes[0] = 1
    ids = (np.cumsum(sizes > 0) - 1)[column]
    values = [names[number] for number in np.flatnonzero(sizes).tolist()]
    return Domains(key, ids, values, ids > 0, bool(sizes.max() == 1))


def domains_of(nodes: Nodes, key: str, budget: Budget) -> Domains:
    return nodes.cached_by_layout(
        ("domains", key), lambda: divide(nodes, key, nodes.present, budget)
    )


def capacity(ledger: Ledger, cycle: Cycle, info: PodInfo) -> Callable[[], Vector]:
    """The result says at most how many such pods each node takes, inter-pod terms aside."""
    shape = info.pod.shape
    fit = Fit(ledger, shape.requests)
    eligible = eligibility(ledger, shape, info.job.queue, cycle.budget).room(ALL)
    return lambda: np.minimum(fit.room(ALL), eligible)
