"""Gathers changes between decisions, and wakes the parked jobs that they could help."""

import math

import numpy as np

from gangline.engine.actions.precedence import (
    Standing,
    may_outrank,
    outranking,
    outranks,
    possible_entitlements,
)
from gangline.engine.ledger.records import Job, Least, PodInfo, State
from gangline.engine.pending.queue import EquivalenceClass, PendingQueue
from gangline.engine.state import ClusterState
from gangline.model.nodes import Node
from gangline.model.quantity import Resources, add
from gangline.model.reasons import ClusterEvent, Reason, Topic

# Looking for victims is dear, and nearly every change could matter to it. So jobs that wait
# for victims look again only this often, plus a little for each of them.
_VICTIMS_SECONDS = 1.0
_VICTIMS_SECONDS_EACH = 0.01
# A job that can never fit gains nothing when a node comes or goes, but its message counts nodes.
_RECOUNT_SECONDS = 10.0


class Requeuer:
    """The requeuer decides which parked jobs an event could help, as queueing hints do."""

    def __init__(self, state: ClusterState, pending: PendingQueue) -> None:
        self._state, self._ledger, self._pending = state, state.ledger, pending
        self._topics: dict[Topic, None] = {}
        self._freed: set[int] = set()
        self._moved: dict[Topic, int] = {}  # nodes where bookings changed, with their rows
        self._largest: dict[str, int] | None = None  # of the nodes that have changed
        self._victims_changed, self._victims_at = False, 0.0
        self._counted, self._recount, self._recount_at = 0, False, 0.0

    def add(self, *topics: Topic) -> None:
        for topic in topics:
            if topic is ClusterEvent.VICTIMS:
                self._victims_changed |= bool(self._pending.listeners)
            elif topic in self._pending.listeners:
                self._topics[topic] = None

    def freed(self, row: int) -> None:
        if ClusterEvent.ROOM in self._pending.listeners:
            self._freed.add(row)
        self.add(ClusterEvent.QUOTA)

    def moved(self, row: int) -> None:
        """A booking has changed on a node where a preemptor may wait."""
        if (topic := (Node, self._ledger.nodes.names[row])) in self._pending.listeners:
            self._moved[topic] = row

    def node_changed(self, node: Node | None) -> None:
        self._largest = _larger(self._largest or {}, node.allocatable if node else {})
        self.add(ClusterEvent.QUOTA)
        if (nodes := len(self._ledger.all(Node))) != self._counted:
            self._counted = nodes
            self._recount |= bool(self._pending.listeners)

    def next_alarm(self) -> float:
        victims_at = self._victims_at if self._victims_changed else math.inf
        return min(victims_at, self._recount_at if self._recount else math.inf)

    def deliver(self, now: float) -> None:
        if self._freed:
            self._wake_for_room()
        while self._moved:
            self._wake_preemptors(*self._moved.popitem())
        if (largest := self._largest) is not None:
            self._largest = None
            self._pending.wake(
                ClusterEvent.ALL,
                lambda c: c.refusal.reason is not Reason.NEVER_FITS or _fits(c, largest),
            )
        if self._recount and now >= self._recount_at:
            looks = len(self._pending.listeners.get(ClusterEvent.ALL, ()))
            self._recount = False
            self._recount_at = now + _RECOUNT_SECONDS + looks * _VICTIMS_SECONDS_EACH
            self._pending.wake(ClusterEvent.ALL, lambda c: c.refusal.reason is Reason.NEVER_FITS)
        if self._victims_changed and now >= self._victims_at:
            self._wake_for_victims(now)
        topics, self._topics = self._topics, {}
        for topic in topics:
            self._pending.wake(topic)

    def _wake_for_victims(self, now: float) -> None:
        listeners = self._pending.listeners
        standings = [topic for topic in listeners if isinstance(topic, Standing)]
        topics = [ClusterEvent.VICTIMS, *outranking(self._state, standings)]
        looks = len(standings) + sum(len(listeners.get(topic, ())) for topic in topics)
        looks += len(listeners.get(ClusterEvent.SHARES, ()))
        self._pending.wake(ClusterEvent.SHARES)
        self._victims_changed = False
        if looks:
            self._victims_at = now + _VICTIMS_SECONDS + looks * _VICTIMS_SECONDS_EACH
        for topic in topics:
            self._pending.wake(topic, self._may_preempt_or_reserve)

    def _may_preempt_or_reserve(self, eq_class: EquivalenceClass) -> bool:
        state, job, least = self._state, eq_class.jobs[0][1], eq_class.least
        if job.reservation or least.planless or self._may_move_pods(job, least):
            return True
        charge = least.charge
        if state.queues.pooled and (least.several_kinds or job.waiting_count > 1):
            charge = dict.fromkeys(charge, 0)  # any part of it may fall in one pool
        if may_outrank(state, job.queue, job.priority, charge):
            return True
        holders = [holder for holder in least.behind if holder.reservation]
        if holders and possible_entitlements(state, job.queue, charge):
            return True
        return any(outranks(state, job, holder, least.overdue, None) for holder in holders)

    def _may_move_pods(self, job: Job, least: Least) -> bool:
        ledger = self._ledger
        return ledger.rules(job.queue).defragment and all(
            self._room_in_all(name) >= units
            for name, units in least.in_all.items()
            if name in ledger.allocatable
        )

    def _wake_for_room(self) -> None:
        """This wakes the jobs that may fit on the nodes where room was freed.

        A nominated pod may give way to the job that is woken, so its room counts as free. But
        preemptors of one priority cannot take each other's room, and there may be thousands.
        """
        ledger, rows = self._ledger, self._freed
        self._freed = set()
        accounts = (account for queue in ledger.accounts.values() for account in queue.values())
        top = max((account.priority for account in accounts if account.nominated), default=0)
        most: dict[str, int] = {}
        most_for_preemptors: dict[str, int] = {}
        for row in rows:
            free = {name: ledger.free[name].item(row) for name in ledger.allocatable}
            firm = []
            if ledger.nominations:
                for info in self._pods_on(row, State.NOMINATED):
                    if info.job.reservation or info.job.priority < top:
                        add(free, info.pod.shape.requests)
                    else:
                        firm.append(info)
            most_for_preemptors = _larger(most_for_preemptors, free)
            for info in firm:
                add(free, info.pod.shape.requests)
            most = _larger(most, free)
        for eq_class in self._pending.wants.met_by(most, ledger.allocatable, self._room_in_all):
            if eq_class.refusal.reason is not Reason.PREEMPTING or _fits(
                eq_class, most_for_preemptors
            ):
                self._pending.rouse(eq_class)

    def _room_in_all(self, resource: str) -> float:
        ledger = self._ledger
        room = ledger.free[resource] + ledger.nominated.get(resource, 0)
        return float(np.maximum(room, 0).sum(dtype=float))

    def _wake_preemptors(self, node: Topic, row: int) -> None:
        stuck = self._still_clearing(row)
        self._pending.wake(node, lambda eq_class: eq_class.jobs[0][1] not in stuck)

    def _still_clearing(self, row: int) -> set[Job]:
        """The jobs whose room on a node is not free yet, but will be once its victims have gone."""
        ledger = self._ledger
        names = {name for e in ledger.pods_on_node.get(row, ()) for name in e.pod.shape.requests}
        short = {name: n for name in names if (n := ledger.free[name].item(row)) < 0}
        leaving: dict[str, int] = {}
        for info in self._pods_on(row, State.RELEASING):
            add(leaving, info.pod.shape.requests)
        if any(leaving.get(name, 0) + free < 0 for name, free in short.items()):
            return set()
        nominated = self._pods_on(row, State.NOMINATED)
        return {
            info.job for info in nominated if not short.keys().isdisjoint(info.pod.shape.requests)
        }

    def _pods_on(self, row: int, state: State) -> list[PodInfo]:
        residents = self._ledger.pods_on_node.get(row, ())
        return [info for info in residents if info.booking and info.booking.state is state]


def _larger(one: dict[str, int], other: Resources) -> dict[str, int]:
    return one | {name: units for name, units in other.items() if units > one.get(name, 0)}


def _fits(eq_class: EquivalenceClass, room: Resources) -> bool:
    return all(room.get(name, 0) >= units for name, units in eq_class.least.on_a_node.items())
