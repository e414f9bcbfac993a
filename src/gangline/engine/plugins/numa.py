"""Keeps a Guaranteed pod off the nodes whose kubelet could not align its CPUs."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from gangline.engine.ledger.index import Index
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.plugins.dra.plugin import DraPlugin
from gangline.engine.plugins.interface import (
    SCORE,
    UNLIMITED,
    Aligner,
    Check,
    Checker,
    Filter,
    Obstacle,
    Score,
)
from gangline.engine.work import Cycle
from gangline.model.nodes import Node
from gangline.model.numa import Cpus, Layout, NumaAsk, NumaPolicy, NumaTopology, Zones, take
from gangline.model.pods import ClaimGrant, held_in
from gangline.model.reasons import ClusterEvent, Reason, Topic

_State = tuple[Layout, Cpus]  # a node's zones, and what is free in each
_UNKNOWN: _State = Layout(), ()


class NumaPlugin(Checker, Index):
    """A report lags the bookings, so the kubelet's choices are replayed for the pods it lacks.

    Nodes in one state share a code, and a check works out one answer for each code.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._codes = ledger.nodes.columns()
        self._code_of = {_UNKNOWN: 0}
        self._states = [_UNKNOWN]
        self._stale: set[int] = set()

    def count(self, info: PodInfo, booking: Booking, sign: int) -> None:
        if info.pod.shape.numa:
            self._stale.add(booking.row)

    def changed(self, old: object | None, new: object | None) -> Iterable[Topic]:
        either, rows = new or old, self.ledger.nodes.rows
        if isinstance(either, Node | NumaTopology) and either.key in rows:
            self._stale.add(rows[either.key])
        return (NumaTopology,) if isinstance(either, NumaTopology) else ()

    def check(self, cycle: Cycle, info: PodInfo) -> Check | None:
        ask, ledger = info.pod.shape.numa, self.ledger
        if ledger.policy.numa_weight is None or not (ask and (ask.cpus or ask.init_cpus)):
            return None
        return Pinning(self, cycle, ask) if ask.policy or ledger.all(NumaTopology) else None

    def topology(self, row: int) -> NumaTopology | None:
        return self.ledger.all(NumaTopology).get(self.ledger.nodes.names[row])

    def state(self, row: int, cycle: Cycle) -> _State:
        self._refresh(cycle)
        return self._states[self._codes["state"].item(row)]

    def each(self, rows: Rows, cycle: Cycle, answer: Callable[[Layout, Cpus], int]) -> Vector:
        self._refresh(cycle)
        codes, places = np.unique(self._codes["state"][rows], return_inverse=True)
        cycle.budget.spend(30 + len(places) // 30 + 10 * len(codes))
        return np.array([answer(*self._states[code]) for code in codes.tolist()], np.int64)[places]

    def _refresh(self, cycle: Cycle) -> None:
        if len(self._states) > 4 * self.ledger.nodes.size + 1000:  # most are of no node any more
            self._code_of, self._states = {_UNKNOWN: 0}, [_UNKNOWN]
            self._stale.update(range(self.ledger.nodes.size))
        while self._stale:
            row = self._stale.pop()
            topology = self.topology(row)
            state = self._replay(row, topology) if topology and topology.ids else _UNKNOWN
            code = self._code_of.setdefault(state, len(self._states))
            if code == len(self._states):
                self._states.append(state)
            self._codes.open("state")[row] = code
            cycle.budget.spend(10 + 5 * len(self.ledger.pods_on_node.get(row, ())))

    def _replay(self, row: int, topology: NumaTopology) -> _State:
        layout, held, others = topology.layout, list[Cpus](), list[tuple[PodInfo, NumaAsk]]()
        for info in self.ledger.pods_on_node.get(row, ()):
            pod = info.pod
            if listed := topology.pods.get(pod.uid) or topology.pods.get(pod.key):
                held.append(listed)
            elif pod.shape.numa:
                others.append((info, pod.shape.numa))
        others.sort(key=lambda each: (each[0].pod.started or math.inf, not each[0].pod.node))
        # The CPUs in use that the report gives no owner belong to the pods that came first.
        owned, in_use = 0, sum(topology.unlisted)
        while others and others[0][0].pod.node and owned + sum(others[0][1].cpus) <= in_use:
            owned += sum(others.pop(0)[1].cpus)
        # If some of those have gone, nothing says from which zone.
        held.append(tuple(min(cpus, owned) for cpus in topology.unlisted))
        free = tuple(max(n - sum(used), 0) for n, *used in zip(layout.usable, *held, strict=True))
        for info, ask in others:
            devices = self._device_zones(info)
            near = tuple(zone for zone, number in enumerate(topology.ids) if number in devices)
            anywhere = tuple(range(len(free)))
            free = layout.pin(free, ask, near) or take(free, anywhere, sum(ask.cpus))
        return layout, free

    def _device_zones(self, info: PodInfo) -> set[int]:
        assert info.booking
        grants, zones = info.booking.grants, set[int]()
        node = self.ledger.nodes.at[info.booking.row]
        if node and (held := held_in(grants)):
            ids = {share.card for share in held.shares}
            zones |= {card.numa for card in node.cards.cards if card.id in ids}
        claims = [grant for grant in grants if isinstance(grant, ClaimGrant)]
        if claims or info.pod.claims:
            dra = self.ledger.plugin(DraPlugin)
            claims = claims or [record.grant for record in dra.records(info) if record.grant]
            for result in (result for claim in claims for result in claim.allocation.results):
                device = dra.claims.pools.device(result.device)
                zones.update(device.numa_nodes[:1] if device else ())
        return zones


class Pinning(Filter, Score, Aligner):
    wake = (NumaTopology,)

    def __init__(self, plugin: NumaPlugin, cycle: Cycle, ask: NumaAsk) -> None:
        self._plugin, self._cycle, self._ask = plugin, cycle, ask
        self._weight = plugin.ledger.policy.numa_weight or 0
        # Under the other policies, every node that admits the pod aligns it as well as it can be.
        self.stepwise = ask.policy == NumaPolicy.BEST_EFFORT and bool(self._weight and ask.cpus)

    def room(self, rows: Rows) -> Vector:
        return self._plugin.each(rows, self._cycle, lambda *state: _room(*state, self._ask))

    def room_at(self, row: int) -> int:
        return _room(*self._plugin.state(row, self._cycle), self._ask)

    def ceiling(self) -> Vector:
        def when_empty(layout: Layout, _: Cpus) -> int:
            return _room(layout, layout.usable, self._ask)

        return self._plugin.each(ALL, self._cycle, when_empty)

    def score(self, rows: Rows) -> Vector | None:
        def narrowness(layout: Layout, free: Cpus) -> int:
            zones = next(layout.options(free, max(self._ask.cpus)), ())
            return self._weight * 2 * SCORE // len(zones) if zones else 0

        return self._plugin.each(rows, self._cycle, narrowness) if self.stepwise else None

    def preference(self, rows: Rows) -> Vector | None:
        return self.score(rows)

    def zones(self, row: int) -> Iterator[Zones | None]:
        """Only a pod that asks for a single NUMA node does not do with devices elsewhere."""
        ask, (layout, free) = self._ask, self._plugin.state(row, self._cycle)
        if ask.cpus and (topology := self._plugin.topology(row)):
            for zones in layout.options(free, max(ask.cpus)):
                if layout.pin(free, ask, zones):
                    yield tuple(topology.ids[zone] for zone in zones)
        if ask.policy != NumaPolicy.SINGLE or not ask.cpus:
            yield None

    def why(self, info: PodInfo) -> Iterator[Obstacle]:
        ask, wake = self._ask, (NumaTopology, ClusterEvent.ROOM)
        if ask.policy:
            other = self._plugin.each(ALL, self._cycle, lambda each, _: each.policy != ask.policy)
            text = f"with no Numatopology that reports static CPUs and the policy {ask.policy}"
            yield Obstacle(other > 0, Reason.NO_MATCHING_NODE, text, self.wake)
        text = "with NUMA nodes too small for its CPUs"
        yield Obstacle(self.ceiling() == 0, Reason.NEVER_FITS, text, self.wake)
        text = "with free CPUs that are scattered over NUMA nodes"
        yield Obstacle(self.room(ALL) == 0, Reason.NO_ROOM, text, wake)

    def apart(self, nodes: Mask) -> Obstacle:
        text = "with no NUMA node that has both its CPUs and its devices free"
        return Obstacle(nodes, Reason.NO_ROOM, text, (NumaTopology, ClusterEvent.ROOM))


@lru_cache(4096)
def _room(layout: Layout, free: Cpus, ask: NumaAsk) -> int:
    if ask.policy and ask.policy != layout.policy:
        return 0
    if layout.rejects and ask.cpus:
        return layout.room(free, ask)
    return UNLIMITED if not layout.rejects or layout.pin(free, ask) else 0
