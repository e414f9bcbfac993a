"""Keeps past use in the cluster, for the next leader and for snapshots."""

import math

from gangline.formats import kinds
from gangline.formats.past_use import spec_of
from gangline.model.past_use import RECORD_NAME
from gangline.scheduler.context import Context
from gangline.scheduler.records import Records

_PAUSE_SECONDS = 300.0
_WRITES_PER_HALF_LIFE = 20  # at the least, while pods come and go
_STEADY_PAUSES = 12


class UsageWriter:
    """It writes seldom, as the next leader adds what the pods that still run have used since."""

    def __init__(self, context: Context) -> None:
        self._engine = context.engine
        self._records = Records(context, kinds.USAGE_RECORD, "a restart will forget past use")
        self._written_at = -math.inf
        self._changes = 0  # as many as the engine had counted by then

    def next_alarm(self) -> float:
        past = self._engine.past_use
        pause = min(_PAUSE_SECONDS, past.half_life / _WRITES_PER_HALF_LIFE)
        if self._written_at == -math.inf or not past.half_life:
            return math.inf
        if past.changes != self._changes:
            return self._written_at + pause
        return self._written_at + _STEADY_PAUSES * pause if past.holdings.pods else math.inf

    def step(self, now: float) -> None:
        """The engine has just been asked for a decision, so its averages are up to date."""
        past = self._engine.past_use
        if not past.half_life:
            self._records.put(RECORD_NAME, None)
        elif self._written_at == -math.inf:  # it has nothing to add to the record yet
            self._written_at = now
        elif now >= self.next_alarm():
            self._written_at, self._changes = now, past.changes
            self._records.put(RECORD_NAME, spec_of(past.record(now)))
