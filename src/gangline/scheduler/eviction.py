"""Evicts a decision's victims, through the Eviction API so that budgets hold."""

import math

from gangline.engine import Decision, Job, Moves, PodInfo, State, Windows
from gangline.formats import kinds
from gangline.formats.group_apis import api_of, subject_of
from gangline.model import api
from gangline.model.api import Lane, Reply
from gangline.model.privacy import named_for
from gangline.model.runs import Purpose
from gangline.scheduler.context import Context
from gangline.scheduler.notice import Notices
from gangline.scheduler.recent import Happened, Recent
from gangline.scheduler.tasks import Task, Together, Wait, backoff

_REPRIEVE_SECONDS = 30.0
_TRIES = 8
_LOOK_SECONDS = 1.0  # during a notice, at whether its victims are still needed


def _cause(info: PodInfo, decision: Decision) -> str:
    job, why = decision.job, decision.victims[info]
    name = named_for(info.job.namespace, job.name)
    return f": {why}" if job is info.job else f" for {name}: {why}"


class Evictor:
    """The evictor evicts a decision's victims, and reprieves those that the server refuses."""

    def __init__(self, context: Context, notices: Notices, recent: Recent) -> None:
        self._context, self._tasks, self._notices = context, context.tasks, notices
        self._recent = recent

    def start(self, decision: Decision) -> None:
        if decision.purpose is Purpose.TIME_LIMIT:
            for info in decision.victims:
                self._tasks.start(self._expire(info, decision), Lane.BIND)
        else:
            self._tasks.start(self._evict_all(decision), Lane.BIND)

    def _expire(self, info: PodInfo, decision: Decision) -> Task[None]:
        """The kubelet fails a pod that is past its deadline. No budget stops it, and logs stay."""
        context, pod, why = self._context, info.pod, decision.victims[info]
        seconds = max(int(min(self._tasks.now - pod.started, pod.deadline_seconds or math.inf)), 1)
        body = {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": seconds}}
        reply: Reply = yield api.patch(kinds.POD.path(pod.namespace, pod.name), body)
        if reply.ok:
            self._accepted(info, decision)
            context.counts["time_limits"] += 1
            context.log.info("time limit", pod=pod.key, why=why)
            context.pod_event(info, "TimeLimit", f"Ended: {why}", warning=True)
        elif reply.status != 404:
            self._refused(info, decision, reply.message or "no answer")

    def _wait_out_notice(self, decision: Decision) -> Task[bool]:
        """This returns whether the victims are to go now.

        Much may change during a notice. So a preemptor's or a window's victims stay, and the engine
        decides again. It prefers pods that have had notice, and those then go at once.
        """
        engine, job, victims = self._context.engine, decision.job, decision.victims
        due = self._notices.due(decision)  # the dry run must not use up any of it
        yield from self._notices.give([(info, due, why) for info, why in victims.items()])
        own = all(info.job is job for info in victims)
        while needed := (own or job in engine.ledger.nominations) and self._stands(decision):
            if self._tasks.now >= due or not any(info.booking for info in victims):
                break
            yield Wait(min(due, self._tasks.now + _LOOK_SECONDS))
        if needed and decision.purpose not in (Purpose.PREEMPT, Purpose.WINDOW):
            return True
        for info in victims:
            self._reprieve(info, rests=bool(decision.moves))
        if needed:
            engine.wake(job)
        else:
            self._notices.withdraw(victims)
        return False

    def _stands(self, decision: Decision) -> bool:
        upkeep = self._context.engine.upkeep
        if decision.window:
            return upkeep(Windows).stands(decision.window, self._tasks.now)
        return not decision.moves or upkeep(Moves).stands(decision)

    def _evict_all(self, decision: Decision) -> Task[None]:
        """Half a set of victims helps nobody, so all are asked about before any goes."""
        job, victims, struck = decision.job, decision.victims, set(decision.lost_holds)
        waits = self._notices.due(decision) > self._tasks.now
        self._context.counts["preemptions"] += decision.purpose is Purpose.PREEMPT and not waits
        if len(victims) > 1 or waits:
            refusals = yield Together([self._evict(e, decision, struck, True) for e in victims])
            if any(refusal is not None for refusal in refusals):
                for info, refusal in zip(victims, refusals, strict=True):
                    self._refused(info, decision, refusal)
                return
        if waits and not (yield from self._wait_out_notice(decision)):
            return
        if not self._stands(decision):
            for info in victims:
                self._reprieve(info, rests=True)
            return
        if precautions := [
            task for each in self._context.before_eviction for task in each(victims)
        ]:
            yield Together(precautions)
        taken: dict[Job, list[PodInfo]] = {}
        yield Together([self._take(info, decision, struck, taken) for info in victims])
        for victim, (first, *more) in taken.items():
            if subject := victim.group and subject_of(victim.group):
                text = f"Pod {first.pod.name} " + (f"and {len(more)} more were" if more else "was")
                self._context.event(*subject, "Evict", f"{text} evicted{_cause(first, decision)}")
        for victim in dict.fromkeys(info.job for info in victims if info.job is not job):
            if victim in struck and victim.group and not (victim.placed or victim.group.derived):
                self._tasks.start(self._mark_preempted(victim, job), Lane.STATUS)

    def _mark_preempted(self, victim: Job, job: Job) -> Task[None]:
        """This tells the group's owner why all its pods go. Like an Event, it is sent once."""
        if victim.group and (patch := (row := api_of(victim.key)).preempted_patch):
            text = f"its pods were evicted for {named_for(victim.namespace, job.name)}"
            status = patch(text, self._tasks.now)
            path = self._context.store.served(row.kind).path_of(victim.name, row.subresource)
            body = {"metadata": {"uid": victim.group.uid}, "status": status}
            yield api.patch(path, body, row.patch_type)

    def _take(
        self, info: PodInfo, decision: Decision, struck: set[Job], taken: dict[Job, list[PodInfo]]
    ) -> Task[None]:
        context, victim, job, why = self._context, info.job, decision.job, decision.victims[info]
        refusal = yield from self._evict(info, decision, struck, dry_run=False)
        if refusal is not None:
            self._refused(info, decision, refusal)
        if refusal is not None or victim not in struck:
            return
        self._accepted(info, decision)
        taken.setdefault(victim, []).append(info)
        context.counts["evictions"] += 1
        context.counts["moves"] += decision.purpose is Purpose.MOVE
        context.log.info("evicted", pod=info.pod.key, beneficiary=job.name, why=why)
        context.pod_event(info, "Evict", f"Evicted{_cause(info, decision)}", warning=True)

    def _evict(
        self, info: PodInfo, decision: Decision, struck: set[Job], dry_run: bool
    ) -> Task[str | None]:
        """None if the pod is gone or going. Else why the server refused, or nothing if the job
        no longer needs the room.
        """
        pod, job = info.pod, decision.job
        options = {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []}
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": options,
        }
        request = api.post(kinds.POD.path(pod.namespace, pod.name, "eviction"), body)

        def send_if_needed() -> Task[Reply | None]:
            # A job may start in the room of the first victims. The rest of their gang still goes.
            needed = job in self._context.ledger.nominations or (job.placed and info.job in struck)
            needed = needed or job is info.job  # it goes for no other job's sake
            if not (needed and info.booking) or info.pod.terminating:
                return None
            reply: Reply = yield request
            if not dry_run and (reply.ok or reply.status == 0):
                struck.add(info.job)
            return reply

        errors, pauses = 0, backoff(0.1, 5.0)
        # As a task of its own, it looks only when the request can go at once.
        while isinstance(reply := (yield Together([send_if_needed()]))[0], Reply):
            if reply.ok or reply.status == 404 or reply.uid_mismatch:
                return None
            errors += reply.status not in (0, 429)
            final = reply.refused_by_budget or not (reply.transient or reply.status == 409)
            if final or errors >= _TRIES:
                return reply.message or f"status {reply.status}"
            yield self._tasks.sleep(max(next(pauses), reply.retry_after))
        return "" if info.booking and not info.pod.terminating else None

    def _accepted(self, info: PodInfo, decision: Decision) -> None:
        context, why = self._context, decision.victims[info]
        self._recent.evicted(info.job, info.pod.node, self._tasks.now, decision.job, why)
        for listener in context.evicted:
            listener(info, decision, why)

    def _refused(self, info: PodInfo, decision: Decision, refusal: object) -> None:
        """With an empty refusal, the pod stays for another's sake or is no longer needed."""
        if refusal:
            context, text, now = self._context, str(refusal), self._tasks.now
            context.counts["evictions_refused"] += 1
            context.log.warning("cannot evict", pod=info.pod.key, error=text)
            self._recent.refused(Happened.EVICTION_REFUSED, info.job, now, decision.job, text)
        self._reprieve(info, rests=bool(refusal))

    def _reprieve(self, info: PodInfo, rests: bool) -> None:
        """A pod that `rests` is not chosen again at once."""
        if info.booking and info.booking.state is State.RELEASING:
            until = self._tasks.now + _REPRIEVE_SECONDS if rests else 0.0
            self._context.engine.reprieve(info, until)
