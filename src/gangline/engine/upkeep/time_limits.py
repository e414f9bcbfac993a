"""Gives notice to the pods that near their queue's time limit, and then ends them."""

import math

from gangline.engine.actions.attempt import Decision
from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.state import ClusterState
from gangline.engine.upkeep.held_room import HeldRoom
from gangline.engine.upkeep.interface import Door, Upkeep
from gangline.model.containers import Timers
from gangline.model.groups import Queue
from gangline.model.holds import Hold, HoldReason
from gangline.model.pods import Pod
from gangline.model.policy import Policy
from gangline.model.runs import Purpose
from gangline.model.wording import span

NOTICE_SECONDS = 300.0  # in a queue that sets no notice of its own
_AGAIN_SECONDS = 30.0  # if its pods are not bound yet, or could not be ended


class TimeLimits(Upkeep):
    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._due = Timers[str]()  # by job
        self._told: dict[str, float] = {}  # the end that each job has had notice of
        self._look_at_all = True

    def object_changed(self, kind: type, key: str) -> None:
        self._look_at_all |= kind is Queue or kind is Policy

    def decided(self, decision: Decision, now: float) -> None:
        if decision.placed and self.ledger.rules(decision.job.queue).time_limit(math.inf):
            self._due.set(decision.job.key, now)

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        if info.job.placed == info.placed:
            self._due.cancel(info.job.key)
            self._told.pop(info.job.key, None)

    def next_alarm(self) -> float:
        return self._due.earliest()

    def review(self, now: float) -> Decision | None:
        if self._look_at_all:
            self._look_at_all = False
            for job in self.ledger.jobs.values() if self.ledger.rules.in_use else ():
                if job.placed and self.ledger.rules(job.queue).time_limit(math.inf):
                    self._due.set(job.key, now)
        while self._due.earliest() <= now:
            due = self.ledger.jobs.get(self._due.pop())
            if due and (decision := self._look_at(due, now)):
                return decision
        return None

    def _look_at(self, job: Job, now: float) -> Decision | None:
        rules = self.ledger.rules
        limits = {
            e: limit for e in job.pods.values() if e.placed and (limit := rules.time_limit(e))
        }
        ends = {e: e.began + limit for e, limit in limits.items() if not e.pod.placeholder}
        if not ends:
            return None
        first = min(ends, key=ends.__getitem__)
        end, why = ends[first], f"it reaches its time limit of {span(limits[first])}"
        notice = rules(job.queue).notice_seconds or NOTICE_SECONDS
        if now < end - notice:
            self._due.set(job.key, end - notice)
            return None
        going = _with_the_rest(job, [info for info, at in ends.items() if at <= max(end, now)])
        if not all(info.pod.node for info in going):
            self._due.set(job.key, now + 1)
            return None
        if now < end:
            self._due.set(job.key, end)
            if self._told.get(job.key) == end:
                return None
            self._told[job.key] = end
            return Decision(job, waits=True, notices=dict.fromkeys(going, (end, why)))
        self._due.set(job.key, now + _AGAIN_SECONDS)
        for info in going:
            self.ledger.restate(info, State.RELEASING)
        if job.grouped and not job.placed and first.pod.replaceable:
            self._send_to_the_back(job, now)
        return Decision(job, victims=dict.fromkeys(going, why), purpose=Purpose.TIME_LIMIT)

    def _send_to_the_back(self, job: Job, now: float) -> None:
        """A group that is as old as its run would start again ahead of all that wait."""
        reason, room = HoldReason.TIME_LIMIT, self.door.upkeep(HeldRoom)
        room.drop(job.identity)
        room.keep(
            Hold(key=job.identity, reason=reason, job=job.name, queue=job.queue, since=now), (), now
        )


def _with_the_rest(job: Job, going: list[PodInfo]) -> list[PodInfo]:
    """What would be left of a gang goes too, if it is too little to work."""
    gone = set(going)
    if job.grouped and lack(job, [info for info in counted(job) if info not in gone]):
        return [info for info in job.pods.values() if info.placed and not info.pod.placeholder]
    return going
