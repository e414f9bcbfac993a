"""Keeps new work off the nodes that `upkeep/bad_nodes.py` has found to be bad."""

from collections.abc import Iterable, Iterator

import numpy as np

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
from gangline.engine.work import Cycle
from gangline.model.maintenance import Exclusions, passes_cordons
from gangline.model.reasons import Reason

_NAMED = 3
_PENALTY = -100 * SCORE  # below what any packing or preference can make up for


class BadNodesPlugin(Checker):
    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        exclusions = self.ledger.all(Exclusions).get("")
        if exclusions is None or passes_cordons(info.pod.shape.tolerations):
            return None
        nodes = self.ledger.nodes
        return nodes.cached_by_layout(exclusions, lambda: Excluded(nodes, exclusions))


class Excluded(FixedFilter, Score):
    """This check closes the excluded nodes, and ranks last those that the cap has left open."""

    lasting = True

    def __init__(self, nodes: Nodes, exclusions: Exclusions) -> None:
        self._nodes, self._closed = nodes, exclusions.closed
        self._room: Vector = ~self._named(exclusions.closed) * UNLIMITED
        self._score = self._named(exclusions.over_cap) * _PENALTY if exclusions.over_cap else None

    def _named(self, names: Iterable[str]) -> Mask:
        mask, rows = np.zeros(self._nodes.size, bool), self._nodes.rows
        mask[[rows[name] for name in names if name in rows]] = True
        return mask

    def uncordoned(self) -> Vector:
        return np.full(self._nodes.size, UNLIMITED)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        by_cause: dict[str, list[str]] = {}
        for name, exclusion in sorted(self._closed.items()):
            by_cause.setdefault(exclusion.condition, []).append(name)
        for condition, names in sorted(by_cause.items()):
            cause = f"for the condition {condition}" if condition else "as faulty"
            named = ", ".join(names[:_NAMED]) + " and others" * (len(names) > _NAMED)
            text = f"excluded {cause} (NodeExclusion {named})"
            yield Obstacle(self._named(names), Reason.NODES_EXCLUDED, text)

    def score(self, rows: Rows) -> Vector | None:
        return None if self._score is None else self._score[rows]

    def preference(self, rows: Rows) -> Vector | None:
        return self.score(rows)
