"""Which parked jobs could start in the room that has been freed."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from gangline.engine.actions import opportunistic
from gangline.engine.actions.backfill import ends_in_time, run_seconds
from gangline.engine.actions.precedence import may_displace
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.nodes import ALL, Mask, Vector
from gangline.engine.ledger.records import Job, Least, PodInfo, State
from gangline.engine.pending.offers import Offer
from gangline.engine.pending.queue import EquivalenceClass, PendingQueue
from gangline.engine.plugins.node_resources import how_many
from gangline.engine.state import ClusterState
from gangline.model.quantity import Resources, add

_FEW_ROWS, _ROW_WORK = 64, 10
_NONE: Mask = np.zeros(0, bool)


class FreedRoom(Offer):
    """A nominated pod may give way to the job that is woken, so its room counts as free.

    But preemptors of one priority cannot take each other's room, and there may be thousands.
    """

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        super().__init__(state, pending)
        self._rows: set[int] = set()
        self._met = _NONE  # by the slots of `pending.wants`
        self._outdated, self._measure_at = False, 0  # the latter is a reading of the ledger's work

    def add(self, rows: set[int]) -> None:
        """A class that has been passed over is asked again only if these rows could serve it."""
        wants, met, earlier = self.pending.wants, self._met_on(rows), self._met
        self._rows |= rows
        self._met = met.copy()
        self._met[: len(earlier)] |= earlier
        met[[wants.slots[each] for each in self.left()]] = True
        self.begin(wants.by_line(met))

    def booked(self, rows: set[int]) -> None:
        """Bookings have come to these nodes, or changed there."""
        self._outdated |= not rows.isdisjoint(self._rows)
        self.shrunk()

    def end(self) -> None:
        super().end()
        self._rows, self._met, self._outdated, self._measure_at = set(), _NONE, False, 0

    def firsts(self, now: float, until_work: float) -> dict[EquivalenceClass, bool]:
        # When a large gang has ended, measuring all its nodes for each pod would be quadratic.
        if self._outdated and self.ledger.meter.work >= self._measure_at:
            self._met, self._outdated = self._met_on(self._rows), False
            self._measure_at = self.ledger.meter.work + 4 * _ROW_WORK * (
                len(self._rows) - _FEW_ROWS
            )
            self.shrunk()
            if not self._met.any():
                self.end()
        return super().firsts(now, until_work)

    def _met_on(self, rows: set[int]) -> Mask:
        ledger = self.ledger
        queues = ledger.accounts.values() if ledger.nominations else ()
        accounts = (account for queue in queues for account in queue.values())
        top = max((account.priority for account in accounts if account.nominated), default=0)
        most, for_preemptors = dict[str, int](), dict[str, int]()
        for row in rows:
            free = {name: ledger.free[name].item(row) for name in ledger.allocatable}
            firm = []
            for info in pods_on(ledger, row, State.NOMINATED) if ledger.nominations else ():
                if info.job.reservation or info.job.priority < top:
                    add(free, info.pod.shape.requests)
                else:
                    firm.append(info)
            for_preemptors = larger(for_preemptors, free)
            for info in firm:
                add(free, info.pod.shape.requests)
            most = larger(most, free)
        ledger.meter.add(_ROW_WORK * len(rows))
        total = partial(in_all, ledger)
        return self.pending.wants.met_by(most, for_preemptors, ledger.allocatable, total)

    def helps(self, eq_class: EquivalenceClass, now: float) -> bool:
        ledger, least, job = self.ledger, eq_class.least, eq_class.jobs[0][1]
        if not self._met[self.pending.wants.slots[eq_class]]:
            return False
        if not least.pods or least.planless or job.hold or ledger.spares:
            return True
        if len(self._rows) <= _FEW_ROWS and not any(map(least.may_use, self._rows)):
            return False
        if least.pods == 1 and not ledger.nominations:
            return True
        if self._holds(least, ledger.free):
            return True
        if not (holders := ledger.holders(below=job.priority)):
            return False
        names = [name for name in least.on_a_node if name in ledger.free]
        room = {name: ledger.free[name] + ledger.nominated[name] for name in names}
        return self._holds(least, room) and self._may_use_held_room(job, least, holders, now)

    def _holds(self, least: Least, room: Mapping[str, Vector]) -> bool:
        size = self.ledger.nodes.size
        self.ledger.meter.add(15 + size // 200)
        each = how_many(least.on_a_node, room, size, ALL)
        return len(least.nodes) != size or each @ np.frombuffer(least.nodes, bool) >= least.pods

    def _may_use_held_room(self, job: Job, least: Least, holders: list[Job], now: float) -> bool:
        state, pods = self.state, job.waiting()
        if not pods or opportunistic.is_willing(state, job, pods):
            return True
        seconds = run_seconds(state, pods)
        return any(
            ends_in_time(holder, seconds, now) or may_displace(state, job, holder, least)
            for holder in holders
        )


def in_all(ledger: Ledger, resource: str) -> float:
    room = ledger.free[resource] + ledger.nominated.get(resource, 0)
    return float(np.maximum(room, 0).sum(dtype=float))


def pods_on(ledger: Ledger, row: int, state: State) -> list[PodInfo]:
    residents = ledger.pods_on_node.get(row, ())
    return [info for info in residents if info.booking and info.booking.state is state]


def larger(one: dict[str, int], other: Resources) -> dict[str, int]:
    return one | {name: units for name, units in other.items() if units > one.get(name, 0)}
