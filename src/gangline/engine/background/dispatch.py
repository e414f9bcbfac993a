"""Gives each attempt its budget, and sends those that exceed it to the copy."""

import math

from msgspec.structs import replace

from gangline.engine.actions import allocate
from gangline.engine.actions.attempt import Turn
from gangline.engine.actions.batch import Batch
from gangline.engine.actions.decision import Decision
from gangline.engine.background.finding import Confirmation, Finding
from gangline.engine.background.searches import Searches
from gangline.engine.ledger.records import Job
from gangline.engine.plugins.interface import Deferrer, Preparer
from gangline.engine.state import ClusterState
from gangline.engine.work import (
    MILLISECOND,
    MOST_WORK,
    SECOND,
    Budget,
    Cycle,
    Limits,
    OutOfWorkError,
)
from gangline.model.reasons import ClusterEvent, Reason, Refusal, Topic

_SPACING = 10  # a job that was refused waits this many times as long as its try took

_ANY_CHANGE = ClusterEvent.ROOM, ClusterEvent.PODS, ClusterEvent.QUOTA, ClusterEvent.RESERVATION
_RAN_OUT = Refusal(Reason.NOT_FOUND, "no placement was found in the time allowed", _ANY_CHANGE)
_SEARCHING = Refusal(Reason.NOT_FOUND, "the search for a placement goes on in the background")


def searched(job: Job) -> Topic:
    """The topic is woken when the job's search has ended, however it did."""
    return "searched", job.key


class Dispatcher:
    """Without `limits` nothing else waits, so every attempt runs to its end on the live ledger."""

    def __init__(self, state: ClusterState, limits: Limits | None) -> None:
        self._state, self._ledger, self._limits = state, state.ledger, limits
        self.searches = Searches(state, limits or Limits())
        self.batch = Batch(state)
        self._preparers: list[Preparer] = self._ledger.plugins_of(Preparer)
        self._deferrers: list[Deferrer] = self._ledger.plugins_of(Deferrer)

    def prepare(self, job: Job, now: float) -> Decision | None:
        """This returns a decision to wait if the job's pods cannot be checked yet."""
        for deferrer in self._deferrers:
            if refusal := deferrer.defer(job):
                return Decision(job, refusal=refusal, waits=True)
        for plugin in self._preparers:
            if self._limits and not plugin.prepare(job, self._limits.slice):
                return self._wait(job, now)
        return None

    def decide(self, turn: Turn, now: float) -> Decision:
        job, limits = turn.job, self._limits
        if limits is None:
            budget = Budget(self._ledger.meter, MOST_WORK)
            return self._attempt(turn, Cycle(now, budget)) or Decision(job, refusal=_RAN_OUT)
        if finding := self.searches.collect(job):
            return self._conclude(turn, finding, limits, now)
        allowance = limits.per_pod * len(turn.kinds)
        if job in self.searches or (now < job.not_before and job.refusal):
            return self._start_as_nominated(turn, now) or self._wait(job)
        first = limits.brief if self.searches.are_busy_for(job.namespace) else limits.turn
        budget = Budget(self._ledger.meter, first + allowance, final=False)
        if decision := self._attempt(turn, Cycle(now, budget)):
            if budget.spent - budget.invested > limits.brief + allowance:
                self._space(decision, budget.spent - budget.invested, now)
            return decision
        if (
            2 * budget.invested > budget.spent
        ):  # it was filling caches, so it gets further next time
            return self._wait(job, now)
        self.searches.ask(turn)
        return self._wait(job)

    def _attempt(self, turn: Turn, cycle: Cycle, finding: Finding | None = None) -> Decision | None:
        """This returns None, and leaves all as it was, if the budget runs out."""
        reservation = turn.job.reservation
        try:
            with self._ledger.trial() as trial:
                if finding:
                    decision = Confirmation(self._state, cycle, turn, finding).run()
                else:
                    decision = self.batch.decide(turn, cycle)
                trial.keep()
                return decision
        except OutOfWorkError:
            turn.job.reservation = reservation
            return None

    def _start_as_nominated(self, turn: Turn, now: float) -> Decision | None:
        """Room that is held for a job must not stand idle while the job may not search."""
        job, reservation = turn.job, turn.job.reservation
        held = [info.booking for info in self._ledger.nominations.get(job, ())]
        free = self._ledger.free.values()
        if not held or any(
            booking and column[booking.row] < 0 for booking in held for column in free
        ):
            return None
        cycle = Cycle(now, self._confirming(len(held)))
        with self._ledger.trial() as trial:
            decision = self._attempt(replace(turn, actions=(allocate,)), cycle, Finding(work=0))
            if decision and decision.placed:
                trial.keep()
                return decision
        job.reservation = reservation
        return None

    def _conclude(self, turn: Turn, finding: Finding, limits: Limits, now: float) -> Decision:
        job, plan = turn.job, finding.plan
        pods = len(turn.kinds) + (len(plan.removed) if plan else 0)
        budget = self._confirming(pods)
        decision = None if finding.ran_out else self._attempt(turn, Cycle(now, budget), finding)
        if decision is None and budget.invested:
            self.searches.keep(job, finding)
            return self._wait(job, now)
        if decision is None:
            more = limits.search_after(job.overruns) < MOST_WORK
            job.overruns += 1
            decision = Decision(job, refusal=_RAN_OUT, retry_at=now if more else math.inf)
        self._space(decision, finding.work + budget.spent, now)
        return decision

    def _confirming(self, pods: int) -> Budget:
        """Checking a plan takes no search, but some work for each pod that it places or evicts."""
        return Budget(self._ledger.meter, 100 * MILLISECOND + 2 * MILLISECOND * pods)

    def _space(self, decision: Decision, work: int, now: float) -> None:
        """A job that waits for its victims is not held back: its next try starts from its plan."""
        if decision.refusal and decision.refusal.reason is not Reason.PREEMPTING:
            decision.job.not_before = now + _SPACING * work / SECOND
            decision.retry_at = max(decision.retry_at, decision.job.not_before)

    def _wait(self, job: Job, until: float | None = None) -> Decision:
        """A job that has been decided before keeps its reason, so that its status does not flap."""
        held = job in self._ledger.nominations
        refusal = job.refusal if job.refusal and (held or job.not_before) else _SEARCHING
        if until is None:
            until = math.inf if job in self.searches else job.not_before
        wake = searched(job), *((ClusterEvent.ROOM,) if held else ())
        return Decision(job, refusal=replace(refusal, wake=wake), retry_at=until, waits=True)
