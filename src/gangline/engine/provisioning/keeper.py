"""Keeps the nodes that arrive for a gang, by nominating its pods to them one by one.

Nothing is stored. A new leader finds the same room from the requests and the nodes' ages. The
amount comes from the gang's real pods and its queue pays for it, so a forged request gains nothing.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from gangline.engine.actions import allocate, backfill, preempt
from gangline.engine.actions.attempt import Action
from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.nodes import Mask, Vector
from gangline.engine.ledger.records import Booking, Job, PodInfo, Reservation, State
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.placement import search
from gangline.engine.placement.charges import passed
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.pools import Choice
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.plugins.node_resources import how_many
from gangline.engine.provisioning.asks import may_ask, request_key, request_of
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle
from gangline.model.devices import Slice
from gangline.model.groups import Group
from gangline.model.nodes import Node
from gangline.model.provisioning import ProvisioningRequest
from gangline.model.volumes import CSINode

# A new node becomes usable in steps, as its kubelet and its drivers report.
_BRING_ROOM = (Node, Slice, CSINode, ProvisioningRequest)


class Keeper:
    """The room is held as a firm reservation, which gives way to no other job."""

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        self._state, self._ledger, self._pending = state, state.ledger, pending
        self._due = False
        self._changed: set[str] = set()  # the keys of requests
        self._older_until: dict[str, float] = {}  # by queue

    def note(self, kind: type, key: str = "") -> None:
        if self._ledger.policy.provisioning is None:
            return
        job = self._ledger.jobs.get(key) if kind is Group else None
        if kind in _BRING_ROOM or (job and self.has_asked(job)):
            self._due = True
            if kind is ProvisioningRequest:
                self._changed.add(key)

    def review(self, now: float) -> None:
        """Call this before each decision, so that no job sees a new node before its gang has."""
        if not self._due:
            return
        ledger, changed = self._ledger, self._changed
        self._due, self._changed = False, set()
        requests = sorted(
            ledger.all(ProvisioningRequest).values(),
            key=lambda request: (request.provisioned, request.created, request.key),
        )
        jobs = {
            job: request.key in changed
            for request in requests
            if (job := ledger.jobs.get(request.job)) and request_key(job) == request.key
        }
        # All start afresh, or two gangs could each end up with half of the nodes for one.
        before = {job: self._release(job) for job in jobs}
        for job, rows in before.items():
            self._keep(job, rows, now)
            if jobs[job] or rows != self._rows(job):
                self._pending.stale[job] = None

    def has_asked(self, job: Job) -> bool:
        return bool(self._ledger.policy.provisioning and request_of(self._ledger, job))

    def actions(self, job: Job, now: float) -> tuple[Action, ...] | None:
        """A gang evicts nobody while its nodes are on their way. None allows every action."""
        if (request := self._live(job, now)) and request.provisioned < math.inf:
            return allocate, backfill
        return (allocate, backfill, preempt) if request and self._rows(job) else None

    def before_turn(self, job: Job, now: float) -> Collection[int]:
        """This returns the rows that the job holds, for `after_turn`."""
        return self._rows(job) if self._live(job, now) else self._release(job)

    def after_turn(self, decision: Decision, rows: Collection[int], now: float) -> None:
        """An attempt takes the job's nominations off the ledger, so they are made again here."""
        job = decision.job
        if decision.placed:
            if rows and not any(
                self._rows(h) for h in self._ledger.nominations if h.queue == job.queue
            ):
                self._older_until.pop(job.queue, None)
        elif decision.refusal and (request := self._live(job, now)):
            self._release(job)
            decision.retry_at = min(decision.retry_at, self._keep(job, rows, now))
            decision.refusal = decision.refusal.awaiting((ProvisioningRequest, request.key))
        if decision.refusal and rows and not self._rows(job):  # it may be passed again
            self._pending.stale[job] = None

    def _live(self, job: Job, now: float) -> ProvisioningRequest | None:
        settings = self._ledger.policy.provisioning
        if settings and (request := request_of(self._ledger, job)):
            return None if request.terminating or request.end(settings) <= now else request
        return None

    def _rows(self, job: Job) -> Collection[int]:
        if not (job.reservation and job.reservation.firm):
            return ()
        return {info.booking.row for info in self._ledger.nominations.get(job, ()) if info.booking}

    def _release(self, job: Job) -> Collection[int]:
        rows = self._rows(job)
        if job.reservation and job.reservation.firm:
            self._withdraw(job)
            job.reservation = None
        return rows

    def _withdraw(self, job: Job) -> None:
        for info in list(self._ledger.nominations.get(job, ())):
            self._ledger.assign(info, None)

    def _keep(self, job: Job, before: Collection[int], now: float) -> float:
        """This holds what room it may, and returns when time alone will change that."""
        ledger, request = self._ledger, self._live(job, now)
        if request is None or (settings := ledger.policy.provisioning) is None:
            return math.inf
        nodes, until = ledger.nodes, request.end(settings)
        evicted_for = job in ledger.nominations and job.reservation is None
        barred = now < job.held_until or self._state.queues.refusal(job.queue)
        if evicted_for or barred or not may_ask(job):
            return until
        # A tenant cannot change a node's age, so that is what ends the hold on it.
        created = nodes.cached(
            "created", lambda: np.array([node.created if node else 0.0 for node in nodes.at])
        )
        new = (created >= request.created) & (created + settings.hold_seconds > now)
        until = min(until, created[new].min(initial=math.inf) + settings.hold_seconds)
        allowed = new
        if request.provisioned < math.inf:
            older_until = self._older_room_until(job.queue, settings.hold_seconds, now)
            if now < older_until:
                allowed, until = nodes.present, min(until, older_until)
        if allowed.any():
            order = nodes.name_rank + 2 * nodes.size * ~new
            order[list(before)] -= nodes.size
            self._nominate(job, np.flatnonzero(allowed), new, order, now)
        return float(until)

    def _older_room_until(self, queue: str, seconds: float, now: float) -> float:
        """The autoscaler counts on the room that was free, and orders only the rest.

        A tenant could renew a request without end. So unless one of its gangs starts, a queue
        that has held such room for the hold time must go without for as long.
        """
        ends = self._older_until = {q: t for q, t in self._older_until.items() if now < t + seconds}
        return ends.setdefault(queue, now + seconds)

    def _nominate(self, job: Job, rows: Vector, new: Mask, order: Vector, now: float) -> None:
        ledger = self._ledger
        # Hundreds of gangs may have asked, and the first few take a new node's room.
        shapes = {info.pod.shape for info in job.waiting()}
        fits = (how_many(each.requests, ledger.free, ledger.nodes.size, rows) for each in shapes)
        if job not in ledger.nominations and not any(room.any() for room in fits):
            return
        ready = ready_pods(ledger, job, job.waiting(), now)
        if ready.refusal:
            return
        with ledger.trial() as trial:
            self._withdraw(job)  # an ordinary reservation comes back if there is nothing to keep
            gang = Gang(self._state, Cycle(now), job, ready.kinds)
            choices: Sequence[Choice | None] = gang.choices
            plans = [_fill(gang, choice, rows, order) for choice in choices or [None]]
            # The GPU model of the new nodes is the one that the rest will have.
            best = max(plans, key=lambda plan: (sum(new[b.row] for b in plan.values()), len(plan)))
            for info, booking in best.items():
                ledger.assign(info, replace(booking, state=State.NOMINATED, reserved=True))
            if best:
                job.reservation = Reservation(now, firm=True)
                trial.keep()


def _fill(gang: Gang, choice: Choice | None, rows: Vector, order: Vector) -> dict[PodInfo, Booking]:
    """This returns as much of the gang as fits, if quota allows all of it. It books nothing."""
    used = gang.job.account.used
    with gang.confined(choice), gang.ledger.trial() as trial:
        limits, before = gang.limits(), dict(used)
        if gang.beyond([limit for limit in limits if limit.total is not None]):
            return {}
        # The largest pods go first, or a launcher could spoil a node that a worker needs.
        pod_sets = sorted(gang.pod_sets, key=lambda each: int(each.placer.ceiling().sum()))
        search.fill(pod_sets, gang.need, rows, order)
        paid = {name: units - before.get(name, 0) for name, units in used.items()}
        return {} if passed(limits, paid) else trial.booked()
