"""The nodes as rows, with their sums by pool and rack."""

import math
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from gangline.engine import Accelerator, Engine, NodeHealth, PodInfo, Windows
from gangline.formats import wire
from gangline.model.cards import WHOLE
from gangline.model.maintenance import CORDON, NodeExclusion, NodeWindow
from gangline.model.nodes import Node
from gangline.model.overview import (
    OPEN_STATES,
    CardRow,
    Gpus,
    Holder,
    JobName,
    NodeList,
    NodeRow,
    NodeState,
    WindowRow,
)
from gangline.model.pods import Shape
from gangline.model.quantity import CPU, MEMORY, PODS, Resources
from gangline.model.selectors import BARRING, Taint, Toleration, tolerated
from gangline.scheduler.overview.names import charge_of, gpus_in, name_of
from gangline.scheduler.overview.racks import pool_of, racks_of
from gangline.scheduler.overview.slices import Sliced, batches
from gangline.scheduler.overview.sums import sums


class _Demand(Struct):
    """This is what the cluster's GPU pods, running or waiting, have in common."""

    least: Resources  # that any of them requests
    tolerations: set[Toleration]  # those that name a key

    def starves(self, engine: Engine, row: int) -> bool:
        return any(engine.ledger.free[name].item(row) < n for name, n in self.least.items() if n)

    def bars(self, node: Node, taint: Taint) -> bool:
        """GPU nodes are often tainted only to keep other work away."""
        if taint.effect not in BARRING or taint.key in node.allocatable or taint.key == CORDON:
            return False
        return taint.key.startswith("node.kubernetes.io/") or not tolerated(taint, self.tolerations)


def _demand(engine: Engine) -> Sliced[_Demand]:
    ledger, charges = engine.ledger, dict[Shape, Resources]()
    for infos in batches(list(ledger.pods.values()), 2000):
        charges |= {info.pod.shape: info.charge for info in infos if not info.pod.finished}
        yield
    demand, least = _Demand({}, set()), dict[str, int]()
    for shapes in batches(charges):
        for shape in (each for each in shapes if gpus_in(ledger.policy, charges[each])):
            asked = {name: shape.requests.get(name, 0) for name in (CPU, MEMORY, PODS)}
            demand.least = least = {name: min(n, least.get(name, n)) for name, n in asked.items()}
            demand.tolerations.update(each for each in shape.tolerations if each.key)
        yield
    return demand


def stranded_gpus(engine: Engine) -> Sliced[float]:
    """These are idle on nodes that have too little else left for any GPU pod."""
    demand = yield from _demand(engine)
    rows = engine.ledger.nodes.usable.nonzero()[0].tolist()
    cards = (c for row in rows if demand.starves(engine, row) for c in engine.inventory.on(row))
    return sum(WHOLE - card.used for card in cards if not card.problem) / WHOLE


def list_nodes(
    engine: Engine,
    now: float,
    names: Collection[str] | None = None,
    cards: bool = False,
    for_tenant: bool = False,
) -> Sliced[NodeList]:
    """The rows for a tenant name no job or pod."""
    demand = yield from _demand(engine)
    racks = yield from racks_of(engine)
    ledger, booked, windows = engine.ledger, dict[str, list[NodeWindow]](), list[WindowRow]()
    for window in sorted(ledger.all(NodeWindow).values(), key=lambda w: (w.start, w.key)):
        if now < window.end:
            covered = engine.upkeep(Windows).nodes(window)
            for name in covered:
                booked.setdefault(name, []).append(window)
            windows.append(_window_row(window, len(covered)))
            yield
    reader, rows = _Reader(engine, now, demand, for_tenant), []
    for name in sorted(ledger.nodes.rows if names is None else names):
        if name in ledger.nodes.rows:
            rows.append(reader.row(name, racks.get(name, ""), booked.get(name, []), cards))
        yield
    return NodeList(racks=(yield from sums(rows)), nodes=rows, windows=windows)


def _window_row(window: NodeWindow, nodes: int) -> WindowRow:
    use = f"{window.use}: {window.reason}" if window.reason else window.use
    end = window.end if window.end < math.inf else None
    return WindowRow(name=window.key, start=window.start, end=end, use=use, nodes=nodes)


class _Reader:
    def __init__(self, engine: Engine, now: float, demand: _Demand, for_tenant: bool) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._now, self._demand, self._for_tenant = now, demand, for_tenant
        self._health = engine.upkeep(NodeHealth)
        self._names: dict[str, JobName] = {}  # by the job's key

    def row(self, name: str, rack: str, windows: list[NodeWindow], with_cards: bool) -> NodeRow:
        row = self._ledger.nodes.rows[name]
        node, cards = self._ledger.nodes.at[row], self._engine.inventory.on(row)
        infos = self._ledger.pods_on_node.get(row, ())
        kept = [info for info in infos if info.pod.placeholder or not info.pod.node]
        causes = list(self._causes(node, windows, kept))
        state = causes[0][0] if causes else NodeState.READY
        if node:
            gpus = self._gpus(row, state, cards, kept, windows)
        else:
            used = self._gpus_of(info for info in infos if info.pod.node)
            gpus = Gpus(total=used, used=used)
        problems = [text for _, text in causes]
        problems += [f"card {card.id}: {card.problem}" for card in cards if card.problem]
        return NodeRow(
            name=name,
            pool=pool_of(self._ledger.policy, node) or (cards[0].model if cards else ""),
            rack=rack,
            state=state,
            problems=tuple(problems),
            taints=tuple(map(str, node.taints)) if node else (),
            gpus=gpus,
            free_whole=0 < gpus.free == gpus.total,
            cpus=self._use(row, CPU, 1000),
            memory=self._use(row, MEMORY, 1),
            windows=tuple([window.key for window in windows]),
            cards=list(map(self._card, cards)) if with_cards else [],
        )

    def _causes(
        self, node: Node | None, windows: list[NodeWindow], kept: list[PodInfo]
    ) -> Iterator[tuple[NodeState, str]]:
        """The gravest comes first."""
        if node is None:
            yield NodeState.DELETED, "it does not exist, but pods are bound to it"
            return
        if not node.ready:
            yield NodeState.NOT_READY, "it is not ready"
        if node.cordoned:
            yield NodeState.CORDONED, "it is cordoned"
        if bad := self._health.exclusions.closed.get(node.key):
            yield NodeState.EXCLUDED, self._why(f"excluded until {wire.timestamp(bad.until)}", bad)
        for taint in node.taints:
            if self._demand.bars(node, taint):
                yield NodeState.TAINTED, f"it has the taint {taint}"
        for window in windows:
            if window.start <= self._now:
                yield NodeState.BOOKED, f"booked by {window}"
        if any(info.pod.spare for info in kept):
            yield NodeState.SPARE, "it is kept as a spare"
        elif any(info.pod.held_for for info in kept):
            yield NodeState.HELD, "room is held for the successors of lost pods"
        elif any(info.nominated or info.pod.placeholder for info in kept):
            yield NodeState.RESERVED, "room is reserved for a job that waits"
        if bad := self._health.exclusions.over_cap.get(node.key):
            yield NodeState.READY, self._why("used last, as no more nodes may be excluded", bad)

    def _why(self, text: str, bad: NodeExclusion) -> str:
        """The message may name the jobs that failed on the node."""
        cause = bad.condition if self._for_tenant else bad.message
        return f"{text}: {cause}" if cause else text

    def _gpus(
        self,
        row: int,
        state: NodeState,
        cards: list[Accelerator],
        kept: list[PodInfo],
        windows: list[NodeWindow],
    ) -> Gpus:
        used = sum([card.used for card in cards if not _only_kept(card)]) / WHOLE
        usable = (card for card in cards if not card.problem)
        idle = sum([WHOLE - card.used * (not _only_kept(card)) for card in usable]) / WHOLE
        lent = state is NodeState.BOOKED and all(w.queue for w in windows if w.start <= self._now)
        if not (state in OPEN_STATES or lent):
            idle = 0.0
        held = idle if lent or state is NodeState.SPARE else min(self._gpus_of(kept), idle)
        left = round(idle - held, 3)
        stranded = left if left and self._demand.starves(self._engine, row) else 0.0
        return Gpus(
            total=float(len(cards)),
            used=used,
            free=left - stranded,
            stranded=stranded,
            held=held,
            unusable=round(len(cards) - used - idle, 3),
        )

    def _gpus_of(self, infos: Iterable[PodInfo]) -> float:
        return float(sum(gpus_in(self._ledger.policy, charge_of(info)) for info in infos))

    def _use(self, row: int, resource: str, unit: int) -> tuple[float, float]:
        total = self._ledger.allocatable[resource].item(row)
        return (total - self._ledger.free[resource].item(row)) / unit, total / unit

    def _card(self, card: Accelerator) -> CardRow:
        shares = {}
        if card.shared:
            whole, load = card.shared
            shares["memoryMiB"] = load.memory_mib, whole.memory_mib
            shares |= {"cores": (load.cores, whole.cores), "slots": (load.slots, whole.slots)}
        holders = [
            Holder(pod=info.pod.name, job=self._name(info), queue=info.job.queue, gpus=part / WHOLE)
            for info, part in card.holders
            if not (self._for_tenant or info.pod.placeholder)
        ]
        used = 0.0 if _only_kept(card) else card.used / WHOLE
        return CardRow(
            id=card.id,
            model=card.model,
            used=used,
            problem=card.problem,
            holders=holders,
            shares=shares,
        )

    def _name(self, info: PodInfo) -> JobName:
        key = info.job.key
        return self._names.get(key) or self._names.setdefault(key, name_of(info.job))


def _only_kept(card: Accelerator) -> bool:
    """Nothing runs on the card, which may be kept for a pod that is yet to come."""
    return all(info.pod.placeholder for info, _ in card.holders)
