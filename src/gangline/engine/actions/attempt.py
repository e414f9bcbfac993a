"""One try at starting a gang: place it, else evict for it, else reserve for it."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.actions.victim_search import Plan, VictimSearch
from gangline.engine.actions.victims import (
    UNKNOWN_END,
    Candidates,
    EndingPods,
    Standing,
    Victims,
    may_evict,
    outranked,
)
from gangline.engine.ledger.network import Domain
from gangline.engine.ledger.records import Booking, Job, PodInfo, Reservation, State
from gangline.engine.ledger.running import worth
from gangline.engine.pending.order import outranks
from gangline.engine.pending.room import Least
from gangline.engine.placement import diagnosis
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.placement.topology import pods_by_placer
from gangline.engine.state import ClusterState
from gangline.model.nodes import Node
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic, count

_REPLAN_SECONDS = 60.0
_RIVALS = 4
_OVERSTATED = 2  # a stated run time is a limit, and most jobs end well before it


class Decision(Struct):
    job: Job
    placed: list[PodInfo] = []
    victims: dict[PodInfo, str] = {}  # with why each was chosen
    displaced: dict[Job, float] = {}  # whose reserved nodes it took, and when each may plan anew
    moved: bool = False  # it evicted nobody more, yet its promise is not what it was
    backfilled_until: float = 0.0
    refusal: Refusal | None = None
    unresolvable: bool = False  # no amount of waiting would help
    retry_at: float = math.inf
    least: Least = Least()  # less room than this is not worth another try


def run_seconds(infos: Mapping[PodInfo, object]) -> float:
    return max(info.pod.run_seconds or math.inf for info in infos)


def ends_in_time(holder: Job, seconds: float, now: float) -> bool:
    """Whether work of this length would be gone before a reservation needs its room."""
    return holder.reservation is not None and now + seconds <= holder.reservation.start < math.inf


class Attempt:
    def __init__(
        self, state: ClusterState, job: Job, kinds: Mapping[PodInfo, Hashable], now: float
    ) -> None:
        self._state, self._ledger, self._job = state, state.ledger, job
        self._kinds, self._now = kinds, now
        self._decision = Decision(job)
        self._planning = False  # it wants to reserve, which any pod's going may change
        self._planless = False
        self._reservation, job.reservation = job.reservation, None
        self._held = self._remove(job)
        self.gang = Gang(state, job, kinds)

    def grow(self, pods: int) -> Decision:
        """Add pods beyond the minimum. They never evict, and nothing is held for them."""
        gang = self.gang
        if refusal := diagnosis.unknown_tier(gang):
            return self._refuse(refusal, unresolvable=True)
        with self._ledger.trial() as trial:
            if gang.grow(pods):
                trial.keep()
                self._decision.placed = [info for info in gang.pods if info.booking]
                return self._decision
        return self._refuse(diagnosis.never(gang) or diagnosis.not_now(gang))

    def start(self, overdue: bool, waiting: Iterable[Job] = ()) -> Decision:
        """`waiting` holds the other jobs that wait, in any queue."""
        gang = self.gang
        if refusal := diagnosis.unknown_tier(gang):
            return self._refuse(refusal, unresolvable=True)
        if self._place():
            return self._decision
        # Thousands of preemptors may hold room, and few of them need a second look.
        priority, seconds = self._job.priority, run_seconds(self._kinds)
        holders = [
            h for h in self._ledger.nominations if h.reservation or h.account.priority < priority
        ]
        outranked_holders = [
            h for h in holders if outranks(self._state, self._job, h, gang.least_charge, overdue)
        ]
        passed = set(outranked_holders)
        behind = tuple(
            h for h in holders if h.reservation and h.queue != self._job.queue and h not in passed
        )
        patient = [h for h in holders if ends_in_time(h, seconds, self._now)]
        with self._displacing(outranked_holders):
            if outranked_holders and self._place():
                return self._decision
            with self._without(patient):
                if patient and self._place():
                    self._decision.backfilled_until = self._now + seconds
                    return self._decision
            if refusal := diagnosis.never(gang):
                return self._refuse(refusal, unresolvable=True)
            refusal = diagnosis.not_now(gang)
            evicting, refusal = self._preempt(refusal, overdue, waiting)
            if not evicting and overdue and refusal.reason is not Reason.QUEUE_QUOTA:
                refusal = self._reserve(refusal)
        # Both change with what runs and what is asked for, even if too little room is freed.
        if self._planless or (behind and not evicting):
            refusal = replace(refusal, wake=(*refusal.wake, ClusterEvent.VICTIMS))
        decision = self._refuse(refusal)
        decision.least = replace(
            decision.least, behind=behind, overdue=overdue, planless=self._planless
        )
        return decision

    def _refuse(self, refusal: Refusal, unresolvable: bool = False) -> Decision:
        wake = (
            t
            for pod_set in self.gang.pod_sets
            for check in pod_set.placer.checks
            for t in check.wake
        )
        refusal = replace(refusal, wake=tuple(dict.fromkeys((*refusal.wake, *wake))))
        self._decision.refusal, self._decision.unresolvable = refusal, unresolvable
        least = self.gang.least()
        if refusal.reason is Reason.NOT_FOUND:  # a search cut short may succeed after any change
            least = Least(charge=least.charge)
        self._decision.least = replace(least, in_all={}) if self._planning else least
        return self._decision

    def _place(self) -> bool:
        gang = self.gang
        # Room that was cleared for the gang comes first, or the evictions were for nothing.
        cleared = self._held and not (self._reservation or gang.topology or gang.subgroups)
        if (cleared and gang.place(self._nominated_nodes())) or gang.place():
            self._decision.placed = [info for info in gang.pods if info.booking]
        return bool(self._decision.placed)

    def _nominated_nodes(self) -> Domain:
        rows, gang = {booking.row for booking in self._held.values()}, self.gang
        if gang.topology or gang.subgroups:
            return self._state.tree.root.only(rows | gang.anchors)
        return Domain("", 0, "", np.array(sorted(rows)))

    # Promises

    def _remove(self, holder: Job) -> dict[PodInfo, Booking]:
        held = {e: e.booking for e in self._ledger.nominations.get(holder, ()) if e.booking}
        for info in held:
            self._ledger.assign(info, None)
        return held

    @contextmanager
    def _without(self, holders: list[Job]) -> Iterator[None]:
        """Lift promises for a while. They come back, even if they are overbooked by then."""
        held = [self._remove(holder) for holder in holders]
        yield
        for bookings in held:
            for info, booking in bookings.items():
                self._ledger.assign(info, booking)

    @contextmanager
    def _displacing(self, holders: list[Job]) -> Iterator[None]:
        with self._without(holders):
            yield
        reserved = {h: h.reservation for h in holders if h.reservation}
        taken = {e.booking.row for e in self._kinds if e.booking} if reserved else set()
        for holder, reservation in reserved.items():
            if any(e.booking and e.booking.row in taken for e in self._ledger.nominations[holder]):
                self._decision.displaced[holder] = reservation.made + _REPLAN_SECONDS

    def _nominate(self, bookings: Mapping[PodInfo, Booking]) -> None:
        for info, booking in bookings.items():
            self._ledger.assign(info, replace(booking, state=State.NOMINATED))

    # Making room

    def _clear(self, candidates: Candidates) -> Plan | None:
        with self._foreseeing() as gang:
            return VictimSearch(gang, candidates).find()

    @contextmanager
    def _foreseeing(self) -> Iterator[Gang]:
        self._ledger.foreseeing = True
        try:
            yield Gang(self._state, self._job, self._kinds)
        finally:
            self._ledger.foreseeing = False

    def _preempt(
        self, refusal: Refusal, overdue: bool, waiting: Iterable[Job]
    ) -> tuple[bool, Refusal]:
        ledger, policy, gang = self._ledger, self._ledger.policy, self.gang
        plan = None if self._reservation else self._still_clearing()
        if plan is None:
            if not ((policy.preempt or policy.reclaim) and may_evict(gang)):
                return False, refusal
            tiers = outranked(gang)
            overruns = overdue and self._reservation is not None
            if not (tiers or overruns):
                # Lesser work may yet start, bit by bit, in room that is too small for the gang.
                standing = Standing(self._job.queue, self._job.priority, tuple(gang.least_charge))
                return False, replace(refusal, wake=(*refusal.wake, standing))
            refusal = replace(refusal, wake=(*refusal.wake, ClusterEvent.VICTIMS))
            self._state.running.refresh()
            victims = Victims(gang, self._now, tiers, overruns)
            plan = self._clear(victims)
            if plan and self._waiting_costs_less(plan, victims):
                text = "it could reclaim, but less work is lost if it waits for pods that end soon"
                refusal = replace(refusal, message=f"{refusal.message}; {text}")
                own = [tier for tier in tiers if tier[0][0] == self._job.queue]
                victims = Victims(gang, self._now, own, overruns)
                plan = self._clear(victims)
            if plan is None or self._would_be_taken(plan, waiting):
                self._decision.retry_at = min(self._decision.retry_at, victims.next_chance)
                return False, refusal
            self._decision.victims = {e: victims.why(e) for e in plan.removed if e.placed}
            for info in self._decision.victims:
                ledger.restate(info, State.RELEASING)
        self._nominate(plan.bookings)
        if not self._decision.victims:
            self._decision.moved = any(info.booking != old for info, old in self._held.items())
        rows = {booking.row for booking in plan.bookings.values()}
        rows.update(info.booking.row for info in plan.removed if info.booking)
        nodes: list[Topic] = [(Node, ledger.nodes.names[row]) for row in sorted(rows)]
        leaving = count(len(plan.removed), "terminating pod") if plan.removed else "what has left"
        text = f"room is held on {count(len(nodes), 'node')}, waiting for {leaving} to free it"
        wake = [topic for topic in refusal.wake if topic is not ClusterEvent.VICTIMS]
        return True, Refusal(Reason.PREEMPTING, text, (*wake, *nodes))

    def _waiting_costs_less(self, plan: Plan, victims: Victims) -> bool:
        """Whether stated run times make room likely for less than what a reclaim would destroy.

        Both are in worth times seconds: the gang's whole wait, and the victims' work so far.
        """
        policy, now = self._ledger.policy, self._now
        if not policy.reservations or self._job.placed:
            return False
        size = worth(self.gang.least_charge)
        work = sum(
            worth(info.booking.charge) * (now - info.started)
            for info in plan.removed
            if info.booking and victims.reclaims(info)
        )
        since = min(info.pod.created for info in self._kinds)
        patience = min(work / max(size, 1), policy.reclaim_within_seconds)
        if not work or since + patience <= now:
            return False
        ending = EndingPods(self.gang, now)
        ending.rank[ending.rank >= since + _OVERSTATED * patience] = math.inf
        if (later := self._clear(ending)) is None:
            return False
        self._decision.retry_at = max(min(later.cost[0], since + patience), now + _REPLAN_SECONDS)
        return True

    def _would_be_taken(self, plan: Plan, waiting: Iterable[Job]) -> bool:
        """Whether more urgent work of the same queue would take the room that is reclaimed.

        That work was too large for the queue's share, and must not get evictions by proxy.
        """
        job, ledger = self._job, self._ledger
        if max(ledger.accounts[job.queue]) == job.priority or all(
            info.job.queue == job.queue for info in plan.removed if info.placed
        ):
            return False
        rivals = (
            rival
            for rival in waiting
            if rival.queue == job.queue and rival.priority > job.priority and not rival.placed
            if rival.refusal and ClusterEvent.ROOM in rival.refusal.wake
            if rival.refusal.reason is not Reason.PREEMPTING
        )
        for rival in heapq.nsmallest(_RIVALS, rivals, key=lambda r: (-r.priority, r.key)):
            ready, reservation = (
                ready_pods(ledger, rival, rival.waiting(), self._now),
                rival.reservation,
            )
            with ledger.trial():
                for info in plan.removed:
                    ledger.assign(info, None)
                decision = ready.refusal or Attempt(
                    self._state, rival, ready.kinds, self._now
                ).start(False)
            rival.reservation = reservation
            if isinstance(decision, Decision) and (decision.placed or decision.victims):
                return True
        return False

    def _still_clearing(self) -> Plan | None:
        """The room promised earlier, if it will still do once the pods leaving it have gone."""
        if not self._held:
            return None
        ledger = self._ledger
        with self._foreseeing() as gang, ledger.trial() as trial:
            nominated = self._nominated_nodes()
            rows: Iterable[int] = nominated.members
            if any(pod_set.placer.coupled for pod_set in gang.pod_sets):
                rows = ledger.pods_on_node
            leaving = [
                info
                for row in sorted(rows)
                for info in ledger.pods_on_node.get(row, ())
                if info.booking and info.booking.state is State.RELEASING
            ]
            for info in leaving:
                ledger.assign(info, None)
            # A promise that moves frees room, which would wake this very gang again.
            kept = gang.place(nominated)
            if not (kept or ((gang.topology or gang.subgroups) and gang.place())):
                return None
            bookings = {info: info.booking for info in trial.before() if info.booking}
        return Plan((0.0, 0), leaving, bookings)

    def _reserved_ahead(self) -> int:
        """How many reservations keep the gang from making one.

        Each one idles nodes, so few are made. But one on nodes that the gang cannot use, or of
        half its size or less, must not keep it waiting.
        """
        usable = np.any([placer.ceiling() for placer in pods_by_placer(self.gang.pod_sets)], axis=0)
        size, ahead = worth(self.gang.least_charge), 0
        for holder, infos in self._ledger.nominations.items():
            held = [e.booking for e in infos if e.booking] if holder.reservation else []
            ahead += 2 * sum(worth(b.charge) for b in held if usable[b.row]) > size
        return ahead

    def _reserve(self, refusal: Refusal) -> Refusal:
        job, now, ledger = self._job, self._now, self._ledger
        reservation, bookings = self._reservation, self._held
        unreserved = replace(refusal, wake=(*refusal.wake, ClusterEvent.RESERVATION))
        stale = (
            reservation is None
            or now >= reservation.made + _REPLAN_SECONDS
            or len(bookings) < self.gang.need.pods
            or not all(ledger.nodes.usable[booking.row] for booking in bookings.values())
        )
        # A fresh one is never given up, so gangs cannot take turns at this without end.
        if stale and not job.placed and self._reserved_ahead() >= ledger.policy.reservations:
            return unreserved
        self._planning = True
        if stale:
            self._state.running.refresh()
            # Its last pod may have gone while its devices are still being freed.
            plan = self._clear(EndingPods(self.gang, now)) or self._still_clearing()
            if plan is None:  # perhaps for the nodes that another reservation holds
                self._planless = True
                return unreserved
            start = max(plan.cost[0], now) if plan.cost[0] < UNKNOWN_END else math.inf
            reservation, bookings = Reservation(now, start), plan.bookings
        assert reservation
        job.reservation = reservation
        self._nominate(bookings)
        # A fresh plan stands until something changes, or until the room should have been free.
        again = max(reservation.made + _REPLAN_SECONDS, reservation.start if stale else now)
        self._decision.retry_at = min(self._decision.retry_at, again)
        nodes = count(len({booking.row for booking in bookings.values()}), "node")
        text = f"{refusal.message}; room is reserved on {nodes} as it frees"
        return replace(refusal, message=text)
