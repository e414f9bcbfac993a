"""Gathers changes between decisions, and wakes the parked jobs that they could help."""

import math

from gangline.engine.actions.precedence import outranking
from gangline.engine.ledger.records import Job, State
from gangline.engine.pending.freed_room import FreedRoom, larger, pods_on
from gangline.engine.pending.hints import EndedReservation, FreedQuota, NewVictims
from gangline.engine.pending.offers import Offer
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
        self._booked: set[int] = set()  # the rows where bookings changed since the last offer
        self._room, self._quota = FreedRoom(state, pending), FreedQuota(state, pending)
        self._reservation = EndedReservation(state, pending)
        self._offers: list[Offer] = [self._room, self._quota, self._reservation]
        self._victims = NewVictims(state, pending)  # it is offered only when those help nobody
        self._offering = False  # whether some jobs are in line for an offer
        pending.offered = self._is_offered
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
        """A booking has changed on a node. A preemptor may wait there."""
        self._booked.add(row)
        if (topic := (Node, self._ledger.nodes.names[row])) in self._pending.listeners:
            self._moved[topic] = row

    def node_changed(self, node: Node | None) -> None:
        self._largest = larger(self._largest or {}, node.allocatable if node else {})
        self.add(ClusterEvent.QUOTA)
        if (nodes := len(self._ledger.all(Node))) != self._counted:
            self._counted = nodes
            self._recount |= bool(self._pending.listeners)

    def next_alarm(self) -> float:
        victims_at = self._victims_at if self._victims_changed else math.inf
        return min(victims_at, self._recount_at if self._recount else math.inf)

    def deliver(self, now: float) -> None:
        if self._freed:
            self._room.add(self._freed)
            self._freed = set()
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
        listeners = self._pending.listeners
        for topic in topics:
            if topic is ClusterEvent.QUOTA:
                self._quota.shrunk()
                self._quota.make(filter(self._quota.helps, listeners.get(topic, ())))
            elif topic is ClusterEvent.RESERVATION:
                self._reservation.make(listeners.get(topic, ()))
            else:
                self._pending.wake(topic)

    def offer(self, now: float, work: float) -> Job | None:
        """This puts in line the next jobs that the offers help. It follows `deliver`.

        If the work runs out first, the next jobs go in line unasked, so that turns go on in order.
        But a look for victims is too dear for that, so it returns a job that is still to be asked.
        """
        if not (self._offering or self._victims.heaps or any(e.heaps for e in self._offers)):
            self._booked.clear()
            return None
        if self._booked:
            self._room.booked(self._booked)
            self._quota.shrunk()
            self._reservation.shrunk()
            self._booked = set()
        until, firsts = self._ledger.meter.work + work, dict[EquivalenceClass, None]()
        for each in self._offers:
            firsts |= dict.fromkeys(each.firsts(now, until))
        # The look for victims has waited already, and must not delay the use of free room.
        if not firsts:
            found = self._victims.firsts(now, until)
            if unasked := next((each for each, asked in found.items() if not asked), None):
                self._pending.line_up_tentatively({})
                return unasked.jobs[0][1]
            firsts = dict.fromkeys(found)
        self._pending.line_up_tentatively(firsts)
        self._offering = bool(firsts)
        return None

    def _is_offered(self, eq_class: EquivalenceClass) -> bool:
        return any(each.may_reach(eq_class) for each in self._offers)

    def _wake_for_victims(self, now: float) -> None:
        listeners = self._pending.listeners
        standings = list(self._pending.standings)
        topics = [ClusterEvent.VICTIMS, *outranking(self._state, standings)]
        classes = {each: None for topic in topics for each in listeners.get(topic, ())}
        looks = len(standings) + len(classes) + len(listeners.get(ClusterEvent.SHARES, ()))
        self._pending.wake(ClusterEvent.SHARES)
        self._victims_changed = False
        if looks:
            self._victims_at = now + _VICTIMS_SECONDS + looks * _VICTIMS_SECONDS_EACH
        if classes:
            self._victims.make(classes | dict.fromkeys(self._victims.left()))

    def _wake_preemptors(self, node: Topic, row: int) -> None:
        stuck = self._still_clearing(row)
        self._pending.wake(node, lambda eq_class: eq_class.jobs[0][1] not in stuck)

    def _still_clearing(self, row: int) -> set[Job]:
        """The jobs whose room on a node is not free yet, but will be once its victims have gone."""
        ledger = self._ledger
        names = {name for e in ledger.pods_on_node.get(row, ()) for name in e.pod.shape.requests}
        short = {name: n for name in names if (n := ledger.free[name].item(row)) < 0}
        leaving: dict[str, int] = {}
        for info in pods_on(ledger, row, State.RELEASING):
            add(leaving, info.pod.shape.requests)
        if any(leaving.get(name, 0) + free < 0 for name, free in short.items()):
            return set()
        nominated = pods_on(ledger, row, State.NOMINATED)
        return {
            info.job for info in nominated if not short.keys().isdisjoint(info.pod.shape.requests)
        }


def _fits(eq_class: EquivalenceClass, room: Resources) -> bool:
    return all(room.get(name, 0) >= units for name, units in eq_class.least.on_a_node.items())
