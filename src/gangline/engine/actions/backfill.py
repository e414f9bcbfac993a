"""Places a gang in reserved room, if it says that it will end before the room is needed."""

import math
from collections.abc import Iterable

from gangline.engine.actions.attempt import Attempt, Decision
from gangline.engine.ledger.records import Job, PodInfo


def run(attempt: Attempt) -> Decision | None:
    if attempt.gang.satisfied:
        return None
    now, seconds = attempt.cycle.now, run_seconds(attempt.kinds)
    patient = [holder for holder in attempt.holders if ends_in_time(holder, seconds, now)]
    with attempt.without(patient):
        if patient and attempt.place():
            attempt.decision.backfilled_until = now + seconds
            return attempt.decision
    return None


def run_seconds(infos: Iterable[PodInfo]) -> float:
    return max(info.pod.run_seconds or math.inf for info in infos)


def ends_in_time(holder: Job, seconds: float, now: float) -> bool:
    """This says whether work of this length would be gone before a reservation needs its room."""
    return holder.reservation is not None and now + seconds <= holder.reservation.start < math.inf
