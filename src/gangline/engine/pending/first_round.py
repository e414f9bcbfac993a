"""A new leader reclaims nothing by weight until it has tried the jobs that it inherited.

Only a job's turn shows that it can never fit, and until then it counts as demand.
"""

from collections.abc import Iterable

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.records import Job
from gangline.model.reasons import Reason

# Shares by weight are trusted this long after the last inherited job had its first turn, since it
# may take another to show that a job can never fit. Long searches may stretch that round, so it has
# a limit.
_TRUST_SECONDS, _LONGEST_SECONDS = 1.0, 30.0


class FirstRound:
    def __init__(self) -> None:
        self.shares_known_at = 0.0
        self._untried: set[Job] = set()
        self._ends_at = 0.0

    def begin(self, jobs: Iterable[Job], now: float) -> None:
        self._untried = {job for job in jobs if job.waiting_count}
        self._ends_at = now + _LONGEST_SECONDS

    def before_turn(self, job: Job, now: float) -> None:
        if now < self._ends_at and len(self._untried) > (job in self._untried):
            self.shares_known_at = now + _TRUST_SECONDS

    def after_turn(self, decision: Decision) -> None:
        """A pod is examined only once its owner has been found, or been given up on."""
        reason = decision.refusal and decision.refusal.reason
        if decision.job.grouped or reason is not Reason.GROUP_MISSING:
            self.forget(decision.job)

    def forget(self, job: Job) -> None:
        self._untried.discard(job)

    def end_early(self, now: float) -> bool:
        """No job wants a turn or a search, so waiting would teach it nothing more.

        This returns whether it had been waiting.
        """
        if self._untried or now >= self.shares_known_at:
            return False
        self.shares_known_at = now
        return True
