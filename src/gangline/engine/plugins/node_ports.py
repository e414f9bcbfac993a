"""Host ports."""

from collections.abc import Iterator

import numpy as np

from gangline.engine.ledger.index import Index
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.plugins.interface import Check, Checker, Filter, Obstacle
from gangline.engine.work import Cycle
from gangline.model.containers import tally_in
from gangline.model.pods import Port
from gangline.model.reasons import ClusterEvent, Reason


class NodePortsPlugin(Checker, Index):
    """This plugin keeps a pod off the nodes where one of its host ports is in use."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        # Holders by (number, protocol), then by (row, address).
        self.held: dict[tuple[int, str], dict[tuple[int, str], int]] = {}

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        for port in info.pod.shape.ports:
            tally_in(self.held, (port.number, port.protocol), (booking.row, port.address), sign)

    def taken(self, port: Port) -> Mask:
        mask = np.zeros(self.ledger.nodes.size, bool)
        holders = self.held.get((port.number, port.protocol), ())
        mask[[row for row, address in holders if _clash(address, port.address)]] = True
        return mask

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        ports = info.pod.shape.ports
        return Ports(self, ports) if ports else None


def _clash(one: str, other: str) -> bool:
    return one == other or not one or not other


class Ports(Filter):
    def __init__(self, plugin: NodePortsPlugin, ports: tuple[Port, ...]) -> None:
        self._plugin, self._ports = plugin, ports

    def room(self, rows: Rows) -> Vector:
        room = self.ceiling()
        for port in self._ports:
            room[self._plugin.taken(port)] = 0
        return room[rows]

    def ceiling(self) -> Vector:
        return np.ones(self._plugin.ledger.nodes.size, np.int64)

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        for port in self._ports:
            text = f"with host port {port.number}/{port.protocol} in use"
            yield Obstacle(self._plugin.taken(port), Reason.HOST_PORT, text, (ClusterEvent.ROOM,))
