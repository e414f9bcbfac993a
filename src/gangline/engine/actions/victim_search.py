"""Finds the cheapest pods whose going lets a gang fit. Preemption and reservations both use it.

Estimates give the lowest rank of victim that could be enough, and the cheapest network domains.
Nodes are then opened cheapest first, by really removing pods in a trial, until the gang's own
placement succeeds. Last, every victim that the placement can do without is reprieved.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import islice, pairwise

import numpy as np

from gangline.engine.actions.estimates import Estimates, Offer
from gangline.engine.actions.pod_by_pod import PodByPod
from gangline.engine.actions.removal import SECOND_LOOKS, Cost, Plan, Removal
from gangline.engine.actions.reprieve import Reprieve
from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.nodes import ALL, Mask, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.colocation import colocated
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.rebook import proven
from gangline.engine.work import MILLISECOND

_FEW_PODS = 8  # up to here, a gang is cheap to place again and again
# A gang that is dear to place spends this on the domains after the first that it can clear.
_OTHER_REGIONS = 30 * MILLISECOND
# Where going pod by pod has failed, it spends this on opening nodes before it tries a higher rank.
_SECOND_WAY = 10 * MILLISECOND

Offers = dict[Placer, Offer]


class VictimSearch:
    """One search, for one gang among one ranking of the running pods. It leaves no trace."""

    def __init__(self, gang: Gang, candidates: Candidates) -> None:
        self._gang, self._candidates, self._ledger = gang, candidates, gang.ledger
        self._budget, self._estimates = gang.cycle.budget, Estimates(gang, candidates)
        parts = [] if gang.simple else colocated(gang)
        together = any(part.domains is not None for part in parts)
        self._parts = parts if together or gang.need.pods > _FEW_PODS else []
        self._first_try: tuple[float, Offers] | None = None  # the level and offers, if they did

    def find(self) -> Plan | None:
        estimates = self._estimates
        levels = estimates.levels()
        first = bisect_left(levels, True, key=lambda at: any(True for _ in estimates.regions(at)))
        lowest = first  # the levels below this one are too low
        for index in _galloping(first, len(levels)):
            level = levels[index]
            offers = estimates.offers(level, levels[lowest - 1] if lowest else None, levels[lowest])
            regions = estimates.cheapest_regions(level, offers)
            plan = self._best(level, regions, offers, pod_by_pod=True) if self._parts else None
            if plan is None and self._parts and level < levels[-1]:
                with self._budget.portion(_SECOND_WAY):
                    plan = self._best(level, regions, offers)
            elif plan is None:
                plan = self._best(level, regions, offers)
            if plan:
                self._first_try = (level, offers) if index == first else None
                return plan
            lowest = index + 1
        return None

    def carry_on(self, rows: Collection[int], taken: int) -> bool:
        """The plan of a lone pod was carried out: pods leave these rows, and it has taken one.

        This mends the estimates there, and says whether they are now what a new search would make.
        """
        if self._first_try is None:
            return False
        level, offers = self._first_try
        ((placer, offer),) = offers.items()
        offer.room[taken] -= 1
        offer.loss[list(rows)] = 0  # as for any node where a pod is leaving
        return not any(self._estimates.opens_below(level, placer, row) for row in rows)

    def find_again(self) -> Plan | None:
        """This is for the next equivalent job, after `carry_on`. None proves nothing."""
        assert self._first_try
        self._budget = self._estimates.budget = self._gang.cycle.budget
        level, offers = self._first_try
        return self._clear(level, None, offers, pod_by_pod=False)

    def _best(
        self, level: float, regions: list[Domain | None], offers: Offers, pod_by_pod: bool = False
    ) -> Plan | None:
        plans = filter(None, (self._clear(level, each, offers, pod_by_pod) for each in regions))
        if best := next(plans, None):
            with self._budget.portion(math.inf if self._gang.simple else _OTHER_REGIONS):
                for plan in plans:
                    best = min(best, plan, key=lambda each: each.cost)
        return best

    def _clear(
        self, level: float, region: Domain | None, offers: Offers, pod_by_pod: bool
    ) -> Plan | None:
        gang, removal = self._gang, Removal(self._gang, self._candidates, level)
        needs_room = gang.simple and not gang.could_fit(region)
        with self._ledger.trial(), removal:
            if pod_by_pod:
                rows = region.rows if region else ALL
                bookings = proven(gang, PodByPod(gang, removal, offers).place(self._parts, rows))
            else:
                tries = (gang.prove(region) for _ in self._remove_more(removal, region, offers))
                bookings = next(filter(None, tries), None)
            if bookings and not (needs_room and _all_needed(gang, removal, bookings)):
                bookings = Reprieve(gang, removal, region, bookings).run()
            return removal.plan(bookings) if bookings else None

    def _remove_more(
        self, removal: Removal, region: Domain | None, offers: Offers
    ) -> Iterator[None]:
        """This removes ever more pods, and pauses whenever a placement is worth trying."""
        gang, estimates = self._gang, self._estimates
        rows = region.rows if region else ALL
        openers = {p: self._open_nodes(removal, p, offers[p], region) for p in estimates.pods}
        for extra in _galloping(0, 2**31):
            opened = False
            for placer, pods in estimates.pods.items():
                wanted = min(pods, gang.need.pods)
                while placer.most(rows) < wanted and not gang.could_fit(region):
                    if not next(openers[placer], False):
                        break
                opened |= sum(next(openers[placer], False) for _ in range(extra)) > 0
            yield
            if gang.over_quota or (extra and not opened):
                break
        # What is left helps several kinds of pod to share a node, or else helps from afar: by
        # quota, anti-affinity or devices on the network.
        slots, nodes = estimates.up_to(removal.level)
        if not (gang.over_quota or any(placer.coupled for placer in gang.placers)):
            useful = np.zeros(self._ledger.nodes.size, bool)
            useful[rows] = np.any(list(estimates.ceilings.values()), axis=0)[rows]
            slots = slots[useful[nodes]]
        rest = removal.cheapest_first(slots.tolist())
        for start, stop in pairwise(_galloping(0, len(rest) + 1)):
            if sum([removal.take(info) for info in rest[start:stop]]):
                yield

    def _open_nodes(
        self, removal: Removal, placer: Placer, offer: Offer, region: Domain | None
    ) -> Iterator[bool]:
        """Each step makes room for one more pod, on the node where that costs least."""
        useful: Mask = offer.room > placer.room() * placer.open(placer.sample)
        rows = np.flatnonzero(useful) if region is None else region.rows[useful[region.rows]]
        self._budget.spend(20 + len(rows) // 5)
        names = self._ledger.nodes.name_rank[rows]
        # Subgroups need whole domains, so equal nodes go in the tree's order.
        ties = (np.arange(len(rows)),) if self._gang.subgroups else (names, -offer.youngest[rows])
        ordered = _in_order(rows, (*ties, offer.loss[rows], offer.rank[rows]))
        waiting = (((offer.rank.item(r), offer.loss.item(r)), i, r) for i, r in enumerate(ordered))
        heap: list[tuple[Cost, int, int]] = []
        looks = SECOND_LOOKS

        def admit() -> bool:
            """Nodes enter the heap in order, so one newcomer for each look at it is enough."""
            for item in islice(waiting, 1):
                heapq.heappush(heap, item)
            return bool(heap)

        while admit():
            guess, place, row = heapq.heappop(heap)
            mark = len(removal.bundles)
            cost = removal.open(placer, row, guess)
            if cost is None:
                continue
            if looks and cost > guess and admit() and cost > heap[0][0]:
                looks -= 1
                removal.put_back_from(mark)
                heapq.heappush(heap, (cost, place, row))
                continue
            if placer.slots(row) < offer.room[row]:
                heapq.heappush(heap, (min(cost, guess), place, row))
            yield True


def confirm(gang: Gang, candidates: Candidates, plan: Plan, newcomers: bool) -> Plan | None:
    """This checks a plan that was made on a copy of the ledger, by the same rules and vetoes.

    Pods may have started on its nodes since. They go too if they rank no higher than its victims
    or, with `newcomers`, if they are candidates at all. But the plan is void if it would now evict
    pods on other nodes that the search never weighed, as when a victim is no longer spare.
    """
    if not all(map(gang.places, plan.bookings)):
        return None
    ledger, slots = gang.ledger, gang.state.running.slots
    ranks = {info: candidates.rank.item(slots[info]) for info in plan.removed if info in slots}
    victims = [info for info, rank in ranks.items() if rank < math.inf]
    highest = max(map(ranks.__getitem__, victims), default=0)
    # The level after its victims' own lets their jobs end.
    above = [at for at in candidates.levels() if at < int(highest) + 1]
    level = np.finfo(float).max if newcomers else max(above, default=0)
    removal = Removal(gang, candidates, float(level))
    with ledger.trial(), removal:
        for info in victims:
            removal.take(info)
        bookings = proven(gang, plan.bookings)
        if bookings is None:
            for info, booking in plan.bookings.items():
                placer = gang.placer_of(info)
                if placer.slots(booking.row) or removal.open(placer, booking.row, (0.0, 0)):
                    placer.book_like(info, booking)
            for info in plan.bookings:
                ledger.assign(info, None)
            bookings = proven(gang, plan.bookings)
        if bookings is None:
            return None
        if not newcomers:  # a reservation evicts nobody, so the search's reprieves will do
            bookings = Reprieve(gang, removal, None, bookings).run(moving=False)
        confirmed = removal.plan(bookings)
    rows = {booking.row for booking in plan.bookings.values()}
    added = (info for info in confirmed.removed if info.placed and info not in ranks)
    spreads = any(info.booking and info.booking.row not in rows for info in added)
    return None if spreads and not newcomers else confirmed


def _all_needed(gang: Gang, removal: Removal, bookings: dict[PodInfo, Booking]) -> bool:
    """A lone pod that fitted nowhere cannot do without a pod that would crowd it off its node."""
    if len(gang.pods) > 1:
        return len(removal.removed) == 1
    row, free = bookings[gang.pods[0]].row, gang.ledger.free
    spare = {r: free[r].item(row) - n for r, n in gang.pods[0].pod.shape.requests.items()}
    return all(
        booking.row == row and any(n > spare.get(r, n) for r, n in info.pod.shape.requests.items())
        for info, booking in removal.removed.items()
    )


def _in_order(rows: Vector, keys: tuple[np.ndarray, ...]) -> Iterator[int]:
    """This yields the rows as `lexsort` orders them. Often one is enough, which needs no sort."""
    if not len(rows):
        return
    best = (keys[-1] == keys[-1][keys[-1].argmin()]).nonzero()[0]  # argmin is quicker than min
    for key in keys[-2::-1]:
        values = key.take(best)
        best = best[values == values[values.argmin()]]
    yield rows.item(best[0])
    yield from rows[np.lexsort(keys)[1:]].tolist()


def _galloping(start: int, stop: int) -> Iterator[int]:
    """This counts from `start` in ever longer strides, and ends on `stop` - 1."""
    stride = 1
    while start < stop:
        yield start
        start = min(start + stride, max(stop - 1, start + 1))
        stride *= 2
