"""Finds the cheapest pods whose going lets a gang fit. Preemption and reservations both use it.

Columns give a bound on what each node could gain and an estimate of the cost. Nodes are then
opened cheapest first, by really lifting pods in a trial, until the gang's own `place` succeeds.
Last, every pod that the placement can do without is put back.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise

import numpy as np
from msgspec import Struct

from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.network import Domain
from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement import search
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.search import Effort
from gangline.engine.placement.topology import holding, pods_by_placer
from gangline.engine.plugins.node_resources import Fit

_STEPS = 100_000  # pods lifted
_SECOND_LOOKS = 64  # at nodes that cost more than they seemed to
_FEW_PODS = 8  # up to here, a gang under spread or affinity is cheap to try again and again
_PROOFS = 256  # full placements spent on sparing victims

Bundle = Sequence[PodInfo]
Cost = tuple[float, int]  # the highest rank taken, and the worth of all that is taken


class Plan(Struct):
    cost: Cost
    removed: list[PodInfo]
    bookings: dict[PodInfo, Booking]


class Offer(Struct):
    """What lifting every giver up to some rank would do for one placer, by node."""

    room: Vector
    rank: np.ndarray
    loss: Vector
    youngest: np.ndarray


class VictimSearch:
    def __init__(self, gang: Gang, candidates: Candidates) -> None:
        self._gang, self._candidates, self._ledger = gang, candidates, gang.ledger
        self._running = gang.state.running
        self._pods = pods_by_placer(gang.pod_sets)
        self._ceilings = {placer: placer.ceiling() for placer in self._pods}
        self._effort = Effort(_STEPS)
        self._removed: dict[PodInfo, Booking] = {}
        self._bundles: list[Bundle] = []
        self._level = 0.0
        self._up_to, self._rooms = cache(self._candidates_up_to), cache(self._rooms_at)

    def find(self) -> Plan | None:
        rank = self._candidates.rank
        levels: list[float] = np.unique(rank[rank < np.inf]).tolist()
        first = bisect_left(levels, True, key=lambda level: bool([*self._regions(level)]))
        below = levels[first - 1] if first else None
        for index in _galloping(first, len(levels)):
            self._level = levels[index]
            offers = {placer: self._offer(placer, below) for placer in self._pods}
            regions = sorted(self._regions(self._level), key=lambda r: self._guess(r, offers))
            del regions[self._ledger.policy.domains_tried :]
            plans = [plan for r in regions if (plan := self._clear(r, offers))]
            if plans or self._effort.cut_short:
                return min(plans, key=lambda plan: plan.cost, default=None)
            below = self._level
        return None

    # Estimates

    def _candidates_up_to(self, level: float) -> tuple[Vector, Vector]:
        """The slots of the givers up to a rank, and the rows of their nodes."""
        slots = np.flatnonzero(self._candidates.rank <= level)
        return slots, self._running.table["row"][slots]

    def _rooms_at(self, level: float) -> dict[Placer, Vector]:
        """At most how many pods each node would take with every giver up to a rank gone."""
        running, size = self._running, self._ledger.nodes.size
        slots, rows = self._up_to(level)
        freed = {
            name: np.bincount(rows, running.requests[name][slots], size).astype(np.int64)
            for name in {name for placer in self._pods for name in placer.sample.pod.shape.requests}
        }
        return {
            placer: np.minimum(_fit(placer).room_with(freed), ceiling)
            for placer, ceiling in self._ceilings.items()
        }

    def _regions(self, level: float) -> Iterator[Domain | None]:
        """The widest domains allowed that may have room; None stands for the whole cluster."""
        gang, rooms = self._gang, self._rooms(level)
        if not search.enough(gang.pod_sets, gang.need, {p: int(r.sum()) for p, r in rooms.items()}):
            return
        if (
            gang.topology is None
            or gang.state.tree.limit(gang.topology) == gang.state.tree.root.tier
        ):
            yield None
            return
        tree, covered = gang.state.tree, set[Domain]()
        for tier, domains in reversed(tree.root.levels):
            if tier <= tree.limit(gang.topology):
                fit, _ = holding(domains, [(rooms[p], n) for p, n in self._pods.items()])
                for index in np.flatnonzero(fit >= gang.need.pods).tolist():
                    domain = domains.domains[index]
                    if domain not in covered and gang.anchors <= domain.members:
                        covered.update(domain.walk())
                        yield domain

    def _offer(self, placer: Placer, below: float | None) -> Offer:
        """Costs are low estimates for one more pod on each node."""
        table, ledger, size = self._running.table, self._ledger, self._ledger.nodes.size
        slots, rows = self._up_to(self._level)
        gives = np.bincount(rows, minlength=size) > 0

        def least(values: np.ndarray) -> np.ndarray:
            result = np.full(size, values.max(initial=0), values.dtype)
            np.minimum.at(result, rows, values)
            return result

        room, now = self._rooms(self._level)[placer], placer.room()
        victims = np.ones(size, np.int64)
        for name, units in placer.sample.pod.shape.requests.items():
            short = units * (now + 1) - ledger.free.get(name, now)
            if short.max(initial=0, where=gives) > 0:
                largest = -least(-self._running.requests[name][slots])
                np.maximum(victims, -(-short // np.maximum(largest, 1)), out=victims)
        loss = np.maximum(
            least(self._candidates.loss[slots]), victims * least(table["size"][slots])
        )
        rank = least(self._candidates.rank[slots])
        if below is not None:
            rank[self._rooms(below)[placer] <= now] = self._level
        room = np.where(gives, room, now)
        return Offer(room, rank, loss, -least(-table["started"][slots]))

    def _guess(self, domain: Domain | None, offers: dict[Placer, Offer]) -> float:
        if domain is None:
            return 0.0
        placer, pods = next(iter(self._pods.items()))
        offer, now = offers[placer], placer.room()[domain.rows]
        gains = np.maximum(offer.room[domain.rows] - now, 0)
        losses = np.sort(np.repeat(offer.loss[domain.rows], gains))
        return float(losses[: max(min(pods, self._gang.need.pods) - int(now.sum()), 0)].sum())

    # The trial

    def _clear(self, domain: Domain | None, offers: dict[Placer, Offer]) -> Plan | None:
        self._removed, self._bundles = {}, []
        with self._ledger.trial():
            try:
                for _ in self._remove_more(domain, offers):
                    if bookings := self._prove(domain):
                        bookings = self._reprieve_at_once(domain, bookings) or self._reprieve(
                            domain, bookings
                        )
                        return Plan(self._cost(list(self._removed)), list(self._removed), bookings)
                return None
            finally:
                self._candidates.count(list(self._removed), -1)

    def _prove(self, domain: Domain | None) -> dict[PodInfo, Booking] | None:
        self._gang.effort.steps = max(self._gang.effort.steps, 64)
        with self._ledger.trial() as trial:
            if self._gang.place(domain):
                return {info: info.booking for info in trial.before() if info.booking}
        return None

    def _remove_more(self, domain: Domain | None, offers: dict[Placer, Offer]) -> Iterator[None]:
        """Lifts ever more, and pauses whenever a placement is worth trying."""
        gang = self._gang
        rows = ALL if domain is None else domain.rows
        if gang.need.pods > _FEW_PODS and not gang.subgroups and any(p.coupled for p in self._pods):
            self._open_in_step(rows, offers)
        openers = {p: self._open_nodes(p, offers[p], domain) for p in self._pods}
        for extra in _galloping(0, 2**31):
            opened = False
            for placer, pods in self._pods.items():
                wanted = min(pods, gang.need.pods)
                while placer.most(rows) < wanted and not self._could_fit(domain):
                    if not next(openers[placer], False):
                        break
                opened |= sum(next(openers[placer], False) for _ in range(extra)) > 0
            yield
            if gang.over_quota or (extra and not opened):
                break
        # What is left helps from afar, if at all: quota, anti-affinity, devices on the network.
        rest = self._cheapest_first(self._up_to(self._level)[0].tolist())
        for start, stop in pairwise(_galloping(0, len(rest) + 1)):
            if sum([self._take(info) for info in rest[start:stop]]):
                yield

    def _could_fit(self, domain: Domain | None) -> bool:
        return search.could_fit(
            self._gang.pod_sets, self._gang.need, domain.rows if domain else ALL
        )

    def _open_in_step(self, rows: Rows, offers: dict[Placer, Offer]) -> None:
        """Rehearse the placement, and open only nodes that the next pod may go to.

        Under spread or affinity the cheapest nodes overall may be the wrong ones, and nearly
        all would be opened. This lifts nothing unless every pod gets a place.
        """
        inside = np.zeros(self._ledger.nodes.size, bool)
        inside[rows] = True
        queue = [(pod_set.placer, info) for pod_set in self._gang.pod_sets for info in pod_set.pods]
        untried = {placer: inside & (offers[placer].room > 0) for placer in self._pods}
        del queue[self._gang.need.pods :]
        seated = all(self._seat(p, info, inside, untried[p], offers[p]) for p, info in queue)
        for _, info in queue:
            self._ledger.assign(info, None)
        if not seated:
            self._put_back_from(0)

    def _seat(
        self, placer: Placer, info: PodInfo, inside: Mask, untried: Mask, offer: Offer
    ) -> bool:
        """Book a pod, on the cheapest node that can be opened for it if none is."""
        allowed, looks = untried.copy(), _SECOND_LOOKS
        for check in placer.filters:
            for answer in (check.room(ALL), check.gate(info)) if check.coupled else ():
                allowed &= True if answer is None else answer > 0
        while not len(free := np.flatnonzero(placer.open(info) & inside)):
            rows = np.flatnonzero(allowed & untried)
            if not len(rows) or self._effort.cut_short:
                return False
            for column in (offer.rank, offer.loss):
                rows = rows[column[rows] == column[rows].min()]
            row, mark = int(rows[offer.youngest[rows].argmax()]), len(self._bundles)
            guess = offer.rank[row], offer.loss[row]
            cost = self._open(placer, row, guess)
            if cost is None:
                untried[row] = False
            elif cost > guess and looks:
                looks -= 1
                offer.rank[row], offer.loss[row] = cost
                self._put_back_from(mark)
        return placer.book(info, int(free[0]))

    def _open_nodes(self, placer: Placer, offer: Offer, domain: Domain | None) -> Iterator[bool]:
        """Each step makes room for one more pod, on the node where that costs least."""
        useful: Mask = offer.room > placer.room() * placer.open(placer.sample)
        rows = np.flatnonzero(useful) if domain is None else domain.rows[useful[domain.rows]]
        names, loss = self._ledger.nodes.name_rank[rows], offer.loss[rows]
        # Subgroups need whole domains, so equal nodes go in the tree's order.
        ties = (np.arange(len(rows)),) if self._gang.subgroups else (names, -offer.youngest[rows])
        rows = rows[np.lexsort((*ties, loss, offer.rank[rows]))]
        waiting = (((offer.rank[r], offer.loss[r]), i, int(r)) for i, r in enumerate(rows))
        heap: list[tuple[Cost, int, int]] = list(islice(waiting, 1))
        looks = _SECOND_LOOKS
        while not self._effort.cut_short:
            # Nodes enter the heap in order, so one newcomer for each that leaves is enough.
            for item in islice(waiting, 1):
                heapq.heappush(heap, item)
            if not heap:
                return
            guess, place, row = heapq.heappop(heap)
            mark = len(self._bundles)
            cost = self._open(placer, row, guess)
            if cost is None:
                continue
            if looks and heap and cost > guess and cost > heap[0][0]:
                looks -= 1
                self._put_back_from(mark)
                heapq.heappush(heap, (cost, place, row))
                continue
            if placer.slots(row) < offer.room[row]:
                heapq.heappush(heap, (min(cost, guess), place, row))
            yield True

    def _open(self, placer: Placer, row: int, guess: Cost) -> Cost | None:
        """Lift the cheapest pods that let the node take one more, or none."""
        slots, rank, before = self._running.slots, self._candidates.rank, placer.slots(row)
        here = [slots[info] for info in self._ledger.pods_on_node.get(row, ()) if info in slots]
        candidates = self._cheapest_first([slot for slot in here if rank[slot] <= self._level])
        mark = len(self._bundles)
        if not any(self._take(info) and placer.slots(row) > before for info in candidates):
            self._put_back_from(mark)
            return None
        cost = self._cost_from(mark)
        # Nothing is cheaper if all that came before the last cost nothing, as leaving pods do.
        if cost <= guess or cost == self._cost_from(len(self._bundles) - 1):
            return cost
        for bundle in self._bundles[mark:-1][::-1]:
            self._put_back(bundle)
            if placer.slots(row) <= before or self._candidates.tears(bundle):
                self._remove(bundle)
            else:
                self._bundles.remove(bundle)
        cost, several = self._cost_from(mark), self._bundles[mark:]
        # One larger pod may cost less than several small ones.
        self._put_back_from(mark)
        for info in candidates:
            if (rank[slots[info]], self._candidates.loss[slots[info]]) < cost and self._take(info):
                if placer.slots(row) > before and self._cost_from(mark) < cost:
                    return self._cost_from(mark)
                self._put_back_from(mark)
        for bundle in several:
            self._remove(bundle)
        self._bundles += several
        return cost

    def _cheapest_first(self, slots: list[int]) -> list[PodInfo]:
        rank, loss, infos = self._candidates.rank, self._candidates.loss, self._running.pods
        keyed = [
            (rank.item(slot), loss.item(slot), -info.started, -info.pod.rank, info.pod.key, slot)
            for slot in slots
            if (info := infos[slot]) and info.booking
        ]
        return [info for *_, slot in sorted(keyed) if (info := infos[slot])]

    def _take(self, info: PodInfo) -> bool:
        if info.booking is None or not self._effort.spend():
            return False
        bundle = self._candidates.bundle(info)
        if bundle:
            self._remove(bundle)
            self._bundles.append(bundle)
        return bool(bundle)

    def _remove(self, bundle: Bundle) -> None:
        for info in bundle:
            assert info.booking
            self._removed[info] = info.booking
            self._ledger.assign(info, None)
        self._candidates.count(bundle, 1)

    def _put_back(self, bundle: Bundle) -> None:
        for info in bundle:
            self._ledger.assign(info, self._removed.pop(info))
        self._candidates.count(bundle, -1)

    def _put_back_from(self, mark: int) -> None:
        while len(self._bundles) > mark:
            self._put_back(self._bundles.pop())

    def _cost_from(self, mark: int) -> Cost:
        return self._cost([info for bundle in self._bundles[mark:] for info in bundle])

    def _cost(self, infos: list[PodInfo]) -> Cost:
        slots = [self._running.slots[info] for info in infos]
        sizes, rank = self._running.table["size"], self._candidates.rank
        return max(map(rank.item, slots), default=0.0), sum(map(sizes.item, slots))

    # Sparing

    def _reprieve_at_once(
        self, domain: Domain | None, bookings: dict[PodInfo, Booking]
    ) -> dict[PodInfo, Booking] | None:
        """Spare by the bounds alone, with one proof at the end, or spare nobody.

        Pods that go one at a time make each proof dear, and their bounds are mostly exact.
        """
        if not any(placer.coupled for placer in self._pods):
            return None
        removed = list(self._removed)
        self._reprieve(domain, bookings, proving=False)
        found = self._prove(domain)
        if not found:
            self._remove([info for info in removed if info not in self._removed])
        return found

    def _reprieve(
        self, domain: Domain | None, bookings: dict[PodInfo, Booking], proving: bool = True
    ) -> dict[PodInfo, Booking]:
        """Put back all that the gang can do without, dearest first."""
        proofs = _PROOFS

        def can_reprieve(bundle: Bundle) -> bool:
            nonlocal bookings, proofs
            self._put_back(bundle)
            if self._could_fit(domain) and (proofs > 0 or self._leaves_room(bundle, bookings)):
                proofs -= proving
                whole = not self._candidates.tears(bundle)
                if whole and (found := self._prove(domain) if proving else bookings):
                    bookings = found
                    return True
            self._remove(bundle)
            return False

        # Bundles of one gang come back in the reverse of their going, so that it is never torn.
        dearest = {b[0].job: self._cost(list(b)) for b in sorted(self._bundles, key=len)}
        turn = {id(bundle): i for i, bundle in enumerate(self._bundles)}
        left = sorted(self._bundles, key=lambda b: (dearest[b[0].job], turn[id(b)]))
        batch = 1
        while left:
            reprieved = can_reprieve([info for bundle in left[-batch:] for info in bundle])
            if reprieved or batch == 1:
                del left[-batch:]
            batch = batch * 2 if reprieved else 1
        # A gang that went whole may have pods enough elsewhere to live on.
        for job in dearest:
            if job.group and not job.placed and len(job.pods) > job.minimum:
                gone = [info for info in job.pods.values() if info in self._removed]
                used = {booking.row for booking in bookings.values()}
                clear = [info for info in gone if self._removed[info].row not in used]
                if clear and can_reprieve(clear):
                    for info in gone:
                        if info in self._removed:
                            can_reprieve([info])
        return bookings

    def _leaves_room(self, bundle: Bundle, bookings: dict[PodInfo, Booking]) -> bool:
        """A quick guess that the placement in hand survives this bundle's return."""
        rows = {info.booking.row for info in bundle if info.booking}
        return rows.isdisjoint(booking.row for booking in bookings.values())


def _fit(placer: Placer) -> Fit:
    return next(check for check in placer.checks if isinstance(check, Fit))


def _galloping(start: int, stop: int) -> Iterator[int]:
    """From `start` in ever longer strides, ending on `stop` - 1."""
    stride = 1
    while start < stop:
        yield start
        start = min(start + stride, max(stop - 1, start + 1))
        stride *= 2
