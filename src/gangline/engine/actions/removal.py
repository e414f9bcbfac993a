"""The running pods that a search for room has taken off the ledger, inside its trial."""

from collections.abc import Iterable, Sequence
from itertools import starmap

from msgspec import Struct

from gangline.engine.actions.victims import Candidates
from gangline.engine.ledger.records import Booking, PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.placer import Placer

SECOND_LOOKS = 64  # at nodes that cost more than they seemed to
_MOVE_WORK = 8  # of taking a pod off its node or putting it back, beyond what the ledger counts

Bundle = Sequence[PodInfo]  # pods that go together, such as a gang that can spare none
Cost = tuple[float, int]  # the highest rank taken, and the worth of all that is taken


class Plan(Struct):
    """The gang fits as `bookings` says, in that order, once the `removed` pods have gone."""

    cost: Cost
    removed: list[PodInfo]
    bookings: dict[PodInfo, Booking]


class Removal:
    """Removes candidates up to a rank, and puts them back. The caller's trial undoes the rest."""

    def __init__(self, gang: Gang, candidates: Candidates, level: float) -> None:
        self.candidates, self.level = candidates, level
        self.removed: dict[PodInfo, Booking] = {}
        self.bundles: list[Bundle] = []  # in the order that they went
        self._taken: dict[PodInfo, None] = {}  # in order, even if put back and removed again since
        self._ledger, self._running = gang.ledger, gang.state.running
        self._budget = gang.cycle.budget

    def __enter__(self) -> "Removal":
        return self

    def __exit__(self, *_: object) -> None:
        self.candidates.count(list(self.removed), -1)

    def plan(self, bookings: dict[PodInfo, Booking]) -> Plan:
        """The pods' order is one that is allowed, as a queue gives only while it is over."""
        removed = [info for info in self._taken if info in self.removed]
        return Plan(self.cost(removed), removed, bookings)

    def take(self, info: PodInfo) -> bool:
        """This removes a pod with all that goes with it, unless it is gone or there is a veto."""
        if info.booking is None:
            return False
        self._budget.spend(8)
        if bundle := self.candidates.bundle(info, self.level):
            self.remove(bundle)
            self.bundles.append(bundle)
            for each in dict.fromkeys((info, *bundle)):
                self._taken.pop(each, None)
                self._taken[each] = None
        return bool(bundle)

    def remove(self, bundle: Bundle) -> None:
        for info in bundle:
            assert info.booking
            self.removed[info] = info.booking
            self._ledger.assign(info, None)
        self.candidates.count(bundle, 1)
        self._ledger.meter.add(_MOVE_WORK * len(bundle))

    def put_back(self, bundle: Bundle) -> None:
        for info in bundle:
            self._ledger.assign(info, self.removed.pop(info))
        self.candidates.count(bundle, -1)
        self._ledger.meter.add(_MOVE_WORK * len(bundle))

    def put_back_from(self, mark: int) -> None:
        """This returns the bundles that went since there were `mark` of them."""
        while len(self.bundles) > mark:
            self.put_back(self.bundles.pop())

    def open(self, placer: Placer, row: int, guess: Cost) -> Cost | None:
        """This removes the cheapest pods that let the node take one more, or removes none."""
        slots, rank, before = self._running.slots, self.candidates.rank, placer.slots(row)
        here = [slots[info] for info in self._ledger.pods_on_node.get(row, ()) if info in slots]
        candidates = self.cheapest_first([slot for slot in here if rank[slot] <= self.level])
        mark = len(self.bundles)
        untaken = candidates
        while not any(
            self.take(info) and placer.slots(row) > before
            for info in dict.fromkeys((*untaken, *candidates))
        ):
            tried, untaken = untaken, [info for info in untaken if info.booking]
            requests, free = placer.sample.pod.shape.requests, self._ledger.free
            short = any(r in free and free[r][row] < n * (before + 1) for r, n in requests.items())
            self.put_back_from(mark)
            # A queue's excess or a budget may have gone on the cheapest pods, while only one that
            # was then refused holds the port or the card. So those go first in the next try.
            if short or not 0 < len(untaken) < len(tried):
                return None
        cost = self._cost_from(mark)
        # Nothing is cheaper if all that came before the last cost nothing, as leaving pods do.
        if cost <= guess or cost == self._cost_from(len(self.bundles) - 1):
            return cost
        for bundle in self.bundles[mark:-1][::-1]:
            self.put_back(bundle)
            if placer.slots(row) <= before or self.candidates.tears(bundle):
                self.remove(bundle)
            else:
                del self.bundles[self.bundles.index(bundle, mark)]
        cost, several = self._cost_from(mark), self.bundles[mark:]
        # One larger pod may cost less than several small ones.
        self.put_back_from(mark)
        for info in candidates:
            if (rank[slots[info]], self.candidates.loss[slots[info]]) < cost and self.take(info):
                if placer.slots(row) > before and self._cost_from(mark) < cost:
                    return self._cost_from(mark)
                self.put_back_from(mark)
        for bundle in several:
            self.remove(bundle)
        self.bundles += several
        return cost

    def cheapest_first(self, slots: list[int]) -> list[PodInfo]:
        self._budget.spend(10 + 3 * len(slots))
        rank, loss, infos = self.candidates.rank, self.candidates.loss, self._running.pods
        owners = self._running.owned  # they take other pods along, so they go last
        keyed = [
            (
                rank.item(slot),
                info.pod.uid in owners,
                loss.item(slot),
                -info.started,
                -info.pod.rank,
                info.pod.key,
                slot,
            )
            for slot in slots
            if (info := infos[slot]) and info.booking
        ]
        return [info for *_, slot in sorted(keyed) if (info := infos[slot])]

    def cost(self, infos: Iterable[PodInfo]) -> Cost:
        slots = {info: self._running.slots[info] for info in infos}
        rank = max(starmap(self.candidates.rank_of, slots.items()), default=0.0)
        return rank, sum(map(self.candidates.size.item, slots.values()))

    def _cost_from(self, mark: int) -> Cost:
        return self.cost(info for bundle in self.bundles[mark:] for info in bundle)
