"""Makes room for a gang by placing its pods one at a time, each on the cheapest node it may use.

Under affinity, spread or subgroups, the cheapest nodes of the whole cluster are mostly the wrong
ones. So pods that must stay together first pick the domain that is cheapest to clear.
"""

from functools import partial

import numpy as np
from msgspec.structs import replace

from gangline.engine.actions.estimates import Offer, cheapest_domains
from gangline.engine.actions.removal import SECOND_LOOKS, Removal
from gangline.engine.ledger.nodes import Mask, Rows
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.colocation import Colocated
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer
from gangline.engine.placement.topology import pods_by_placer

_DOMAINS = 8  # tried for one set of pods


class PodByPod:
    def __init__(self, gang: Gang, removal: Removal, offers: dict[Placer, Offer]) -> None:
        self._ledger, self._budget = gang.ledger, gang.cycle.budget
        self._removal, self._offers = removal, offers
        self._booked: dict[PodInfo, float] = {}  # with what each added to `_taken`
        # By node, the part of what it offers that the gang has taken already.
        self._taken = np.zeros(gang.ledger.nodes.size)

    def place(self, parts: list[Colocated], rows: Rows) -> dict[PodInfo, Booking] | None:
        """This returns where each pod would go, with the victims removed and no pod booked."""
        inside = np.zeros(self._ledger.nodes.size, bool)
        inside[rows] = True
        in_all = pods_by_placer([pod_set for part in parts for pod_set in part.pod_sets])
        placed = all(self._place(part, self._with_room_for(in_all, part, inside)) for part in parts)
        bookings = {info: info.booking for info in self._booked if info.booking}
        self._unbook_from(0)
        return bookings if placed else None

    def _with_room_for(self, in_all: dict[Placer, int], part: Colocated, inside: Mask) -> Mask:
        """Under affinity the first subgroup picks the domain of the others, which must fit too."""
        for placer, pods in pods_by_placer(part.pod_sets).items():
            if pods < in_all[placer] and placer.follows(placer.sample):
                domains, offer = placer.colocation(), self._offers[placer]
                if domains is not None:
                    self._budget.spend(100 + len(domains) // 8)
                    room = placer.room()
                    if ranked := cheapest_domains(domains * inside, room, offer, in_all[placer]):
                        inside = inside & (domains == ranked[0])
        return inside

    def _place(self, part: Colocated, inside: Mask) -> bool:
        if part.domains is None:
            return self._place_on(part, inside)
        counts = pods_by_placer(part.pod_sets)
        placer, pods = next(iter(counts.items()))
        offer, first = self._offers[placer], part.pod_sets[0]
        domains = part.domains * (inside & first.placer.allowed(first.pods[0]))
        left = (offer.room * (1.001 - self._taken)).astype(np.int64)
        self._budget.spend(100 + len(left) // 8)
        # The other kinds of pod count by how many of them a node holds.
        self._budget.spend(len(counts) * placer.pass_work)
        sizes = {each: 1 / max(self._offers[each].room.max(), 1) for each in counts}
        in_all = int(sum(n * sizes[each] for each, n in counts.items()) / sizes[placer] + 0.001)
        rank = partial(cheapest_domains, domains, placer.room(), replace(offer, room=left))
        ranked = rank(in_all) or (rank(pods) if in_all > pods else [])
        booked, removed = len(self._booked), len(self._removal.bundles)
        for domain in ranked[:_DOMAINS]:
            if self._place_on(part, inside & (part.domains == domain)):
                return True
            self._unbook_from(booked)
            self._removal.put_back_from(removed)
        return False

    def _place_on(self, part: Colocated, nodes: Mask) -> bool:
        for pod_set in part.pod_sets:
            untried = nodes & (self._offers[pod_set.placer].room > 0)
            if not all(self._place_pod(pod_set.placer, e, nodes, untried) for e in pod_set.pods):
                return False
        return True

    def _place_pod(self, placer: Placer, info: PodInfo, nodes: Mask, untried: Mask) -> bool:
        """`untried` loses the nodes on which no eviction makes room."""
        offer, removal, looks = self._offers[placer], self._removal, SECOND_LOOKS
        self._budget.spend(20 + 2 * placer.pass_work)
        allowed = nodes & placer.allowed(info)
        opened = np.flatnonzero(allowed & (placer.room() > 0))
        # The fullest node goes first, which keeps larger gaps for larger pods.
        if any(self._book(placer, info, row) for row in self._fullest_first(opened)):
            return True
        while len(rows := np.flatnonzero(allowed & untried)):
            self._budget.spend(70 + len(rows) // 50)
            for column in (offer.rank, offer.loss):
                rows = rows[column[rows] == column[rows].min()]
            row, mark = int(rows[offer.youngest[rows].argmax()]), len(removal.bundles)
            guess = offer.rank[row], offer.loss[row]
            cost = removal.open(placer, row, guess)
            if cost is not None and cost > guess and looks and allowed.sum() > 1:
                looks -= 1
                offer.rank[row], offer.loss[row] = cost
            elif cost is not None and self._book(placer, info, row):
                return True
            else:
                untried[row] = False
            removal.put_back_from(mark)
        return False

    def _fullest_first(self, rows: np.ndarray) -> list[int]:
        order = np.lexsort((self._ledger.nodes.name_rank[rows], -self._taken[rows]))
        ranked: list[int] = rows[order].tolist()
        return ranked

    def _book(self, placer: Placer, info: PodInfo, row: int) -> bool:
        if booked := placer.book(info, row):
            self._booked[info] = part = 1 / max(self._offers[placer].room.item(row), 1)
            self._taken[row] += part
        return booked

    def _unbook_from(self, mark: int) -> None:
        while len(self._booked) > mark:
            info, part = self._booked.popitem()
            assert info.booking
            self._taken[info.booking.row] -= part
            self._ledger.assign(info, None)
