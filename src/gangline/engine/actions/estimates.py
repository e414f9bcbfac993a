"""Estimates, for all nodes at once, what removing running pods would gain and cost."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.by_node import Column, Fold
from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.nodes import Vector
from gangline.engine.placement import search
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.topology import holding, pods_by_placer
from gangline.model.quantity import add

_DEAREST = np.iinfo(np.int64).max


class Offer(Struct):
    """What removing every candidate up to some rank would do for one kind of pod, by node."""

    room: Vector  # at most how many pods the node would take
    rank: np.ndarray  # `rank` and `loss` are low estimates of the cost of one more pod
    loss: Vector
    youngest: np.ndarray  # when the node's newest candidate started


def could_help(gang: Gang) -> bool:
    """This says whether any evictions could make room, without a look at the running pods."""
    most = {placer: placer.most_in(placer.after_eviction()) for placer in gang.placers}
    return search.enough(gang.pod_sets, gang.need, most)


class Estimates:
    """A level is a rank: at that level, every candidate up to that rank may go."""

    def __init__(self, gang: Gang, candidates: Candidates) -> None:
        self._gang, self._candidates, self._ledger = gang, candidates, gang.ledger
        self._running, self.budget = gang.state.running, gang.cycle.budget
        self.pods = pods_by_placer(gang.pod_sets)
        self.ceilings = {placer: placer.after_eviction() for placer in self.pods}
        # The work of one pass over every running pod and every node.
        self._pass = 10 + len(candidates.rank) // 150 + self._ledger.nodes.size // 200
        asked = {name for placer in self.pods for name in placer.sample.pod.shape.requests}
        self._names = sorted(asked & self._running.requests.keys())
        self._rooms: dict[float, dict[Placer, Vector]] = {}

    def levels(self) -> list[float]:
        """These are the levels worth trying. There are none if no eviction could help."""
        if not self._suffice(self.ceilings):
            return []
        self.budget.spend(3 * self._pass)
        return self._candidates.levels()

    def _suffice(self, rooms: dict[Placer, Vector]) -> bool:
        most = {placer: placer.most_in(room) for placer, room in rooms.items()}
        return search.enough(self._gang.pod_sets, self._gang.need, most)

    def up_to(self, level: float) -> tuple[Vector, Vector]:
        """This returns the slots of the candidates up to a level, and the rows of their nodes."""
        self.budget.spend(2 * self._pass)
        slots = np.flatnonzero(self._candidates.rank <= level)
        return slots, self._running.table["row"][slots]

    def _fold(self, level: float, purpose: str, folds: list[Fold]) -> list[Column]:
        kept = self._running.by_node((type(self._candidates), level, purpose, *self._names))
        return kept.fold(self._candidates.rank <= level, folds)

    def _rooms_at(self, level: float) -> dict[Placer, Vector]:
        if (rooms := self._rooms.get(level)) is None:
            names, requests = self._names, self._running.requests
            sums = self._fold(level, "freed", [Fold(np.add, requests[name]) for name in names])
            self.budget.spend(len(names) * len(self.pods) * self._ledger.nodes.size // 200)
            freed = dict(zip(names, sums, strict=True))
            rooms = self._rooms[level] = {
                placer: np.minimum(placer.fit.room_with(freed), ceiling)
                for placer, ceiling in self.ceilings.items()
            }
        return rooms

    def opens_below(self, level: float, placer: Placer, row: int) -> bool:
        """This says whether the candidates of lower rank could make room on one node."""
        slots, rank = self._running.slots, self._candidates.rank
        requests = placer.sample.pod.shape.requests
        room = {name: self._ledger.free[name].item(row) for name in requests}
        for info in self._ledger.pods_on_node[row]:
            if info in slots and rank.item(slots[info]) < level:
                add(room, info.pod.shape.requests)
        return all(room.get(name, 0) >= units for name, units in requests.items())

    def regions(self, level: float) -> Iterator[Domain | None]:
        """This yields the widest allowed domains that may have room. None is the whole cluster."""
        gang, rooms = self._gang, self._rooms_at(level)
        if not self._suffice(rooms):
            return
        tree = gang.tree if gang.topology else None
        if tree is None or (limit := tree.limit(gang.topology)) == tree.root.tier:
            yield None
            return
        covered = set[Domain]()
        for tier, domains in reversed(tree.root.levels):
            if tier <= limit:
                fit, _ = holding(domains, [(rooms[p], n) for p, n in self.pods.items()])
                for index in np.flatnonzero(fit >= gang.need.pods).tolist():
                    domain = domains.domains[index]
                    self.budget.spend(3)
                    if domain not in covered and gang.anchors <= domain.members:
                        covered.update(domain.walk())
                        yield domain

    def offers(self, level: float, below: float | None, above: float) -> dict[Placer, Offer]:
        """The level `below` was found too low, so what it cannot open costs the next, `above`."""
        running, candidates, ledger = self._running, self._candidates, self._ledger
        folds = [
            Fold(np.minimum, candidates.rank, math.inf, foreign=True),
            Fold(np.minimum, candidates.loss, _DEAREST, foreign=True),
            Fold(np.minimum, candidates.size, _DEAREST, foreign=True),
            Fold(np.maximum, running.table["started"]),
            *[Fold(np.maximum, running.requests[name], 1) for name in self._names],
        ]
        rank, loss, smallest, youngest, *largest = self._fold(level, "cost", folds)
        if not (gives := rank < math.inf).all():  # those that give nothing go with the dearest
            rank, loss, smallest = (
                np.where(gives, each, each.max(initial=0, where=gives))
                for each in (rank, loss, smallest)
            )
        offers = {}
        for placer, room in self._rooms_at(level).items():
            now, requests = placer.room(), placer.sample.pod.shape.requests
            self.budget.spend(8 * placer.pass_work)
            victims, more = np.ones(ledger.nodes.size, np.int64), now + 1
            for name, most in zip(self._names, largest, strict=True):
                if name in requests:
                    left = ledger.free.get(name, now) - requests[name] * more
                    if left.min() < 0:
                        np.maximum(victims, -(left // most), out=victims)
            own = rank.copy()
            if below is not None:
                np.maximum(own, above, out=own, where=self._rooms_at(below)[placer] <= now)
            cost = np.maximum(loss, victims * smallest)
            offers[placer] = Offer(np.where(gives, room, now), own, cost, youngest.copy())
        return offers

    def cheapest_regions(self, level: float, offers: dict[Placer, Offer]) -> list[Domain | None]:
        """This returns the few regions that are worth clearing in earnest, cheapest first."""
        if self._gang.topology is None:
            return list(self.regions(level))
        placer, pods = next(iter(self.pods.items()))
        offer, room, pods = offers[placer], placer.room(), min(pods, self._gang.need.pods)

        def guess(domain: Domain | None) -> float:
            if domain is None:
                return 0.0
            self.budget.spend(25 + len(domain.rows) // 20)
            now = room[domain.rows]
            gains = np.clip(offer.room[domain.rows] - now, 0, pods)
            losses = np.sort(np.repeat(offer.loss[domain.rows], gains))
            return float(losses[: max(pods - int(now.sum()), 0)].sum())

        return sorted(self.regions(level), key=guess)[: self._ledger.policy.domains_tried]


def cheapest_domains(domains: Vector, free: Vector, offer: Offer, pods: int) -> list[int]:
    """This ranks the domains that could take so many pods, by the rank and loss of their victims.

    `domains` gives each node's domain, or 0 for none, and `free` the pods that it takes as it is.
    """
    rows = np.flatnonzero((offer.room > 0) & (domains > 0))
    if not len(rows):
        return []
    rows = rows[np.lexsort((offer.loss[rows], offer.rank[rows], domains[rows]))]
    names, starts, place = np.unique(domains[rows], return_index=True, return_inverse=True)
    free = np.minimum(free[rows], pods)
    gain = np.clip(offer.room[rows] - free, 0, pods)
    short = pods - np.add.reduceat(free, starts)
    before = np.cumsum(gain) - gain  # less that at its start, what the domain's cheaper nodes gain
    taken = np.clip(short[place] - (before - before[starts][place]), 0, gain)
    rank = np.maximum.reduceat(np.where(taken > 0, offer.rank[rows], 0), starts)
    order = np.lexsort((-short, np.add.reduceat(taken * offer.loss[rows], starts), rank))
    ranked: list[int] = names[order[(np.add.reduceat(taken, starts) >= short)[order]]].tolist()
    return ranked
