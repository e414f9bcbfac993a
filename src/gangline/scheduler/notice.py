"""Tells pods that they are about to be ended, so that they can save their work."""

import math
from collections.abc import Iterable

from gangline.engine import Decision, Job, PodInfo
from gangline.formats import keys, kinds, wire
from gangline.model import api
from gangline.model.api import Lane
from gangline.model.runs import Purpose
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Together, Wait, backoff

_VALID_SECONDS = 60.0  # past its time; a pod that still runs then gets a new notice before it goes
_TRIES = 5


class Notices:
    """A notice is an annotation, which a pod can read through the downward API, and an Event."""

    def __init__(self, context: Context) -> None:
        self._context, self._tasks = context, context.tasks
        self._given: dict[PodInfo, float] = {}

    def lead(self) -> None:
        for info in self._context.ledger.pods.values():
            if info.pod.ends_at and info.pod.ours and info.placed:
                self._note(info, info.pod.ends_at)

    def due(self, decision: Decision) -> float:
        """The victims go together, when the longest of their notices has run out."""
        if decision.purpose in (Purpose.GIVE_BACK, Purpose.TIME_LIMIT):
            return 0.0
        dues = {info: self._due(info) for info in decision.victims}
        first: dict[Job, float] = {}
        for info, due in dues.items():
            first[info.job] = min(due or math.inf, first.get(info.job, math.inf))
        # A pod that joins a job after its notice gets no more, or the job could stay for ever.
        for info in dues:
            told_at = first[info.job] - self._context.ledger.rules(info.job.queue).notice_seconds
            if info.started >= told_at - 1:
                dues[info] = min(dues[info], first[info.job])
        return max(dues.values(), default=0.0)

    def _due(self, info: PodInfo) -> float:
        seconds = self._context.ledger.rules(info.job.queue).notice_seconds
        if not seconds or (info.pod.terms and info.pod.terms.borrowed):
            return 0.0
        given, now = self._given.get(info, math.inf), self._tasks.now
        return min(given if given + _VALID_SECONDS > now else math.inf, math.ceil(now + seconds))

    def give(self, notices: Iterable[tuple[PodInfo, float, str]]) -> Task[None]:
        news = [each for each in notices if self._given.get(each[0]) != math.ceil(each[1])]
        yield Together([self._give(info, math.ceil(at), why) for info, at, why in news])

    def _give(self, info: PodInfo, at: float, why: str) -> Task[None]:
        self._note(info, at)
        when = wire.timestamp(at)
        self._context.pod_event(info, "EndingSoon", f"It will be ended at {when}: {why}", True)
        yield from self._annotate(info, when)

    def withdraw(self, infos: Iterable[PodInfo]) -> None:
        for info in infos:
            if info in self._given:
                self._given[info] = -math.inf
                self._tasks.signal((kinds.POD, info.pod.key))

    def _note(self, info: PodInfo, at: float) -> None:
        if info not in self._given:
            self._tasks.start(self._expire(info), Lane.OBJECT)
        self._given[info] = at

    def _expire(self, info: PodInfo) -> Task[None]:
        while info.booking and (until := self._given[info] + _VALID_SECONDS) > self._tasks.now:
            yield Wait(until, ((kinds.POD, info.pod.key),))
        del self._given[info]
        # Nothing else would take back a notice that is no longer true.
        while info.booking and not (info.pod.terminating or info in self._given):
            yield from self._annotate(info, None)
            if not info.pod.ends_at:
                return
            yield Wait(self._tasks.now + _VALID_SECONDS, ((kinds.POD, info.pod.key),))

    def _annotate(self, info: PodInfo, when: str | None) -> Task[None]:
        pod, pauses = info.pod, backoff(0.5, 5.0)
        body = {"metadata": {"uid": pod.uid, "annotations": {keys.ENDS_AT: when}}}
        for _ in range(_TRIES):
            if when is None and info in self._given:  # it has had a new notice meanwhile
                return
            reply = yield api.patch(kinds.POD.path(pod.namespace, pod.name), body)
            if reply.ok:
                self._context.store.observe(kinds.POD, reply.body)
            if not reply.transient:
                return
            yield self._tasks.sleep(next(pauses))
