"""Which parked jobs could use freed quota, a reservation's place, or new victims."""

import heapq

from gangline.engine.actions.overdrawn import may_plan_beside_others
from gangline.engine.actions.precedence import (
    least_in_a_pool,
    may_displace,
    may_outrank,
    outranks,
)
from gangline.engine.actions.reserve import reserved_ahead, reserved_on
from gangline.engine.ledger.records import Job, Least
from gangline.engine.pending.freed_room import in_all
from gangline.engine.pending.offers import Offer
from gangline.engine.pending.queue import EquivalenceClass, PendingQueue
from gangline.engine.state import ClusterState


class FreedQuota(Offer):
    """Room that is only nominated may give way, so it does not count as used."""

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        super().__init__(state, pending)
        self._used: dict[tuple[str, str], int] = {}

    def shrunk(self) -> None:
        super().shrunk()
        self._used.clear()

    def helps(self, eq_class: EquivalenceClass, now: float = 0.0) -> bool:
        for cap in eq_class.least.caps:
            if (used := self._used.get(key := (cap.queue, cap.resource))) is None:
                accounts = self.state.queues.accounts(cap.queue)
                used = self._used[key] = sum(
                    a.used.get(cap.resource, 0) - a.nominated.get(cap.resource, 0) for a in accounts
                )
            if used <= cap.most:
                return True
        return not eq_class.least.caps


class EndedReservation(Offer):
    """A job can reserve only while few enough of the reservations that it cannot take remain.

    Where only the shares would let it take one, it finds that out when it looks for victims.
    """

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        super().__init__(state, pending)
        self._reserved: dict[bytes, dict[Job, int]] = {}
        self._thinned: set[str] = set()

    def shrunk(self) -> None:
        super().shrunk()
        self._reserved.clear()
        self._thinned.clear()

    def end(self) -> None:
        super().end()
        self._reserved.clear()

    def helps(self, eq_class: EquivalenceClass, now: float) -> bool:
        job, least, seniors = eq_class.jobs[0][1], eq_class.least, self._seniors(eq_class)
        if not self._may_reserve(eq_class, seniors):
            return False
        others = (each for each in self.ledger.holders() if each not in seniors)
        staying = [each for each in others if not may_displace(self.state, job, each, least)]
        return self._may_reserve(eq_class, seniors + staying)

    def passed_over(self, line: str, eq_class: EquivalenceClass) -> None:
        """The holders that are senior to a job are senior to those behind it too."""
        if line not in self._thinned and (seniors := self._seniors(eq_class)):
            self._thinned.add(line)
            heap = self.heaps[line]
            self.ledger.meter.add(2 * len(heap))
            heap[:] = [e for e in heap if e[-1].sleep and self._may_reserve(e[-1], seniors)]
            heapq.heapify(heap)

    def _seniors(self, eq_class: EquivalenceClass) -> list[Job]:
        job, overdue, holders = eq_class.jobs[0][1], eq_class.least.overdue, self.ledger.holders()
        self.ledger.meter.add(5 * len(holders))
        return [each for each in holders if not outranks(self.state, job, each, overdue, None)]

    def _may_reserve(self, eq_class: EquivalenceClass, beside: list[Job]) -> bool:
        job, least = eq_class.jobs[0][1], eq_class.least
        if least.planless or not least.nodes or job.placed or job.hold:
            return True
        if (reserved := self._reserved.get(least.nodes)) is None:
            reserved = self._reserved[least.nodes] = reserved_on(self.ledger, least.nodes)
        ahead = reserved_ahead([reserved.get(each, 0) for each in beside], least.worth)
        too_many = ahead - self.ledger.policy.reservations
        return too_many < 0 or may_plan_beside_others(self.state.past, least.charge, too_many)


class NewVictims(Offer):
    """It is the dearest to ask, so a class is asked once, and only as its turn draws near."""

    def helps(self, eq_class: EquivalenceClass, now: float) -> bool:
        state, job, least = self.state, eq_class.jobs[0][1], eq_class.least
        self.ledger.meter.add(20 + 2 * len(self.ledger.accounts))
        if job.reservation or least.planless or least.passed or self._may_move_pods(job, least):
            return True
        if may_outrank(state, job.queue, job.priority, least_in_a_pool(state, job, least)):
            return True
        holders = self.ledger.holders() if least.behind else ()
        return any(h.queue != job.queue and may_displace(state, job, h, least) for h in holders)

    def _may_move_pods(self, job: Job, least: Least) -> bool:
        ledger = self.ledger
        return ledger.rules(job.queue).defragment and all(
            in_all(ledger, name) >= units
            for name, units in least.in_all.items()
            if name in ledger.allocatable
        )
