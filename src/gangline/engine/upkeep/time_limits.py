"""Gives notice to the pods that near their queue's time limit, and then ends them."""

import math
from bisect import bisect_left

from msgspec import Struct

from gangline.engine.actions.decision import Decision
from gangline.engine.ledger.members import counted, lack
from gangline.engine.ledger.records import Job, PodInfo, State
from gangline.engine.ledger.rules import RuleChanges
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
_PODS_AT_ONCE = 2000  # a new leader times every running job, and must stay responsive


class _Notice(Struct, frozen=True, gc=False):
    limit: float  # when the pod reaches its limit
    end: float  # the same, or later if that had passed before the pod could be told


class TimeLimits(Upkeep):
    def __init__(self, state: ClusterState, door: Door) -> None:
        super().__init__(state, door)
        self._due = Timers[str]()  # by job
        self._told: dict[str, dict[str, _Notice]] = {}  # by job and pod UID
        self._look_at_all, self._changes = True, RuleChanges()

    def object_changed(self, kind: type, key: str) -> None:
        self._look_at_all |= kind is Queue or kind is Policy

    def decided(self, decision: Decision, now: float) -> None:
        if not decision.placed:
            return
        job, rules = decision.job, self.ledger.rules(decision.job.queue)
        limited = rules.time_limit(math.inf)
        if (limited or rules.min_run_seconds) and not decision.began:
            decision.began = self._start_of_run(job, decision.placed, now)
        if limited:
            limit = min(self.ledger.rules.time_limit(info) or math.inf for info in decision.placed)
            self._due.set(job.key, (decision.began or now) + limit - self._notice(job))

    def _start_of_run(self, job: Job, joining: list[PodInfo], now: float) -> float:
        """A gang has first call on room for a lost member, so that must not renew its time."""
        if not (job.started and 0 < job.placed - len(joining) < job.minimum):
            return 0.0
        running = (e for e in job.pods.values() if e.placed and e.pod.node)
        return min(now, min(map(self.ledger.rules.carried_start, running), default=0.0))

    def _notice(self, job: Job) -> float:
        return self.ledger.rules(job.queue).notice_seconds or NOTICE_SECONDS

    def pod_ending(self, info: PodInfo, last: Pod) -> None:
        if self._told:
            self._untell(info)
        if info.job.placed == info.placed:
            self._due.cancel(info.job.key)

    def pod_reprieved(self, info: PodInfo) -> None:
        """A victim is not timed, and the end of its eviction takes any notice with it."""
        if self.ledger.rules.time_limit(info):
            if not info.retry_at:
                self._untell(info)
            self._due.set(info.job.key, info.retry_at)

    def _untell(self, info: PodInfo) -> None:
        told = self._told.get(info.job.key, {})
        if told.pop(info.pod.uid, None) and not told:
            del self._told[info.job.key]

    def next_alarm(self) -> float:
        return self._due.earliest()

    def review(self, now: float) -> Decision | None:
        jobs, rules, pods = self.ledger.jobs, self.ledger.rules, 0
        if self._look_at_all:
            self._look_at_all = False
            changed = self._changes.since_last(rules, self.ledger.accounts if rules.in_use else ())
            limited = {name for name in changed if rules(name).time_limit(math.inf)}
            timed = (key for key, job in jobs.items() if job.placed and job.queue in limited)
            for key in (*self._told, *(timed if limited else ())):
                self._due.set(key, now)
        while self._due.earliest() <= now:
            if job := jobs.get(self._due.pop()):
                if decision := self._look_at(job, now):
                    return decision
                if (pods := pods + len(job.pods)) >= _PODS_AT_ONCE:
                    return Decision(job, waits=True)
        return None

    def _look_at(self, job: Job, now: float) -> Decision | None:
        rules, notice = self.ledger.rules, self._notice(job)
        members = [e for e in job.pods.values() if e.placed and not e.pod.placeholder]
        limits = {e: limit for e in members if (limit := rules.time_limit(e))}
        if not (limits and rules.are_known(job.queue)):
            return self._spare(job, members)
        ends = _together(job, members, {e: _end(e, limit, now) for e, limit in limits.items()})
        why = f"it reaches its time limit of {span(limits[min(limits, key=ends.__getitem__)])}"
        if spared := self._spare(job, [e for e in members if now < ends.get(e, math.inf) - notice]):
            self._due.set(job.key, now)
            return spared
        news, going = {}, []
        # A pod that joins a gang after its notice gets no more, or the gang could stay for ever.
        promised = {each.limit: each.end for each in self._told.get(job.key, {}).values()}
        for info, at in ends.items():
            told = self._told.get(job.key, {}).get(info.pod.uid)
            if now < at - notice or not info.pod.node:
                self._due.set(job.key, max(at - notice, now + (not info.pod.node)))
                continue
            if told is None or (told.limit != at and now < max(at, told.limit)):
                # The last leader may have told it. If nobody has, it is not ended unawares.
                given = (told is None and info.pod.ends_at) or math.inf
                end = promised.get(at, at if now < at else max(at, min(given, now + notice)))
                told = self._told.setdefault(job.key, {})[info.pod.uid] = _Notice(at, end)
                news[info] = end, why
            if now < told.end:
                self._due.set(job.key, told.end)
            else:
                going.append(info)
        if news := {info: each for info, each in news.items() if now < each[0]}:
            self._due.set(job.key, now if going else math.inf)
            return Decision(job, waits=True, notices=news)
        if not going:
            return None
        self._due.set(job.key, now + _AGAIN_SECONDS)
        for info in going:
            self.ledger.restate(info, State.RELEASING)
        if job.grouped and not job.placed and going[0].pod.replaceable:
            self._send_to_the_back(job, now)
        return Decision(job, victims=dict.fromkeys(going, why), purpose=Purpose.TIME_LIMIT)

    def _spare(self, job: Job, infos: list[PodInfo]) -> Decision | None:
        """An admin has raised or lifted their limit, so any notice is withdrawn."""
        told = self._told.get(job.key, {})
        spared = [info for info in infos if info.pod.uid in told]
        for info in spared:
            self._untell(info)
        return Decision(job, waits=True, withdrawn=spared) if spared else None

    def _send_to_the_back(self, job: Job, now: float) -> None:
        """A group that is as old as its run would start again ahead of all that wait."""
        reason, room = HoldReason.TIME_LIMIT, self.door.upkeep(HeldRoom)
        room.drop(job.identity)
        room.keep(
            Hold(key=job.identity, reason=reason, job=job.name, queue=job.queue, since=now), (), now
        )


def _end(info: PodInfo, limit: float, now: float) -> float:
    """A pod whose Binding is still held up at its limit has not run, and must not end its gang."""
    end = info.began + limit
    return end if info.pod.node or now < end else now + limit


def _together(job: Job, members: list[PodInfo], ends: dict[PodInfo, float]) -> dict[PodInfo, float]:
    """What would be left of a gang goes too, once it is too little to work."""
    times = sorted(set(ends.values()))

    def breaks(at: float) -> bool:
        return bool(lack(job, [info for info in counted(job) if ends.get(info, math.inf) > at]))

    if not job.grouped or (index := bisect_left(times, True, key=breaks)) == len(times):
        return ends
    return {info: min(ends.get(info, math.inf), times[index]) for info in members}
