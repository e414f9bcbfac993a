"""Estimates, for all nodes at once, what removing running pods would gain and cost."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from msgspec import Struct

from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.nodes import Vector
from gangline.engine.placement import search
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.topology import holding, pods_by_placer
from gangline.engine.plugins.node_resources import Fit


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
        self._running, self._budget = gang.state.running, gang.cycle.budget
        self.pods = pods_by_placer(gang.pod_sets)
        self.ceilings = {placer: placer.after_eviction() for placer in self.pods}
        # The work of one pass over every running pod and every node.
        self._pass = 10 + len(candidates.rank) // 150 + self._ledger.nodes.size // 200
        self.up_to, self._rooms = cache(self._candidates_up_to), cache(self._rooms_at)

    def levels(self) -> list[float]:
        """These are the levels worth trying. There are none if no eviction could help."""
        if not self._suffice(self.ceilings):
            return []
        self._budget.spend(10 * self._pass)
        return self._candidates.levels()

    def _suffice(self, rooms: dict[Placer, Vector]) -> bool:
        most = {placer: placer.most_in(room) for placer, room in rooms.items()}
        return search.enough(self._gang.pod_sets, self._gang.need, most)

    def _candidates_up_to(self, level: float) -> tuple[Vector, Vector]:
        """This returns the slots of the candidates up to a level, and the rows of their nodes."""
        self._budget.spend(2 * self._pass)
        slots = np.flatnonzero(self._candidates.rank <= level)
        return slots, self._running.table["row"][slots]

    def _rooms_at(self, level: float) -> dict[Placer, Vector]:
        running, size = self._running, self._ledger.nodes.size
        slots, rows = self.up_to(level)
        names = {name for placer in self.pods for name in placer.sample.pod.shape.requests}
        self._budget.spend(len(names) * (self._pass + len(self.pods) * size // 200))
        freed = {
            name: np.bincount(rows, running.requests[name][slots], size).astype(np.int64)
            for name in names & running.requests.keys()
        }
        return {
            placer: np.minimum(_fit(placer).room_with(freed), ceiling)
            for placer, ceiling in self.ceilings.items()
        }

    def regions(self, level: float) -> Iterator[Domain | None]:
        """This yields the widest allowed domains that may have room. None is the whole cluster."""
        gang, rooms = self._gang, self._rooms(level)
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
                    self._budget.spend(3)
                    if domain not in covered and gang.anchors <= domain.members:
                        covered.update(domain.walk())
                        yield domain

    def offers(self, level: float, below: float | None, above: float) -> dict[Placer, Offer]:
        """The level `below` was found too low, so what it cannot open costs the next, `above`."""
        table, ledger, size = self._running.table, self._ledger, self._ledger.nodes.size
        slots, rows = self.up_to(level)
        gives = np.bincount(rows, minlength=size) > 0

        def least(values: np.ndarray) -> np.ndarray:
            self._budget.spend(2 * self._pass)
            result = np.full(size, values.max(initial=0), values.dtype)
            np.minimum.at(result, rows, values)
            return result

        largest = cache(lambda name: np.maximum(-least(-self._running.requests[name][slots]), 1))
        loss, smallest = least(self._candidates.loss[slots]), least(self._candidates.size[slots])
        rank, youngest = least(self._candidates.rank[slots]), -least(-table["started"][slots])
        offers = {}
        for placer, room in self._rooms(level).items():
            now, victims = placer.room(), np.ones(size, np.int64)
            self._budget.spend(8 * placer.pass_work)
            for name, units in placer.sample.pod.shape.requests.items():
                short = units * (now + 1) - ledger.free.get(name, now)
                if name in self._running.requests and short.max(initial=0, where=gives) > 0:
                    np.maximum(victims, -(-short // largest(name)), out=victims)
            own = rank.copy()
            if below is not None:
                np.maximum(own, above, out=own, where=self._rooms(below)[placer] <= now)
            cost = np.maximum(loss, victims * smallest)
            offers[placer] = Offer(np.where(gives, room, now), own, cost, youngest)
        return offers

    def cheapest_regions(self, level: float, offers: dict[Placer, Offer]) -> list[Domain | None]:
        """This returns the few regions that are worth clearing in earnest, cheapest first."""
        placer, pods = next(iter(self.pods.items()))
        offer, room, pods = offers[placer], placer.room(), min(pods, self._gang.need.pods)

        def guess(domain: Domain | None) -> float:
            if domain is None:
                return 0.0
            self._budget.spend(25 + len(domain.rows) // 20)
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


def _fit(placer: Placer) -> Fit:
    return next(check for check in placer.filters if isinstance(check, Fit))
