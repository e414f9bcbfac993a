"""Decides a run of equivalent one-pod jobs with one placer, or with one search for victims.

Each job still has a turn of its own, so queues, quotas and vetoes are checked for each. What is
kept from the job before is only what a new attempt would work out again, to the same result.
Whatever does not fit that mould is left to a new attempt.
"""

from collections.abc import Hashable

import numpy as np

from gangline.engine.actions import preempt
from gangline.engine.actions.attempt import Attempt, Turn
from gangline.engine.actions.decision import Decision
from gangline.engine.actions.precedence import Tier
from gangline.engine.actions.removal import Plan
from gangline.engine.actions.victims import Candidates, Late, Victims
from gangline.engine.ledger.nodes import ALL, Rows
from gangline.engine.ledger.records import PodInfo
from gangline.engine.placement import pools
from gangline.engine.placement.charges import passed
from gangline.engine.placement.gang import Gang, Placers
from gangline.engine.placement.placer import Placer
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle
from gangline.model.reasons import Reason


class Batch:
    """Every attempt on the live ledger goes through this."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._ledger = state, state.ledger
        self._evictions: Evictions | None = None
        self._placer: tuple[Hashable, Placer] | None = None  # with what it is good for

    def end(self) -> None:
        """No job waits for a turn just now."""
        self._evictions = self._placer = None

    def decide(self, turn: Turn, cycle: Cycle) -> Decision:
        if not self._is_lone(turn):
            return Attempt(self._state, cycle, turn).run()
        if (evictions := self._evictions) and evictions.signature == turn.signature:
            self._evictions = None
            if evictions.hold_good(turn, cycle):
                with self._ledger.trial() as trial:
                    decision = self._run(Repeat(self._state, cycle, turn, evictions), evictions)
                    if decision.victims:
                        trial.keep()
                        return decision
        ((info, kind),) = turn.kinds.items()
        with self._ledger.trial() as trial:
            if nominated := info.booking:
                self._ledger.assign(info, None)
            placer = self._placer_for(info, kind, cycle)
            if self._place(placer, np.array([nominated.row]) if nominated else ALL):
                trial.keep()
                return Decision(turn.job, [info])
        self._placer = None  # the attempt may confine it
        return self._run(Attempt(self._state, cycle, turn, {kind: placer}))

    def _placer_for(self, info: PodInfo, kind: Hashable, cycle: Cycle) -> Placer:
        ledger, kept = self._ledger, self._placer
        key = kind, info.job.queue, ledger.version, ledger.nodes.version, bool(ledger.spares)
        if kept and kept[0] == key:
            kept[1].again(cycle, info)
            return kept[1]
        placer = Placer(ledger, cycle, info)
        self._placer = (key, placer) if placer.lasting else None
        return placer

    def _run(self, attempt: Attempt, earlier: "Evictions | None" = None) -> Decision:
        decision = attempt.run()
        if decision.victims:
            self._evictions = Evictions.after(attempt, earlier)
        return decision

    def _is_lone(self, turn: Turn) -> bool:
        job, group = turn.job, turn.job.group
        if len(job.pods) != 1 or job.hold or job.reservation or job.minimum > 1:
            return False
        if group and (group.topology or group.subgroups or group.min_free):
            return False
        held = self._ledger.held
        return not (next(iter(turn.kinds)).pod.topology or (held and job.identity in held))

    def _place(self, placer: Placer, rows: Rows) -> bool:
        """This is what `allocate` comes to for one pod, where its first try succeeds."""
        queues, info, job = self._state.queues, placer.sample, placer.sample.job
        if not placer.exact or pools.choices(job, {placer: 1}, queues, settled=False):
            return False
        limits = queues.limits_for(job.queue, info.evictable)
        placer.place([info], 1, rows)
        return info.booking is not None and not passed(limits, info.booking.charge)


class Evictions:
    """This is what one job's search for victims leaves for the next."""

    def __init__(self, attempt: Attempt, victims: Victims, earlier: "Evictions | None") -> None:
        self.signature, self.obstacle = attempt.turn.signature, attempt.obstacle
        self.gang, self.looking_ahead = attempt.gang, attempt.looking_ahead
        self.victims, self.search = victims, attempt.searches[victims]
        self._ledger, self._running = attempt.ledger, attempt.state.running
        self._table, self._writes = self._running.table, self._running.writes
        self._versions = self._ledger.version, self._ledger.nodes.version
        self._mark = self._ledger.touched.mark
        # Of the nodes that it has evicted on, since the watch tells of those evictions again.
        self._free: dict[int, list[int]] = earlier._free if earlier else {}

    @staticmethod
    def after(attempt: Attempt, earlier: "Evictions | None") -> "Evictions | None":
        gang, decision, victims = attempt.gang, attempt.decision, attempt.evicted_from
        (placer,), (info,) = gang.placers, gang.pods
        if not (victims in attempt.searches and victims and info.booking and placer.lasting):
            return None
        if attempt.holders or attempt.held or gang.choices or attempt.turn.signature is attempt.job:
            return None
        # A job that goes on, or a pod that others depend on, changes what other victims cost.
        if any(each.job.placed for each in decision.victims) or attempt.state.running.owned:
            return None
        evictions = Evictions(attempt, victims, earlier)
        victims.note_leaving(decision.victims)
        rows = {each.booking.row for each in decision.victims if each.booking}
        if info.booking.row not in rows or not evictions.search.carry_on(rows, info.booking.row):
            return None
        evictions._free |= {row: evictions._free_on(row) for row in rows}
        return evictions

    def hold_good(self, turn: Turn, cycle: Cycle) -> bool:
        """This says whether nothing has happened since but the news of its own evictions."""
        ledger, running, job = self._ledger, self._running, turn.job
        if self._versions != (ledger.version, ledger.nodes.version) or job in ledger.nominations:
            return False
        if not ledger.touched.knows(self._mark) or ledger.holders(below=job.priority):
            return False
        rows = set(ledger.touched.since(self._mark))
        if any(self._free.get(row) != self._free_on(row) for row in rows):
            return False
        running.refresh(cycle.budget)
        if running.table is not self._table or running.owned:
            return False
        for slot in (running.written > self._writes).nonzero()[0].tolist():
            leaving = running.pods[slot] and running.table["releasing"][slot]
            if not leaving or self.victims.rank[slot]:
                return False
        # The actions before `preempt` must have nothing to offer, and the obstacle be the same.
        gang = self.gang.again(cycle, job, turn.kinds)
        return (
            not (ledger.spares or ledger.rules(job.queue).defragment)
            and not gang.could_fit(None)
            and bool(gang.beyond_capability()) == (self.obstacle.reason is Reason.QUEUE_QUOTA)
        )

    def _free_on(self, row: int) -> list[int]:
        return [column.item(row) for column in self._ledger.free.values()]


class Repeat(Attempt):
    """This attempt starts from the gangs, the ranks and the estimates of the job before."""

    unresolvable, follows_evictions = False, True

    def __init__(self, state: ClusterState, cycle: Cycle, turn: Turn, evictions: Evictions) -> None:
        self.evictions = evictions
        super().__init__(state, cycle, turn)
        self.obstacle, self.actions = evictions.obstacle, (preempt,)

    def _gang_in(self, cycle: Cycle, placers: Placers | None = None) -> Gang:
        gang = self.evictions.looking_ahead if cycle.lookahead else self.evictions.gang
        return gang.again(cycle, self.job, self.kinds)

    def victims(self, entitlement: Entitlement | None, tiers: list[Tier], late: Late) -> Victims:
        kept, gang = self.evictions.victims, self.looking_ahead
        if not self.searches and kept.serves_again(gang, entitlement, tiers, late):
            return kept
        return super().victims(entitlement, tiers, late)

    def _search(self, candidates: Candidates) -> Plan | None:
        search = self.evictions.search
        if candidates is self.evictions.victims and (plan := search.find_again()):
            self.searches[candidates] = search
            return plan
        return super()._search(candidates)
