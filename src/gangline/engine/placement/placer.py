"""Books alike pods on the best nodes. Gangs, topology and preemption all place through this."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Mask, Rows, Vector
from gangline.engine.ledger.records import Booking, PodInfo, State
from gangline.engine.plugins.interface import UNLIMITED, Allocator, Checker, Filter, Score
from gangline.engine.work import Cycle
from gangline.model.pods import Grant

_NOWHERE = np.iinfo(np.int64).min
_THRIFTY_WAYS = 16
_FEW_ROWS = 4  # up to here, scalar arithmetic beats setting up vectors


class Placer:
    """Holds every plugin's check for one kind of pod. It lasts for one decision."""

    def __init__(self, ledger: Ledger, cycle: Cycle, sample: PodInfo) -> None:
        self.ledger, self.cycle, self.sample = ledger, cycle, sample
        checkers = (plugin for plugin in ledger.plugins if isinstance(plugin, Checker))
        self.checks = [check for each in checkers if (check := each.check(cycle, sample))]
        self.filters = [check for check in self.checks if isinstance(check, Filter)]
        self._scores = [check for check in self.checks if isinstance(check, Score)]
        self._allocators = [check for check in self.checks if isinstance(check, Allocator)]
        self._coupled = [check for check in self.filters if check.coupled]
        self._counters = [check for check in self.filters if not check.coupled]
        self._local = [check for check in self._scores if not check.coupled]
        self.coupled = any(check.coupled for check in self.checks)
        self.personal = any(check.personal for check in self._coupled)
        self.plain = all(check.plain for check in self.checks)
        # With neither, `room` is exact: that many pods fit, and no more.
        self.exact = not (self.coupled or self._allocators)
        self._stepwise = not self.exact or any(check.stepwise for check in self.checks)
        self._room = _least(self._counters, ALL)
        self._seen = len(ledger.touched)
        # When set, how much more than its least charge each pod may cost.
        self.slack: dict[str, int] = {}

    def room(self) -> Vector:
        """At most how many more pods fit on each node. Do not modify or keep it."""
        self._catch_up()
        room = self._room
        for check in self._coupled:
            room = np.minimum(room, check.room(ALL))
        return room

    def most(self, rows: Rows = ALL) -> int:
        """At most how many more pods fit on these nodes in all."""
        most = int(self.room()[rows].sum())
        return min([most, *(check.limit() for check in self._coupled)])

    def open(self, info: PodInfo) -> Mask:
        """The nodes where this pod could go next, unless `book` is vetoed there."""
        mask = self.room() > 0
        for check in self._coupled:
            if (gate := check.gate(info)) is not None:
                mask &= gate
        return mask

    def slots(self, row: int) -> int:
        """The room on one node, or 0 if the next pod may not go there."""
        admitted = all(check.admits(self.sample, row) for check in self._coupled)
        return self.room().item(row) if admitted else 0

    def ceiling(self, uncordoned: bool = False) -> Vector:
        """At most how many pods each node would hold if it were empty."""
        ceiling = np.full(self.ledger.nodes.size, UNLIMITED)
        for check in self.filters:
            np.minimum(ceiling, check.uncordoned() if uncordoned else check.ceiling(), out=ceiling)
        return ceiling

    def book(self, info: PodInfo, row: int) -> bool:
        """Book a pod on an open node, unless an allocator vetoes it."""
        if self.slack:
            most = [(name, info.charge.get(name, 0) + more) for name, more in self.slack.items()]
            ways = islice(self.bookings(info, row), _THRIFTY_WAYS)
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

    def bookings(self, info: PodInfo, row: int) -> Iterator[Booking]:
        """Every way to book a pod on an open node. Roll one back before taking the next."""

        def extend(grants: tuple[Grant, ...], checks: list[Allocator]) -> Iterator[Booking]:
            if not checks:
                yield self.ledger.booking(info, row, State.ASSUMED, grants)
                return
            for chosen in checks[0].choices(info, row):
                yield from extend(grants + chosen, checks[1:])

        return extend((), self._allocators)

    def place(
        self, infos: Sequence[PodInfo], count: int, rows: Rows = ALL, order: Vector | None = None
    ) -> int:
        """Book up to `count` of the entries, and return how many.

        Nodes go by score, or by lowest `order`, which has a distinct value for each row.
        """
        count = min(count, len(infos))
        if count <= 0:
            return 0
        if self._stepwise:
            return self._place_stepwise(infos, count, rows, order)
        room = self.room()
        candidates = np.flatnonzero(room[rows])
        if not len(candidates):
            return 0
        worst_first = self._merit(self._local, rows, order)[candidates]
        if len(candidates) > 4 * count:
            best = np.argpartition(worst_first, -count)[-count:]
            candidates, worst_first = candidates[best], worst_first[best]
        chosen = candidates[np.argsort(worst_first)[::-1]]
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
        self._seen = len(self.ledger.touched)
        return done

    def _place_stepwise(
        self, infos: Sequence[PodInfo], count: int, rows: Rows, order: Vector | None
    ) -> int:
        size = self.ledger.nodes.size
        numbers = np.arange(size)[rows]
        local = self._merit(self._local, rows, order)
        scorers = [check for check in self._scores if check.coupled and order is None]
        # A node just booked is scored again only once it is open, which spread can put off.
        stale = np.zeros(len(numbers), bool)
        done = 0
        if self.personal:  # a pod that can go anywhere must not take the only node of another
            first = sorted(infos[:count], key=lambda e: min(c.freedom(e) for c in self._coupled))
            infos = [*first, *infos[count:]]
        for info in infos:
            opened = self.open(info)[rows]
            if done and np.count_nonzero(stale & opened):
                again = stale.nonzero()[0]
                local[again], stale[again] = self._merit(self._local, numbers[again], order), False
            merit = local + size * _score(scorers, rows) if scorers else local
            merit = np.where(opened, merit, _NOWHERE)
            while len(merit) and merit[best := int(merit.argmax())] != _NOWHERE:
                if self.book(info, int(numbers[best])):
                    done += 1
                    break
                merit[best] = _NOWHERE
            else:
                if self.personal:
                    continue
                break
            if done == count:
                break
            stale[best] = True
        return done

    def best_first(self, rows: Vector) -> Vector:
        return rows[np.argsort(-self._merit(self._scores, rows, None))]

    def _merit(self, checks: list[Score], rows: Rows, order: Vector | None) -> Vector:
        if order is not None:
            return -order[rows]
        nodes = self.ledger.nodes
        return _score(checks, rows) * nodes.size - nodes.name_rank[rows]

    def _catch_up(self) -> None:
        touched = self.ledger.touched
        if self._seen == len(touched):
            return
        stale = set(touched[self._seen :])
        self._seen = len(touched)
        if len(stale) <= _FEW_ROWS:
            for row in stale:
                self._room[row] = min([check.room_at(row) for check in self._counters])
        else:
            rows = np.fromiter(stale, np.intp, len(stale))
            self._room[rows] = _least(self._counters, rows)


def _least(checks: list[Filter], rows: Rows) -> Vector:
    rooms = [check.room(rows) for check in checks]
    least = rooms[0].copy()
    for room in rooms[1:]:
        np.minimum(least, room, out=least)
    return least


def _score(checks: list[Score], rows: Rows) -> Vector | int:
    total: Vector | int = 0
    for check in checks:
        if (score := check.score(rows)) is not None:
            total = total + score
    return total
