"""Runs one long search at a time, a slice at a time, taking the namespaces in turn."""

import math
from collections.abc import Callable, Collection

from greenlet import greenlet
from msgspec.structs import replace

from gangline.engine.actions import allocate, backfill
from gangline.engine.actions.attempt import Attempt, Turn
from gangline.engine.actions.removal import Plan
from gangline.engine.background.copy import Copy, Twins
from gangline.engine.background.finding import Finding
from gangline.engine.ledger.members import still_needed
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.state import ClusterState
from gangline.engine.work import Budget, Cycle, Limits, OutOfWorkError
from gangline.model.reasons import Reason

_KEEP_SECONDS = 120.0  # an idle copy is kept this long, as hard jobs come back and come together


class Searches:
    """A search is a greenlet, which the copy's meter pauses after each slice of work.

    It is the same code as on the live ledger, and as work is counted it pauses at the same points
    in every run.
    """

    def __init__(self, state: ClusterState, limits: Limits) -> None:
        self._state, self._limits = state, limits
        self._asked: dict[str, dict[Job, Turn]] = {}  # by namespace; the first has the next turn
        self._findings: dict[Job, Finding] = {}
        self._copy: Copy | None = None
        self._running: greenlet | None = None
        self._searching: Job | None = None  # None too while an abandoned search unwinds
        self._budget = Budget()
        self._now, self._idle_since = 0.0, math.inf
        self._changes = 0  # to the cluster, so far
        self.work = 0  # in all slices so far

    def __contains__(self, job: Job) -> bool:
        asked = self._asked and job in self._asked.get(job.namespace, ())
        return job is self._searching or bool(asked)

    def knows(self, job: Job) -> bool:
        return job in self._findings or (bool(self._asked or self._searching) and job in self)

    def are_busy_for(self, namespace: str) -> bool:
        job = self._searching
        return namespace in self._asked or (job is not None and job.namespace == namespace)

    def note_pods(self, infos: Collection[PodInfo]) -> None:
        self._changes += len(infos)
        if self._copy:
            self._copy.note_pods(infos)

    def note_object(self, kind: type, key: str) -> None:
        self._changes += 1
        if self._copy:
            self._copy.note_object(kind, key)

    def ask(self, turn: Turn) -> None:
        self._asked.setdefault(turn.job.namespace, {})[turn.job] = replace(turn, kinds={})

    def collect(self, job: Job) -> Finding | None:
        if finding := self._findings.pop(job, None):
            finding.outdated = finding.changes != self._changes
        return finding

    def keep(self, job: Job, finding: Finding) -> None:
        self._findings[job] = finding

    def cancel(self, job: Job) -> bool:
        """This returns whether the job had a search, or was waiting for one."""
        if not self.knows(job):
            return False
        self._findings.pop(job, None)
        if job is self._searching:
            self._searching = None
            self._budget.cancel()
        elif job in self:
            self._unask(job)
        return True

    @property
    def next_job(self) -> Job | None:
        """The next slice is for this job, and its namespace pays."""
        if self._running or not self._asked:
            return self._searching
        # A job that has run out before goes after those that may be quicker.
        return min(next(iter(self._asked.values())), key=lambda job: job.overruns)

    def chores_at(self) -> float:
        """This is when a slice for no job is due: to unwind a search, or to free the copy."""
        if self._running:
            return math.inf if self._searching else self._now
        return math.inf if self._asked else self._idle_since + _KEEP_SECONDS

    def step(self, now: float) -> Job | None:
        """This runs one slice, and returns the job whose finding is ready, if one is."""
        self._now = now
        self._running = self._running or greenlet(self._next_task())
        try:
            finding: Finding | None = self._running.switch()
        except Exception:
            self._copy = self._running = self._searching = None  # the copy is not to be trusted
            raise
        if not self._running.dead:
            return None
        job, self._running, self._searching = self._searching, None, None
        self._idle_since = now if self._copy else math.inf
        if job and finding:
            self._findings[job] = finding
        return job

    def _next_task(self) -> Callable[[], Finding | None]:
        job, copy = self.next_job, self._copy or Copy(self._state)
        self._searching, self._copy = job, copy if job else None
        turn = job and self._unask(job)
        self._budget = Budget()

        def task() -> Finding | None:
            meter, counted = copy.ledger.meter, copy.ledger.meter.work

            def count() -> None:
                nonlocal counted
                self.work += meter.work - counted
                counted, meter.pause_at = meter.work, meter.work + self._limits.slice

            def pause() -> None:
                count()
                assert self._running
                assert self._running.parent
                self._running.parent.switch()

            meter.pause = pause
            count()
            try:
                if turn:
                    return self._search(copy, turn)
                copy.clear()
                return None
            finally:
                count()
                meter.pause, meter.pause_at = None, math.inf

        return task

    def _unask(self, job: Job) -> Turn:
        """The job's namespace goes to the back."""
        asked = self._asked.pop(job.namespace)
        turn = asked.pop(job)
        if asked:
            self._asked[job.namespace] = asked
        return turn

    def _search(self, copy: Copy, turn: Turn) -> Finding | None:
        finding = self._attempt(copy, turn)
        if finding and finding.evicts and copy.behind:
            # Room that was freed meanwhile may save every eviction. The confirmation only glances
            # at that room, which is not enough for a gang that is dear to place.
            again = self._attempt(copy, replace(turn, actions=(allocate, backfill)))
            if again:
                again.work = finding.work = finding.work + again.work
                return again if again.plan else finding
        return finding

    def _attempt(self, copy: Copy, turn: Turn) -> Finding | None:
        copy.catch_up()
        job = self._searching and copy.twin(turn.job)
        if job is None:
            return None
        ledger, limit = copy.ledger, self._limits.search_after(turn.job.overruns)
        budget = self._budget = Budget(ledger.meter, limit)
        finding = Finding(work=0, changes=self._changes, need=still_needed(job))
        try:
            with ledger.trial() as trial:
                ready = ready_pods(ledger, job, job.waiting(), self._now)
                # Its group or its queue may have gone since it asked.
                if ready.refusal is None and job.queue in copy.state.queues.paths:
                    rivals = Twins(copy, turn.waiting)
                    turn = replace(turn, job=job, kinds=ready.kinds, waiting=rivals)
                    attempt = Attempt(copy.state, Cycle(self._now, budget), turn)
                    decision = attempt.run()
                    booked = {e: b for e, b in trial.booked().items() if e in ready.kinds}
                    plan = Plan((0.0, 0), attempt.cleared, booked)
                    finding.retry_at, finding.planless = decision.retry_at, attempt.planless
                    if decision.refusal:
                        finding.refusal, finding.unresolvable = (
                            attempt.refusal,
                            decision.unresolvable,
                        )
                        finding.evicts = decision.refusal.reason is Reason.PREEMPTING
                    finding.plan, finding.moves = plan if booked else None, decision.moves
        except OutOfWorkError:
            finding.ran_out = True
        # Nothing pauses from here on, so the live records are those that the next turn meets.
        if found := finding.plan:
            finding.plan = Plan(
                found.cost, copy.originals(found.removed), copy.translate(found.bookings)
            )
        finding.moves = copy.translate(finding.moves)
        finding.work = budget.spent
        ledger.commit()
        return finding
