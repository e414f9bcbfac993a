"""Books alike pods on the best nodes. Gangs, topology and preemption all place through this."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo, State
from gangline.engine.placement.rooms import Rooms, pass_work, passes_of, smallest
from gangline.engine.plugins.interface import (
    UNLIMITED,
    Aligner,
    Allocator,
    Check,
    Checker,
    Filter,
    Obstacle,
    Score,
)
from gangline.engine.plugins.node_resources import Fit
from gangline.engine.work import Cycle
from gangline.model.numa import Zones
from gangline.model.pods import Grant

_NOWHERE = np.iinfo(np.int64).min
_WAYS = 32  # of booking one pod on one node, tried to find a cheap one or an earlier one
_SETUP_WORK = 60
_ORDER_SPAN = 4  # places in a preferred order stay below this many times the number of nodes


class Placer:
    """Holds every plugin's check for one kind of pod, for one decision or one batch."""

    def __init__(self, ledger: Ledger, cycle: Cycle, sample: PodInfo) -> None:
        self.ledger, self.cycle, self.sample = ledger, cycle, sample
        self._spend, self.pass_work = cycle.budget.spend, pass_work(ledger)
        self._spend(_SETUP_WORK)
        self.checks: list[Check] = [
            check for each in ledger.plugins_of(Checker) if (check := each.check(cycle, sample))
        ]
        self.filters: list[Filter] = []
        self._scores: list[Score] = []
        self._allocators: list[Allocator] = []
        aligners: list[Aligner] = []
        by_role: tuple[list[Any], ...] = self.filters, self._scores, self._allocators, aligners
        self.coupled, self.plain, stepwise = False, True, False
        for check in self.checks:
            kind: type = type(check)
            for role in _roles(kind):
                by_role[role].append(check)
            self.coupled |= check.coupled
            self.plain &= check.plain
            stepwise |= check.stepwise
        self._aligner = aligners[0] if aligners and self._allocators else None
        self._counters, self._local = self.filters[:], self._scores
        self._quickest_first, self._coupled = self.filters[:], list[Filter]()
        if not self.plain:
            self._quickest_first.sort(key=lambda check: not check.plain)
        self._coupled_passes, self.personal = 0, False
        if self.coupled:
            self._coupled = [check for check in self.filters if check.coupled]
            self._counters = [check for check in self.filters if not check.coupled]
            self._local = [check for check in self._scores if not check.coupled]
            self._coupled_passes = passes_of(self._coupled)
            self.personal = any(check.personal for check in self._coupled)
        self._filter_passes = passes_of(self.filters)
        # With neither, `room` is exact: that many pods fit, and no more.
        self.exact = not (self.coupled or self._allocators)
        self.stepwise = stepwise or not self.exact
        self._rooms = Rooms.of(ledger, tuple(self._counters))
        self._extra: Filter | None = None
        # When set, how much more than its least charge each pod may cost.
        self.slack: dict[str, int] = {}
        # When set, it replaces every score but those that the pod asked for. Lowest goes first.
        self.preferred_order: Vector | None = None

    @property
    def lasting(self) -> bool:
        """It holds nothing of its job or its decision, so it may serve another pod of its kind."""
        return self.exact and self.plain and all(check.lasting for check in self.filters)

    def again(self, cycle: Cycle, sample: PodInfo) -> None:
        self.cycle, self.sample, self._spend = cycle, sample, cycle.budget.spend

    def confine(self, extra: Filter | None) -> None:
        """This adds a filter that is not coupled, in place of the one that it added before."""
        for filters in (self.filters, self._counters, self._quickest_first):
            if self._extra:
                filters.remove(self._extra)
            if extra:
                filters.insert(0, extra)
        self._extra, self.preferred_order = extra, None
        self._rooms = Rooms.of(self.ledger, tuple(self._counters))

    @property
    def fit(self) -> Fit:
        return next(check for check in self.filters if type(check) is Fit)

    @property
    def until(self) -> float:
        """Time alone changes its answers then."""
        return min([check.until for check in self.filters], default=math.inf)

    def postpone(self, start: float | None) -> None:
        """The pods would start only then, which may close more nodes. None undoes every call."""
        for check in self.filters:
            check.postpone(start)
        self._rooms = Rooms.of(self.ledger, tuple(self._counters))

    def room(self) -> Vector:
        """At most how many more pods fit on each node. Do not modify or keep it."""
        room = self._rooms.current(self._spend)
        self._spend(3 + self.pass_work * self._coupled_passes)
        for check in self._coupled:
            room = np.minimum(room, check.room(ALL))
        return room

    def most(self, rows: Rows = ALL) -> int:
        """At most how many more pods fit on these nodes in all."""
        self._spend(self.pass_work * (1 + 8 * self._coupled_passes))
        most = int(self.room()[rows].sum())
        return min([most, *[check.limit() for check in self._coupled]]) if self._coupled else most

    def most_in(self, room: Vector) -> int:
        """This returns at most how many pods would fit in all, if evictions made this room."""
        self._spend(self.pass_work * (1 + 4 * self._coupled_passes))
        return min([int(room.sum()), *(check.most_in(room) for check in self.filters)])

    def favoured_room(self, pods: int) -> Vector:
        """This is the room on the fewest of the pod's preferred nodes that hold so many pods."""
        room, wishes = self.room(), _preference(self._local, ALL)
        self._spend(self.pass_work * (1 + passes_of(self._local)))
        if isinstance(wishes, int):
            return room
        best_first = np.argsort(-wishes)
        last = min(int(np.searchsorted(room[best_first].cumsum(), pods)), len(room) - 1)
        return np.where(wishes >= wishes[best_first[last]], room, 0)

    def open(self, info: PodInfo) -> Mask:
        """The pod could go to these nodes next, unless `book` is vetoed there."""
        return self._gated(info, self.room() > 0)

    def allowed(self, info: PodInfo) -> Mask:
        """The pods on other nodes do not keep the pod from these."""
        mask = self.ledger.nodes.present.copy()
        for check in self._coupled:
            mask &= check.room(ALL) > 0
        return self._gated(info, mask)

    def _gated(self, info: PodInfo, mask: Mask) -> Mask:
        self._spend(self.pass_work * (2 + 4 * self._coupled_passes))
        for check in self._coupled:
            if (gate := check.gate(info)) is not None:
                mask &= gate
        return mask

    def slots(self, row: int) -> int:
        """This returns the room on one node, or 0 if the next pod may not go there."""
        room = self._room_at(row)
        return room if room and all(c.admits(self.sample, row) for c in self._coupled) else 0

    def has_room(self, row: int) -> bool:
        """This says whether a booking on the node is worth trying."""
        self._spend(5 + self._filter_passes + 3 * self._coupled_passes)
        return all(check.has_room(row) for check in self._quickest_first)

    def _room_at(self, row: int) -> int:
        self._spend(5 + self._filter_passes + 3 * self._coupled_passes)
        room = UNLIMITED
        for check in self._quickest_first:
            if not (room := min(room, check.room_at(row))):
                break
        return room

    def admits(self, info: PodInfo, row: int) -> bool:
        """This says whether this very pod may go to the node next, if there is room."""
        if self.personal:
            return bool(self.allowed(info)[row])
        self._spend(3 * self._coupled_passes)
        return all(check.admits(info, row) for check in self._coupled)

    def after_eviction(self) -> Vector:
        """This returns at most how many pods each node would hold if any pods could be evicted."""
        self._spend(4 * self.pass_work * self._filter_passes)
        return smallest([check.after_eviction() for check in self.filters])

    def colocation(self) -> Vector | None:
        found = (check.colocation() for check in self._coupled)
        return next((domains for domains in found if domains is not None), None)

    def follows(self, info: PodInfo) -> bool:
        return any(check.follows(info) for check in self._coupled)

    def ceiling(self, uncordoned: bool = False) -> Vector:
        """At most how many pods each node would hold if it were empty."""
        self._spend(3 * self.pass_work * self._filter_passes)
        return smallest([c.uncordoned() if uncordoned else c.ceiling() for c in self.filters])

    def ceiling_in_the_end(self) -> Vector:
        """This is `ceiling`, once what closes nodes only for a known time has passed."""
        self._spend(3 * self.pass_work * self._filter_passes)
        rooms = [c.uncordoned() if c.until < math.inf else c.ceiling() for c in self.filters]
        return smallest(rooms)

    def book(self, info: PodInfo, row: int) -> bool:
        """Book a pod on an open node, unless an allocator vetoes it."""
        self._spend(12)
        if self.slack or self._aligner:
            most = [(name, info.charge.get(name, 0) + more) for name, more in self.slack.items()]
            ways = islice(self.bookings(info, row), _WAYS)
            cheap = next((b for b in ways if all(b.charge.get(k, 0) <= n for k, n in most)), None)
            if cheap:
                self.ledger.assign(info, cheap)
            return cheap is not None
        grants: tuple[Grant, ...] = ()
        for check in self._allocators:
            chosen = check.choose(info, row)
            if chosen is None:
                return False
            grants += chosen
        self.ledger.assign(info, self.ledger.booking(info, row, State.ASSUMED, grants))
        return True

    def book_like(self, info: PodInfo, earlier: Booking) -> bool:
        """This books a pod on its earlier node, with the same devices if it can still have them.

        A gang that had to backtrack may fit in no other way.
        """
        row = earlier.row
        if not self.book(info, row):
            return False
        first = info.booking
        if first and first.grants != earlier.grants and not self.slack:
            self.ledger.assign(info, None)
            ways = islice(self.bookings(info, row), _WAYS)
            self.ledger.assign(info, next((b for b in ways if b.grants == earlier.grants), first))
        return True

    def bookings(self, info: PodInfo, row: int) -> Iterator[Booking]:
        """Every way to book a pod on an open node. Roll one back before taking the next."""

        def extend(grants: tuple[Grant, ...], checks: list[Allocator]) -> Iterator[Booking]:
            if not checks:
                yield self.ledger.booking(info, row, State.ASSUMED, grants)
                return
            for chosen in checks[0].choices(info, row):
                yield from extend(grants + chosen, checks[1:])

        def aligned(aligner: Aligner) -> Iterator[Booking]:
            for zones in aligner.zones(row):
                if zones is None:
                    yield from extend((), self._allocators)
                elif (grants := self._grants_in(info, row, zones)) is not None:
                    yield self.ledger.booking(info, row, State.ASSUMED, grants)

        return aligned(self._aligner) if self._aligner else extend((), self._allocators)

    def _grants_in(self, info: PodInfo, row: int, zones: Zones) -> tuple[Grant, ...] | None:
        grants: tuple[Grant, ...] = ()
        for check in self._allocators:
            if (chosen := check.choose_in(info, row, zones)) is None:
                return None
            grants += chosen
        return grants

    def misaligned(self, info: PodInfo, nodes: Mask) -> Obstacle | None:
        """Of nodes that no filter refuses, this finds those where the devices are too far."""
        if self._aligner is None:
            return None
        apart = nodes.copy()
        for row in np.flatnonzero(nodes).tolist():
            apart[row] = next(self.bookings(info, row), None) is None
        return self._aligner.apart(apart) if apart.any() else None

    def place(
        self, infos: Sequence[PodInfo], count: int, rows: Rows = ALL, order: Vector | None = None
    ) -> int:
        """Book up to `count` of the entries, and return how many.

        Nodes go by score, or by lowest `order`, which has a distinct value for each row.
        """
        count = min(count, len(infos))
        if count <= 0:
            return 0
        if self.stepwise:
            return self._place_stepwise(infos, count, rows, order)
        self._spend(2 * self.pass_work)
        room = self.room()
        chosen = (room[rows] > 0).nonzero()[0]
        if len(chosen) > 1:
            chosen = _best(chosen, self._merit(self._local, rows, order), count)
        done, assign = 0, self.ledger.assign
        for row in (chosen if isinstance(rows, slice) else rows[chosen]).tolist():
            here = min(room.item(row), count - done)
            booking = self.ledger.booking(infos[done], row, State.ASSUMED)
            for info in infos[done : done + here]:
                assign(info, booking)
            room[row] -= here
            done += here
            if done == count:
                break
        self._rooms.accounted_for()
        return done

    def _place_stepwise(
        self, infos: Sequence[PodInfo], count: int, rows: Rows, order: Vector | None
    ) -> int:
        size = self.ledger.nodes.size
        numbers = np.arange(size)[rows]
        scale = size if self.preferred_order is None else size * _ORDER_SPAN
        local = self._merit(self._local, rows, order)
        scorers = [check for check in self._scores if check.coupled and order is None]
        # A node just booked is scored again only once it is open, which spread can put off.
        stale = np.zeros(len(numbers), bool)
        done = 0
        if self.personal:  # a pod that can go anywhere must not take the only node of another
            first = sorted(infos[:count], key=lambda e: min(c.freedom(e) for c in self._coupled))
            infos = [*first, *infos[count:]]
        for info in infos:
            self._spend(15 + self.pass_work * (2 + 6 * passes_of(scorers)))
            opened = self.open(info)[rows]
            if done and np.count_nonzero(stale & opened):
                again = stale.nonzero()[0]
                local[again], stale[again] = self._merit(self._local, numbers[again], order), False
            merit = local + scale * _score(scorers, rows) if scorers else local
            merit = np.where(opened, merit, _NOWHERE)
            while len(merit) and merit[best := int(merit.argmax())] != _NOWHERE:
                if self.book(info, int(numbers[best])):
                    done += 1
                    break
                merit[best] = _NOWHERE
                self._spend(self.pass_work // 2)
            else:
                if self.personal:
                    continue
                break
            if done == count:
                break
            stale[best] = True
        return done

    def best_merit(self, rows: Vector) -> int:
        return int(self._merit(self._scores, rows, None).max()) if len(rows) else int(_NOWHERE + 1)

    def best_first(self, rows: Vector) -> Vector:
        return rows[np.argsort(-self._merit(self._scores, rows, None))]

    def _merit(self, checks: list[Score], rows: Rows, order: Vector | None) -> Vector:
        if order is not None:
            return -order[rows]
        nodes = self.ledger.nodes
        self._spend(
            passes_of(checks)
            * (10 + (nodes.size if rows is ALL else len(nodes.name_rank[rows])) // 150)
        )
        if self.preferred_order is not None:
            return _preference(checks, rows) * _ORDER_SPAN * nodes.size - self.preferred_order[rows]
        return _score(checks, rows) * nodes.size - nodes.name_rank[rows]


@cache
def _roles(kind: type) -> tuple[int, ...]:
    """Asking an abstract class is slow, and every decision would ask the same."""
    roles = Filter, Score, Allocator, Aligner
    return tuple(index for index, role in enumerate(roles) if issubclass(kind, role))


def _best(candidates: Vector, merit: Vector, count: int) -> Vector:
    """This returns at least the best so many of the candidates, best first."""
    if len(candidates) < len(merit):
        merit = merit.take(candidates)
    if count == 1:
        return candidates[merit.argmax() :][:1]
    if len(candidates) > 4 * count:
        best = np.argpartition(merit, -count)[-count:]
        candidates, merit = candidates[best], merit[best]
    return candidates[np.argsort(merit)[::-1]]


def _score(checks: list[Score], rows: Rows) -> Vector | int:
    total: Vector | int = 0
    for check in checks:
        if (score := check.score(rows)) is not None:
            total = score if isinstance(total, int) else total + score
    return total


def _preference(checks: list[Score], rows: Rows) -> Vector | int:
    return sum(wish for check in checks if (wish := check.preference(rows)) is not None)
