"""One try at starting a gang, and what the actions that take part in it share."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.engine.actions.decision import Decision
from gangline.engine.actions.idle import entitlement_of
from gangline.engine.actions.in_time import in_time
from gangline.engine.actions.nominations import Nominations
from gangline.engine.actions.precedence import Tier, outranks
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victim_search import VictimSearch
from gangline.engine.actions.victims import Candidates, Late, Victims
from gangline.engine.ledger.domains import Domain
from gangline.engine.ledger.records import Booking, Job, Least, PodInfo, State
from gangline.engine.ledger.running import worth
from gangline.engine.placement import charges, diagnosis
from gangline.engine.placement.division import divisions
from gangline.engine.placement.gang import Gang, Placers
from gangline.engine.placement.held import noting_held_room
from gangline.engine.placement.pools import Choice
from gangline.engine.placement.rebook import proven, rebook
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.quota.queues import Limit
from gangline.engine.state import ClusterState
from gangline.engine.work import MILLISECOND, Cycle
from gangline.model.holds import HoldReason
from gangline.model.quantity import add, pool_of
from gangline.model.reasons import ClusterEvent, Reason, Refusal

REPLAN_SECONDS = 60.0  # a reservation stands this long before it is planned anew
# A gang that has a plan spends this on looking for free room elsewhere.
_GLANCE = 20 * MILLISECOND
_MOST_IN_A_BATCH = 256

Kinds = Mapping[PodInfo, Hashable]  # the pods that may be placed; alike pods have equal values


class Action(Protocol):
    """One way to get a gang its room. A module with a `run` function is one."""

    def run(self, attempt: "Attempt") -> Decision | None:
        """The action returns the decision, or None to leave the job to the next action."""


class Turn(Struct, frozen=True):
    """What a job asks for when its turn comes."""

    job: Job
    kinds: Kinds
    actions: Sequence[Action]
    overdue: bool = False  # it has waited long enough to reserve
    waiting: Iterable[Job] = ()  # the other jobs that wait, in any queue
    stride: int = 1  # how many pods beyond its minimum it may add
    shares_known_at: float = 0.0  # until then, jobs that can never fit may still count as demand
    signature: Hashable = None  # it is equal for equivalent jobs


class Attempt(Nominations):
    """Runs the actions in order for one job, until one of them decides."""

    follows_evictions = False  # whether an equivalent job has just found victims
    weighed = False  # whether it is settled already that evicting is better than waiting
    destinations: Mapping[PodInfo, Booking] = {}  # of moved pods, where a search has found them

    def __init__(
        self, state: ClusterState, cycle: Cycle, turn: Turn, placers: Placers | None = None
    ) -> None:
        super().__init__(state, cycle, turn.job)
        self.turn, self.kinds, self.actions = turn, turn.kinds, turn.actions
        self.overdue = turn.overdue
        self.decision = Decision(turn.job)
        self.reserving = False  # it wants a reservation, which any pod's end may change
        self.planless = False  # it found no plan for one
        self.passed_for_quota = False  # it may evict the pods that did so, once their time is up
        self.gang = self._gang_in(cycle, placers)
        self.searches: dict[Candidates, VictimSearch] = {}
        self.evicted_from: Victims | None = None
        self.own_room: set[int] = set()  # the rows where room is held for it
        self.passed: dict[PodInfo, Booking] = {}  # the nominations that give way to it
        self._behind: tuple[Job, ...] = ()
        self._passed: dict[Job, None] | None = None
        self._undo = ExitStack()

    def _gang_in(self, cycle: Cycle, placers: Placers | None = None) -> Gang:
        return Gang(self.state, cycle, self.job, self.kinds, placers)

    def run(self) -> Decision:
        if refusal := diagnosis.unknown_tier(self.gang):
            return self.refuse(refusal, unresolvable=True)
        with self._undo:
            if self.ledger.held and (own := self.ledger.held.get(self.job.identity)):
                self.own_room = {info.booking.row for info in own if info.booking}
                self._undo.enter_context(self.lifted(own))
            for action in self.actions:
                if decision := action.run(self):
                    return decision
            return self.refuse(self.refusal, unresolvable=self.unresolvable)

    # Why it waits

    @cached_property
    def _never(self) -> Refusal | None:
        return diagnosis.never(self.gang)

    @cached_property
    def unresolvable(self) -> bool:
        """This says whether the gang would not fit even if everything else left."""
        return self._never is not None

    @cached_property
    def obstacle(self) -> Refusal:
        """This is why the gang does not fit as things are."""
        return self._never or noting_held_room(self.gang, diagnosis.not_now(self.gang))

    @cached_property
    def refusal(self) -> Refusal:
        """This starts as the obstacle, and actions add to it."""
        return self.obstacle

    def refuse(self, refusal: Refusal, unresolvable: bool = False) -> Decision:
        """The job is to wait, for the refusal's topics and those of the gang's checks."""
        self.want(0)
        least, placers = self.gang.least(), self.gang.placers
        if refusal.reason is Reason.NOT_FOUND:  # a search cut short may succeed after any change
            least = Least(charge=least.charge)
        if self.reserving:
            least = replace(least, in_all={})
        if not unresolvable:
            least = replace(
                least,
                behind=self._behind,
                overdue=self.overdue,
                planless=self.planless,
                passed=self.passed_for_quota,
                several_kinds=len(placers) > 1,
            )
        if not (unresolvable or self.job in self.ledger.nominations):
            least = self._with_hints(least, refusal.reason)
        # Both change with what runs and what is asked for, even if too little room is freed.
        if least.planless or (least.behind and refusal.reason is not Reason.PREEMPTING):
            refusal = refusal.awaiting(ClusterEvent.VICTIMS)
        topics = (topic for placer in placers for check in placer.checks for topic in check.wake)
        self.decision.refusal = refusal.awaiting(*topics)
        self.decision.retry_at = min(self.decision.retry_at, *(each.until for each in placers))
        self.decision.unresolvable, self.decision.least = unresolvable, least
        return self.decision

    def _with_hints(self, least: Least, reason: Reason) -> Least:
        """These let the requeuer tell, with no attempt, that a change is of no use to the job."""
        gang = self.gang
        counted = gang.simple and len(gang.placers) == 1 and reason is not Reason.NOT_FOUND
        # The queue pays for held room and for spares, but the job may take those over.
        capped = reason is Reason.QUEUE_QUOTA and not (self.own_room or self.ledger.spares)
        return replace(
            least,
            nodes=gang.usable(),
            pods=max(gang.need.pods, 1) * counted,
            worth=worth(self.ledger.policy, least.charge),
            caps=gang.caps() if capped else (),
        )

    # Pods beyond the minimum

    def want(self, pods: int) -> None:
        """If the gang has its minimum, it is to place this many more pods together."""
        if self.gang.satisfied:
            self.gang.want(pods)
            if "looking_ahead" in self.__dict__:
                self.looking_ahead.want(pods)

    def batch_sizes(self) -> list[int]:
        """It evicts for as many spare pods as it can, since each round waits for its victims."""
        gang = self.gang
        if not gang.satisfied:
            return [0]
        if gang.subgroups and not gang.loose:
            return [min(max(each.missing, 1) for each in gang.subgroups if each.pod_sets)]
        most = 1 if gang.subgroups else min(len(gang.pods), _MOST_IN_A_BATCH)
        return [most >> halvings for halvings in range(most.bit_length())]

    # Quota

    def pool_choices(self) -> Iterator[None]:
        """Each step confines the gang to other pools. With no choice to make, there is one step."""
        choices: Sequence[Choice | None] = self.gang.choices
        for choice in choices or [None]:
            with self._confined(choice):
                yield
        for kinds, choice in divisions(self.gang):
            whole = self.gang, self.looking_ahead
            self.gang, self.looking_ahead = (Gang(self.state, g.cycle, g.job, kinds) for g in whole)
            try:
                with self._confined(choice):
                    yield
            finally:
                self.gang, self.looking_ahead = whole

    @contextmanager
    def _confined(self, choice: Choice | None) -> Iterator[None]:
        with ExitStack() as stack:
            for gang in (self.gang, self.looking_ahead) if choice else (self.gang,):
                stack.enter_context(gang.confined(choice))
            yield

    @contextmanager
    def limited(self, limits: list[Limit]) -> Iterator[None]:
        self.looking_ahead.extra_limits = limits
        try:
            yield
        finally:
            self.looking_ahead.extra_limits = []

    # Free room

    def place(self) -> bool:
        """This books the gang's minimum in the room that is free, or books nothing."""
        gang = self.gang
        if self.held and not gang.simple:  # its nominations save it a search that may be long
            return self.place_as(self.held) or self._place_briefly()
        # Room that was cleared for the gang comes first, or the evictions were for nothing.
        cleared = ((self.held and not self.reservation) or self.own_room) and not gang.topology
        placed = (cleared and gang.place(self._nominated_nodes())) or self._anywhere(gang.place)
        return placed and self._placed()

    def place_as(self, bookings: Mapping[PodInfo, Booking]) -> bool:
        """This books these pods on these nodes, or books nothing."""
        return rebook(self.gang, bookings) and self._placed()

    def place_in_own_room(self) -> bool:
        """This books the gang on the nodes where room is held for it, or books nothing."""
        return self.gang.place(self._nominated_nodes()) and self._placed()

    def own_room_clears(self) -> bool:
        """This says whether it could be booked there once the leaving pods have gone."""
        gang = self.looking_ahead
        with self._without_leaving(self.own_room):
            return gang.prove(self._nominated_nodes()) is not None

    def grow(self) -> bool:
        """This books some pods beyond the minimum."""
        with self.ledger.trial() as trial:
            if grown := self.gang.grow(self.turn.stride):
                trial.keep()
        return grown and self._placed()

    def _place_briefly(self) -> bool:
        return self._anywhere(lambda: self._briefly(self.gang.place)) and self._placed()

    def _anywhere(self, book: Callable[[], bool]) -> bool:
        """A gang that is clearing room within its quota does not leave that to borrow elsewhere.

        Its victims could reclaim from it there, and it would then evict them again.
        """
        if self.reservation or not self.held:
            return book()
        with self.ledger.trial() as trial:
            if not (booked := book()) or not self._gives_up_quota():
                trial.keep()
                return booked
        return not self.clearing(self.held) and book()

    def _gives_up_quota(self) -> bool:
        """This says whether it is now booked outside a pool with quota, where it was nominated."""
        left = {name for booking in self.held.values() for name in booking.charge if pool_of(name)}
        left -= {name for info in self.gang.pods if info.booking for name in info.booking.charge}
        path = self.state.queues.paths[self.job.queue]
        return any(name in queue.stated for name in left for queue in path)

    def _briefly(self, book: Callable[[], bool]) -> bool:
        with self.cycle.budget.portion(_GLANCE):
            return book()
        return False

    def _placed(self) -> bool:
        self.decision.placed = [info for info in self.gang.pods if info.booking]
        return bool(self.decision.placed)

    def _nominated_nodes(self) -> Domain:
        rows, gang = {booking.row for booking in self.held.values()} | self.own_room, self.gang
        if gang.topology or gang.subgroups:
            return gang.tree.root.only(rows | gang.anchors)
        return Domain("", 0, "", np.array(sorted(rows)))

    # Room that is held for others

    def displace(self) -> bool:
        """The room of the holders that the job outranks counts as free until the attempt ends.

        This returns whether there are any.
        """
        if self._passed is not None:
            return bool(self._passed)
        job, own = self.job, {booking.row for booking in self.held.values()}
        entitlements = cache(lambda: [entitlement_of(self.gang) for _ in self.pool_choices()])
        passed = self._passed = dict.fromkeys(
            h for h in self.holders if outranks(self.state, job, h, self.overdue, entitlements)
        )
        if self.own_room and job.hold and job.hold.reason is HoldReason.RESTART:
            # These reservations were waiting for its run to end, and a restart does not end it.
            waiting = (h for h in self.holders if h.reservation)
            passed |= {h: None for h in waiting if self.own_room & self._rows_of(h)}
        if own and not self.reservation:
            # It has cleared nodes that others had reserved. Its victims' going changes the shares,
            # and if that cost it the room, they would come back and be evicted again.
            others = [h for h in self.holders if h.reservation and h.queue != job.queue]
            passed |= {
                h: None for h in (*self.reserved_in_its_queue(), *others) if own & self._rows_of(h)
            }
            if self._lacks_quota():  # a reservation counts on quota that is not free yet
                passed |= {h: None for h in self.holders if h.reservation}
        self._behind = tuple(
            h for h in self.holders if h.reservation and h.queue != job.queue and h not in passed
        )
        self._undo.callback(self._note_displaced, passed)
        nominated = (info for holder in passed for info in self.ledger.nominations.get(holder, ()))
        self.passed = {info: info.booking for info in nominated if info.booking}
        self._undo.enter_context(self.without(passed))
        return bool(passed)

    def _lacks_quota(self) -> bool:
        """This says whether its nominations would pass a limit even once its victims have gone."""
        charge: dict[str, int] = {}
        for booking in self.held.values():
            add(charge, booking.charge)
        return charges.passed(self.looking_ahead.limits(), charge) is not None

    def _note_displaced(self, holders: Iterable[Job]) -> None:
        reserved = {h: h.reservation for h in holders if h.reservation}
        taken = {e.booking.row for e in self.kinds if e.booking} if reserved else set()
        for holder, reservation in reserved.items():
            if taken & self._rows_of(holder):
                self.decision.displaced[holder] = reservation.made + REPLAN_SECONDS

    # Room that is still in use

    def victims(self, entitlement: Entitlement | None, tiers: list[Tier], late: Late) -> Victims:
        return Victims(self.looking_ahead, entitlement, tiers, late)

    def find_room(self, candidates: Candidates) -> Plan | None:
        """This finds the cheapest of the candidates whose going would let the gang fit."""
        return in_time(self.looking_ahead, candidates, lambda: self._search(candidates))

    def _search(self, candidates: Candidates) -> Plan | None:
        search = self.searches[candidates] = VictimSearch(self.looking_ahead, candidates)
        return search.find()

    def find_room_in_any_pool(self, candidates: Candidates) -> Plan | None:
        plans = [self.find_room(candidates) for _ in self.pool_choices()]
        return min(filter(None, plans), key=lambda plan: plan.cost, default=None)

    def still_clearing(self) -> Plan | None:
        """This returns the room nominated earlier, if it will do once its leaving pods are gone."""
        if not self.held:
            return None
        if not self.gang.simple and (plan := self.clearing(self.held)):
            return plan
        gang, nominated = self.looking_ahead, self._nominated_nodes()
        with self._without_leaving(nominated.members) as leaving:
            # A nomination that moves frees room, which would wake this very gang again.
            bookings = gang.prove(nominated)
            if bookings is None and (gang.topology or gang.subgroups):
                bookings = gang.prove(None)
        return Plan((0.0, 0), leaving, bookings) if bookings else None

    def clearing(self, bookings: Mapping[PodInfo, Booking]) -> Plan | None:
        """This is a plan for these bookings, if they will do once the leaving pods have gone."""
        if not bookings:
            return None
        with self._without_leaving({booking.row for booking in bookings.values()}) as leaving:
            found = proven(self.looking_ahead, bookings)
        return Plan((0.0, 0), leaving, found) if found else None

    @contextmanager
    def _without_leaving(self, rows: Collection[int]) -> Iterator[list[PodInfo]]:
        ledger = self.ledger
        if any(placer.coupled for placer in self.gang.placers):  # pods matter from afar
            rows = ledger.pods_on_node
            self.cycle.budget.spend(len(ledger.pods) // 10)
        leaving = [
            info
            for row in sorted(rows)
            for info in ledger.pods_on_node.get(row, ())
            if info.booking and info.booking.state is State.RELEASING
        ]
        with ledger.trial():
            for info in leaving:
                self.cycle.budget.spend(0)
                ledger.assign(info, None)
            yield leaving

    @cached_property
    def looking_ahead(self) -> Gang:
        """This is the gang, in a cluster where all that is on its way out has gone."""
        gang = self._gang_in(replace(self.cycle, lookahead=True))
        gang.need = self.gang.need
        return gang
