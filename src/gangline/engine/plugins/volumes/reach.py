"""Which nodes can use some storage."""

from collections.abc import Sequence

import numpy as np

from gangline.engine.ledger.nodes import Mask, Nodes, Vector
from gangline.model.nodes import Node
from gangline.model.selectors import Selector
from gangline.model.volumes import ZONE_LABELS, Reach


def rows_within(nodes: Nodes, reach: Reach) -> Vector:
    """There may be local disks on every node, so the usual case takes no pass over the nodes."""
    if reach is None:
        return np.flatnonzero(nodes.present)
    if len(reach) == 1 and len(reach[0].labels) == 1 and not reach[0].names:
        only = reach[0].labels[0]
        if only.operator == "In" and len(only.values) == 1:
            return _rows_by_value(nodes, only.key).get(only.values[0], np.zeros(0, np.int64))
    return np.flatnonzero(nodes.matching_any(reach))


def _rows_by_value(nodes: Nodes, key: str) -> dict[str | None, Vector]:
    def index() -> dict[str | None, Vector]:
        column, ids = nodes.label(key)
        ends = np.bincount(column, minlength=len(ids)).cumsum()
        return dict(zip(ids, np.split(np.argsort(column), ends[:-1]), strict=True))

    return nodes.cached_by_layout(("rows by value", key), index)


def within(nodes: Nodes, reach: Reach) -> Mask:
    mask = np.zeros(nodes.size, bool)
    mask[rows_within(nodes, reach)] = True
    return mask


def in_zones(nodes: Nodes, zones: Selector) -> Mask:
    """A node with no zone or region label is taken to be in a cluster of one zone."""

    def located(node: Node) -> bool:
        labels = node.labels
        return labels.keys().isdisjoint(ZONE_LABELS) or all(
            zone.holds(labels.get(zone.key, labels.get(ZONE_LABELS[zone.key]))) for zone in zones
        )

    nodes.reading(*ZONE_LABELS, *ZONE_LABELS.values())
    return nodes.where(("zones", zones), located)


class Layout:
    """The reach of many things, such as a class's free volumes, as vectors."""

    def __init__(self, nodes: Nodes, reaches: Sequence[Reach]) -> None:
        ids: dict[Reach, int] = {}
        self._place = np.array([ids.setdefault(reach, len(ids)) for reach in reaches], np.int64)
        rows = [rows_within(nodes, reach) for reach in ids]
        # Each pair of a distinct reach and a row in it.
        self._places = np.repeat(np.arange(len(ids)), [len(some) for some in rows] or 0)
        self._rows = np.concatenate([np.zeros(0, np.int64), *rows])
        self._distinct, self._size = len(ids), nodes.size

    def count(self, things: Mask) -> Vector:
        """How many of these things each node can use."""
        weights = np.bincount(self._place[things], minlength=self._distinct)[self._places]
        return np.bincount(self._rows, weights, self._size).astype(np.int64)

    def at(self, row: int, things: Mask) -> list[int]:
        """Those of these things that one node can use, in order."""
        near = np.zeros(self._distinct, bool)
        near[self._places[self._rows == row]] = True
        found: list[int] = np.flatnonzero(near[self._place] & things).tolist()
        return found
