"""One try at starting a gang: place it, else evict for it, else reserve for it."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.actions.victim_search import Clearing, Plan
from gangline.engine.actions.victims import (
    UNKNOWN_END,
    Finishers,
    Givers,
    Standing,
    Victims,
    may_evict,
    outranked,
)
from gangline.engine.ledger.network import Domain
from gangline.engine.ledger.records import Booking, Entry, Job, Reservation, State
from gangline.engine.ledger.running import worth
from gangline.engine.pending.order import outranks
from gangline.engine.pending.room import Least
from gangline.engine.placement import diagnosis
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.placement.topology import pods_by_placer
from gangline.engine.state import View
from gangline.model.nodes import Node
from gangline.model.reasons import Reason, Refusal, Topic, Wake, count

_REPLAN_SECONDS = 60.0
_RIVALS = 4
_OVERSTATED = 2  # a stated run time is a limit, and most jobs end well before it


class Outcome(Struct):
    job: Job
    placed: list[Entry] = []
    victims: dict[Entry, str] = {}  # with why each was chosen
    displaced: dict[Job, float] = {}  # whose reserved nodes it took, and when each may plan anew
    moved: bool = False  # it evicted nobody more, yet its promise is not what it was
    backfilled_until: float = 0.0
    refusal: Refusal | None = None
    hopeless: bool = False  # no amount of waiting would help
    retry_at: float = math.inf
    least: Least = Least()  # less room than this is not worth another try


def run_seconds(entries: Mapping[Entry, object]) -> float:
    return max(entry.pod.run_seconds or math.inf for entry in entries)


def ends_in_time(holder: Job, seconds: float, now: float) -> bool:
    """Whether work of this length would be gone before a reservation needs its room."""
    return holder.reservation is not None and now + seconds <= holder.reservation.start < math.inf


class Attempt:
    def __init__(self, view: View, job: Job, kinds: Mapping[Entry, Hashable], now: float) -> None:
        self._view, self._ledger, self._job = view, view.ledger, job
        self._kinds, self._now = kinds, now
        self._outcome = Outcome(job)
        self._planning = False  # it wants to reserve, which any pod's going may change
        self._planless = False
        self._reservation, job.reservation = job.reservation, None
        self._held = self._lift(job)
        self.gang = Gang(view, job, kinds)

    def grow(self, pods: int) -> Outcome:
        """Add pods beyond the minimum. They never evict, and nothing is held for them."""
        gang = self.gang
        if refusal := diagnosis.unknown_tier(gang):
            return self._refuse(refusal, hopeless=True)
        with self._ledger.trial() as trial:
            if gang.grow(pods):
                trial.keep()
                self._outcome.placed = [entry for entry in gang.entries if entry.booking]
                return self._outcome
        return self._refuse(diagnosis.never(gang) or diagnosis.not_now(gang))

    def start(self, overdue: bool, waiting: Iterable[Job] = ()) -> Outcome:
        """`waiting` holds the other jobs that wait, in any queue."""
        gang = self.gang
        if refusal := diagnosis.unknown_tier(gang):
            return self._refuse(refusal, hopeless=True)
        if self._place():
            return self._outcome
        # Thousands of preemptors may hold room, and few of them need a second look.
        priority, seconds = self._job.priority, run_seconds(self._kinds)
        holders = [
            h for h in self._ledger.promises if h.reservation or h.account.priority < priority
        ]
        outranked_holders = [
            h for h in holders if outranks(self._view, self._job, h, gang.least_charge, overdue)
        ]
        passed = set(outranked_holders)
        behind = tuple(
            h for h in holders if h.reservation and h.queue != self._job.queue and h not in passed
        )
        patient = [h for h in holders if ends_in_time(h, seconds, self._now)]
        with self._displacing(outranked_holders):
            if outranked_holders and self._place():
                return self._outcome
            with self._without(patient):
                if patient and self._place():
                    self._outcome.backfilled_until = self._now + seconds
                    return self._outcome
            if refusal := diagnosis.never(gang):
                return self._refuse(refusal, hopeless=True)
            refusal = diagnosis.not_now(gang)
            evicting, refusal = self._preempt(refusal, overdue, waiting)
            if not evicting and overdue and refusal.reason is not Reason.QUEUE_QUOTA:
                refusal = self._reserve(refusal)
        # Both change with what runs and what is asked for, even if too little room is freed.
        if self._planless or (behind and not evicting):
            refusal = replace(refusal, wake=(*refusal.wake, Wake.VICTIMS))
        outcome = self._refuse(refusal)
        outcome.least = replace(
            outcome.least, behind=behind, overdue=overdue, planless=self._planless
        )
        return outcome

    def _refuse(self, refusal: Refusal, hopeless: bool = False) -> Outcome:
        wake = (t for lot in self.gang.lots for check in lot.placer.checks for t in check.wake)
        refusal = replace(refusal, wake=tuple(dict.fromkeys((*refusal.wake, *wake))))
        self._outcome.refusal, self._outcome.hopeless = refusal, hopeless
        least = self.gang.least()
        if refusal.reason is Reason.NOT_FOUND:  # a search cut short may succeed after any change
            least = Least(charge=least.charge)
        self._outcome.least = replace(least, in_all={}) if self._planning else least
        return self._outcome

    def _place(self) -> bool:
        gang = self.gang
        # Room that was cleared for the gang comes first, or the evictions were for nothing.
        cleared = self._held and not (self._reservation or gang.topology or gang.parts)
        if (cleared and gang.place(self._promised_nodes())) or gang.place():
            self._outcome.placed = [entry for entry in gang.entries if entry.booking]
        return bool(self._outcome.placed)

    def _promised_nodes(self) -> Domain:
        rows, gang = {booking.row for booking in self._held.values()}, self.gang
        if gang.topology or gang.parts:
            return self._view.tree.root.only(rows | gang.anchors)
        return Domain("", 0, "", np.array(sorted(rows)))

    # Promises

    def _lift(self, holder: Job) -> dict[Entry, Booking]:
        held = {e: e.booking for e in self._ledger.promises.get(holder, ()) if e.booking}
        for entry in held:
            self._ledger.assign(entry, None)
        return held

    @contextmanager
    def _without(self, holders: list[Job]) -> Iterator[None]:
        """Lift promises for a while. They come back, even if they are overbooked by then."""
        held = [self._lift(holder) for holder in holders]
        yield
        for bookings in held:
            for entry, booking in bookings.items():
                self._ledger.assign(entry, booking)

    @contextmanager
    def _displacing(self, holders: list[Job]) -> Iterator[None]:
        with self._without(holders):
            yield
        reserved = {h: h.reservation for h in holders if h.reservation}
        taken = {e.booking.row for e in self._kinds if e.booking} if reserved else set()
        for holder, reservation in reserved.items():
            if any(e.booking and e.booking.row in taken for e in self._ledger.promises[holder]):
                self._outcome.displaced[holder] = reservation.made + _REPLAN_SECONDS

    def _promise(self, bookings: Mapping[Entry, Booking]) -> None:
        for entry, booking in bookings.items():
            self._ledger.assign(entry, replace(booking, state=State.PROMISED))

    # Making room

    def _clear(self, givers: Givers) -> Plan | None:
        with self._foreseeing() as gang:
            return Clearing(gang, givers).find()

    @contextmanager
    def _foreseeing(self) -> Iterator[Gang]:
        self._ledger.foreseeing = True
        try:
            yield Gang(self._view, self._job, self._kinds)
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
            refusal = replace(refusal, wake=(*refusal.wake, Wake.VICTIMS))
            self._view.tenants.refresh()
            victims = Victims(gang, self._now, tiers, overruns)
            plan = self._clear(victims)
            if plan and self._waiting_costs_less(plan, victims):
                text = "it could reclaim, but less work is lost if it waits for pods that end soon"
                refusal = replace(refusal, message=f"{refusal.message}; {text}")
                own = [tier for tier in tiers if tier[0][0] == self._job.queue]
                victims = Victims(gang, self._now, own, overruns)
                plan = self._clear(victims)
            if plan is None or self._would_be_taken(plan, waiting):
                self._outcome.retry_at = min(self._outcome.retry_at, victims.next_chance)
                return False, refusal
            self._outcome.victims = {e: victims.why(e) for e in plan.lifted if e.placed}
            for entry in self._outcome.victims:
                ledger.restate(entry, State.RELEASING)
        self._promise(plan.bookings)
        if not self._outcome.victims:
            self._outcome.moved = any(entry.booking != old for entry, old in self._held.items())
        rows = {booking.row for booking in plan.bookings.values()}
        rows.update(entry.booking.row for entry in plan.lifted if entry.booking)
        nodes: list[Topic] = [(Node, ledger.nodes.names[row]) for row in sorted(rows)]
        leaving = count(len(plan.lifted), "terminating pod") if plan.lifted else "what has left"
        text = f"room is held on {count(len(nodes), 'node')}, waiting for {leaving} to free it"
        wake = [topic for topic in refusal.wake if topic is not Wake.VICTIMS]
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
            worth(entry.booking.charge) * (now - entry.started)
            for entry in plan.lifted
            if entry.booking and victims.reclaims(entry)
        )
        since = min(entry.pod.created for entry in self._kinds)
        patience = min(work / max(size, 1), policy.reclaim_within_seconds)
        if not work or since + patience <= now:
            return False
        finishers = Finishers(self.gang, now)
        finishers.rank[finishers.rank >= since + _OVERSTATED * patience] = math.inf
        if (later := self._clear(finishers)) is None:
            return False
        self._outcome.retry_at = max(min(later.cost[0], since + patience), now + _REPLAN_SECONDS)
        return True

    def _would_be_taken(self, plan: Plan, waiting: Iterable[Job]) -> bool:
        """Whether more urgent work of the same queue would take the room that is reclaimed.

        That work was too large for the queue's share, and must not get evictions by proxy.
        """
        job, ledger = self._job, self._ledger
        if max(ledger.accounts[job.queue]) == job.priority or all(
            entry.job.queue == job.queue for entry in plan.lifted if entry.placed
        ):
            return False
        rivals = (
            rival
            for rival in waiting
            if rival.queue == job.queue and rival.priority > job.priority and not rival.placed
            if rival.refusal and Wake.ROOM in rival.refusal.wake
            if rival.refusal.reason is not Reason.PREEMPTING
        )
        for rival in heapq.nsmallest(_RIVALS, rivals, key=lambda r: (-r.priority, r.key)):
            ready, reservation = (
                ready_pods(ledger, rival, rival.waiting(), self._now),
                rival.reservation,
            )
            with ledger.trial():
                for entry in plan.lifted:
                    ledger.assign(entry, None)
                outcome = ready.refusal or Attempt(self._view, rival, ready.kinds, self._now).start(
                    False
                )
            rival.reservation = reservation
            if isinstance(outcome, Outcome) and (outcome.placed or outcome.victims):
                return True
        return False

    def _still_clearing(self) -> Plan | None:
        """The room promised earlier, if it will still do once the pods leaving it have gone."""
        if not self._held:
            return None
        ledger = self._ledger
        with self._foreseeing() as gang, ledger.trial() as trial:
            promised = self._promised_nodes()
            rows: Iterable[int] = promised.members
            if any(lot.placer.coupled for lot in gang.lots):
                rows = ledger.tenants
            leaving = [
                entry
                for row in sorted(rows)
                for entry in ledger.tenants.get(row, ())
                if entry.booking and entry.booking.state is State.RELEASING
            ]
            for entry in leaving:
                ledger.assign(entry, None)
            # A promise that moves frees room, which would wake this very gang again.
            kept = gang.place(promised)
            if not (kept or ((gang.topology or gang.parts) and gang.place())):
                return None
            bookings = {entry: entry.booking for entry in trial.before() if entry.booking}
        return Plan((0.0, 0), leaving, bookings)

    def _reserved_ahead(self) -> int:
        """How many reservations keep the gang from making one.

        Each one idles nodes, so few are made. But one on nodes that the gang cannot use, or of
        half its size or less, must not keep it waiting.
        """
        usable = np.any([placer.ceiling() for placer in pods_by_placer(self.gang.lots)], axis=0)
        size, ahead = worth(self.gang.least_charge), 0
        for holder, entries in self._ledger.promises.items():
            held = [e.booking for e in entries if e.booking] if holder.reservation else []
            ahead += 2 * sum(worth(b.charge) for b in held if usable[b.row]) > size
        return ahead

    def _reserve(self, refusal: Refusal) -> Refusal:
        job, now, ledger = self._job, self._now, self._ledger
        reservation, bookings = self._reservation, self._held
        unreserved = replace(refusal, wake=(*refusal.wake, Wake.RESERVATION))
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
            self._view.tenants.refresh()
            # Its last pod may have gone while its devices are still being freed.
            plan = self._clear(Finishers(self.gang, now)) or self._still_clearing()
            if plan is None:  # perhaps for the nodes that another reservation holds
                self._planless = True
                return unreserved
            start = max(plan.cost[0], now) if plan.cost[0] < UNKNOWN_END else math.inf
            reservation, bookings = Reservation(now, start), plan.bookings
        assert reservation
        job.reservation = reservation
        self._promise(bookings)
        # A fresh plan stands until something changes, or until the room should have been free.
        again = max(reservation.made + _REPLAN_SECONDS, reservation.start if stale else now)
        self._outcome.retry_at = min(self._outcome.retry_at, again)
        nodes = count(len({booking.row for booking in bookings.values()}), "node")
        text = f"{refusal.message}; room is reserved on {nodes} as it frees"
        return replace(refusal, message=text)
