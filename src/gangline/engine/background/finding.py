"""What a search on the copy found, and the attempt that confirms it on the live ledger."""

import math
from functools import cached_property

from msgspec import Struct

from gangline.engine.actions import move, preempt
from gangline.engine.actions.attempt import Attempt, Turn
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victim_search import confirm
from gangline.engine.actions.victims import Candidates, EndingPods
from gangline.engine.ledger.records import Booking, Need, PodInfo
from gangline.engine.placement.rebook import rebook
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_OVERTAKEN = Refusal(
    Reason.NOT_FOUND, "the cluster changed while a placement was being sought", (ClusterEvent.ROOM,)
)


class Finding(Struct, kw_only=True):
    """Its pods and rows are those of the live ledger."""

    work: int
    ran_out: bool = False
    changes: int = 0  # how many changes to the cluster the search knew of
    outdated: bool = False  # there have been more since
    need: Need | None = None  # what the gang lacked then
    plan: Plan | None = None
    evicts: bool = False  # the plan is a preemption, not a placement or a reservation
    moves: dict[PodInfo, Booking] = {}  # where its victims go, if they are moved
    refusal: Refusal = _OVERTAKEN  # why the gang does not fit as things are
    unresolvable: bool = False
    planless: bool = False
    retry_at: float = math.inf


class Confirmation(Attempt):
    """Runs the same actions, with the finding in place of each search.

    So every veto, quota and filter is checked against the cluster as it is now.
    """

    weighed = True

    def __init__(self, state: ClusterState, cycle: Cycle, turn: Turn, finding: Finding) -> None:
        super().__init__(state, cycle, turn)
        if finding.evicts and finding.need != self.gang.need:  # fewer victims may do now
            finding = Finding(work=finding.work, outdated=True)
        self._finding = finding
        self.refusal, self.destinations = finding.refusal, finding.moves
        self.planless, self.decision.retry_at = finding.planless, finding.retry_at
        if not finding.evicts:  # evicting on these nodes was never weighed against other nodes
            self.actions = [each for each in turn.actions if each is not preempt]
        # Nor may the pods that were chosen to be moved be preempted instead.
        unweighed = preempt if finding.moves else move
        self.actions = [each for each in self.actions if each is not unweighed]

    @cached_property
    def unresolvable(self) -> bool:
        return self._finding.unresolvable

    def run(self) -> Decision:
        decision, finding = super().run(), self._finding
        lost = finding.plan and self.job not in self.ledger.nominations
        refused = decision.refusal and decision.refusal.reason is not Reason.PREEMPTING
        if refused and (lost or finding.outdated):  # it was deaf to what happened meanwhile
            decision.retry_at = self.cycle.now
        return decision

    def place(self) -> bool:
        plan = self._finding.plan
        for bookings in (plan and plan.bookings, self.held):
            if bookings and rebook(self.gang, bookings):
                return self._placed()
        # Room that was freed during the search may save every eviction.
        return plan is not None and self._place_briefly()

    def grow(self) -> bool:
        plan = self._finding.plan
        if plan is None:
            return False
        return self._placed() if rebook(self.gang, plan.bookings) else self._briefly(super().grow)

    def batch_sizes(self) -> list[int]:
        return [len(self._finding.plan.bookings)] if self._finding.plan else []

    def _search(self, candidates: Candidates) -> Plan | None:
        plan, waits = self._finding.plan, isinstance(candidates, EndingPods)
        return plan and confirm(self.looking_ahead, candidates, plan, newcomers=waits)

    def still_clearing(self) -> Plan | None:
        plan = self._finding.plan
        return self.clearing(self.held) or (plan and self.clearing(plan.bookings))
