"""Closes a spare node to other pods. The actions that lend it and take it back lift that."""

from collections.abc import Iterator

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Rows, Vector
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import UNLIMITED, Check, Checker, Filter, Obstacle
from gangline.engine.work import Cycle
from gangline.model.reasons import ClusterEvent, Reason


class SpareNodesPlugin(Checker):
    """A spare's placeholder requests nothing, since a whole node's devices are in no column."""

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        return SpareNodes(self.ledger) if self.ledger.spares else None


class SpareNodes(Filter):
    plain = True

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def room(self, rows: Rows) -> Vector:
        room = self.ceiling()
        room[[info.booking.row for info in self._ledger.spares if info.booking]] = 0
        return room[rows]

    def room_at(self, row: int) -> int:
        closed = any(info.pod.spare for info in self._ledger.pods_on_node.get(row, ()))
        return 0 if closed else UNLIMITED

    def ceiling(self) -> Vector:
        return np.full(self._ledger.nodes.size, UNLIMITED, np.int64)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        text = "kept as spares, which are lent only to single pods that can be evicted"
        yield Obstacle(self.room(slice(None)) == 0, Reason.NO_ROOM, text, (ClusterEvent.ROOM,))
