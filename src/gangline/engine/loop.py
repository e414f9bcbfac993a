"""Chooses what the engine does next: a job's turn, or a slice of a long search."""

import math
from itertools import islice

from gangline.engine.actions.decision import Decision
from gangline.engine.background.dispatch import Dispatcher, searched
from gangline.engine.cycle import Turns
from gangline.engine.ledger.records import Job
from gangline.engine.pending import order, seniority
from gangline.engine.pending.earned import turn_until
from gangline.engine.pending.fairness import Fairness
from gangline.engine.pending.pacing import Pacing
from gangline.engine.pending.queue import PendingQueue
from gangline.engine.pending.requeue import Requeuer
from gangline.engine.plugins import custom
from gangline.engine.state import ClusterState
from gangline.engine.work import MILLISECOND, Limits
from gangline.model.holds import Hold
from gangline.model.reasons import ClusterEvent, Reason, Refusal

_SET_ASIDE_SECONDS = 60.0
_LINE_UP_BATCH = 4000  # jobs
# Ordinary work is not charged to a namespace: this much of a turn, and this much for each pod
# that it starts or evicts.
_FREE_WORK, _FREE_FOR_A_POD = 2 * MILLISECOND, 300
# But every refusal is charged to a namespace that has this many jobs in line, while others wait.
_CROWD = 200


class Loop:
    """A bug met for one job sets that job aside, and is raised for the caller to log."""

    def __init__(
        self, state: ClusterState, pending: PendingQueue, requeuer: Requeuer, limits: Limits | None
    ) -> None:
        self._state, self._ledger, self._limits = state, state.ledger, limits
        self._pending, self._requeuer = pending, requeuer
        dispatcher = Dispatcher(state, limits)
        self.searches, self._batch = dispatcher.searches, dispatcher.batch
        self.turns = Turns(state, pending, requeuer, dispatcher)
        self._pacing = Pacing()
        self._fairness = Fairness(state, pending, requeuer)
        self._lining_up: Job | None = None  # the next of the jobs that one batch left over
        self._factor = 0.0  # for small clusters, as of when the waiting jobs went in line
        self._sliced_at = 0  # the ledger's work when the last slice ran

    def next_alarm(self) -> float:
        """This is when work that is held back may go on."""
        namespaces = [*self._pending.deferred]
        if job := self.searches.next_job:
            namespaces.append(job.namespace)
        free_at = min(map(self._pacing.free_at, namespaces), default=math.inf)
        return min(free_at, self.searches.chores_at(), self._fairness.next_alarm())

    def step(self, now: float) -> Decision | None:
        self._fairness.review(now)
        self._line_up(now)
        if self._lining_up:  # no turn yet, as a more urgent job may be to come
            return Decision(self._lining_up, waits=True)
        unsure = self._requeuer.offer(now, self._limits.slice if self._limits else math.inf)
        if unsure and not self._pending.lines:
            return Decision(unsure, waits=True)
        pending, free_at, searching = self._pending, self._pacing.free_at, self.searches.next_job
        namespace = next((name for name in pending.deferred if free_at(name) <= now), None)
        busy = namespace is not None or pending.lines
        # Under a backlog of turns, the searches still get half of the work.
        if self._limits and not (busy and self._since_slice < self._limits.slice):
            if searching and free_at(searching.namespace) <= now:
                return self._slice(searching, now)
            if self.searches.chores_at() <= now:
                self._sliced_at = self._ledger.meter.work
                self.searches.step(now)
        if busy:
            return self._turn(namespace, now)
        if not (searching or pending.deferred) and self.turns.first_round.end_early(now):
            self._requeuer.add(ClusterEvent.ALL_TRIED)
            return self.step(now)
        self._batch.end()
        return None

    @property
    def _since_slice(self) -> int:
        return self._ledger.meter.work - self._sliced_at

    def _slice(self, job: Job, now: float) -> Decision:
        before, self._sliced_at = self.searches.work, self._ledger.meter.work
        try:
            if self.searches.step(now):
                self._pending.stale[job] = None
                self._requeuer.add(searched(job))
        except Exception as error:
            self._requeuer.add(searched(job))
            self._set_aside(job, error, now)
            raise
        self._pacing.charge(job.namespace, self.searches.work - before, now)
        return Decision(job, waits=True)

    def _turn(self, namespace: str | None, now: float) -> Decision:
        pending, meter, job = self._pending, self._ledger.meter, None
        before = meter.work
        try:
            if namespace is not None:
                job = pending.pop_deferred(namespace)
            else:
                job = pending.pop(self._fairness.next_line())
                if self._pacing.free_at(job.namespace) > now:
                    self.turns.defer(job)
                    return Decision(job, waits=True)
            pending.changed[job] = None
            with self._ledger.trial() as trial:
                decision = self.turns.take(job, now)
                if decision.placed:
                    decision.turn_until = turn_until(self._state, pending, decision, now)
                trial.keep()
        except Exception as error:
            # If not even a job could be picked, one must still leave, or this would never end.
            self._set_aside(job or pending.pop(min(pending.lines)), error, now)
            raise
        free = _FREE_WORK + _FREE_FOR_A_POD * (len(decision.placed) + len(decision.victims))
        in_line = pending.in_line
        if decision.refusal and len(in_line) > 1 and in_line.get(job.namespace, 0) >= _CROWD:
            free = _FREE_FOR_A_POD * len(decision.victims)
        if self._limits and meter.work - before > free:
            self._pacing.charge(job.namespace, meter.work - before - free, now)
        return decision

    def _set_aside(self, job: Job, error: Exception, now: float) -> None:
        error.add_note(f"while deciding about {job.name}")
        self.turns.retire(job)
        for info in list(self._ledger.nominations.get(job, ())):
            self._ledger.assign(info, None)
        self._state.forget_queues()
        text = f"deciding about this job failed ({type(error).__name__}); see the log"
        job.refusal = Refusal(Reason.INTERNAL_ERROR, text)
        self._pending.changed[job] = None
        self._pending.set_alarm(job, now + _SET_ASIDE_SECONDS)

    def _note_cluster_size(self, now: float) -> None:
        """How long a job is passed depends on the cluster's size, but only in a small cluster."""
        self._state.resized, factor = False, seniority.small_cluster_factor(self._state)
        if factor != self._factor:
            self._factor = factor
            for job in self._pending.places:
                if seniority.seniority(self._state, job, now) != job.seniority:
                    self._pending.stale[job] = None

    def _line_up(self, now: float) -> None:
        pending = self._pending
        self._fairness.sort_namespaces()
        self._requeuer.deliver(now)
        pending.stale.update(dict.fromkeys(pending.due(now)))
        self._lining_up = None
        if self._state.resized and (pending.places or pending.stale):
            self._note_cluster_size(now)
        if not pending.stale:
            return
        stale, pending.stale, holds = iter(pending.stale), {}, self._ledger.all(Hold)
        for job in islice(stale, _LINE_UP_BATCH if self._limits else None):
            try:
                if job.waiting_count or (job.group and not job.admitted):
                    job.hold = holds.get(job.identity) if holds else None
                    job.seniority = seniority.seniority(self._state, job, now)
                    job.ranks = custom.ranks(self._ledger, job, now)
                    line, place = order.place_in_line(self._state, job)
                    pending.enqueue(job, line, self._fairness.with_position(job, line, place))
                else:
                    self.turns.retire(job)
            except Exception as error:
                pending.stale.update(dict.fromkeys(stale))  # those that were still to come
                self._set_aside(job, error, now)
                raise
        if rest := dict.fromkeys(stale):
            self._lining_up, pending.stale = next(iter(rest)), rest | pending.stale
        else:
            self._fairness.sort_namespaces()
        self._requeuer.deliver(now)
