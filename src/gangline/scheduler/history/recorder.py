"""Follows the watches, and says what happened to each job.

A pod starts when the watch shows it on a node, and not when we ask for that. So a standby records
the same as the leader, and goes on while nobody leads. Only the leader knows whom an eviction was
for.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import Decision, Job, PodInfo
from gangline.formats import kinds
from gangline.formats.group_apis import BY_KIND
from gangline.model.api import Kind
from gangline.model.history import Batch, Census, Event, JobRecord, Outcome, Run
from gangline.model.pods import Phase
from gangline.model.reasons import Reason
from gangline.model.runs import Purpose
from gangline.scheduler.context import Context
from gangline.scheduler.history.names import describe, groupless_id, job_id, storable
from gangline.scheduler.history.totals import Totals

_REASONS = frozenset(Reason)
_OBJECTS_AT_ONCE = 1000
_LONGEST_TEXT = 2000
_OUTCOMES = {Phase.SUCCEEDED: Outcome.SUCCEEDED, Phase.FAILED: Outcome.FAILED}


class _Life(Struct, eq=False, gc=False):
    """This is a job that still has objects on the API server."""

    record: JobRecord
    members: int = 0
    unfinished: int = 0
    intact: set[str] = set()  # the UIDs of the pods that run, and are not being evicted
    seen_open: bool = False
    last_end: float = 0.0
    reason: str = ""
    broken_at: float = 0.0  # since then an eviction has left it below its minimum


class _Member(Struct, eq=False, gc=False):
    """This is a pod, or a group that waits to be allowed its pods."""

    life: _Life
    job: Job
    info: PodInfo | None
    run: Run | None = None  # it is replaced and never changed, as another thread reads it
    over: bool = False
    evicted_at: float = 0.0
    evicted_by_us: bool = False


class Recorder:
    """The caller takes the records from time to time, once the first lists are in."""

    def __init__(self, context: Context, now: Callable[[], float]) -> None:
        self._context, self._ledger, self._now = context, context.ledger, now
        self.totals = Totals()
        self._lives: dict[int, _Life] = {}
        self._pods: dict[str, _Member] = {}
        self._groups: dict[str, _Member] = {}  # by the job's key
        # What is to be sent.
        self._jobs: dict[_Life, None] = {}
        self._runs: dict[_Member, None] = {}
        self._events: list[Event] = []
        self._to_repeat: list[tuple[Kind, str]] = []
        self._census: Census | None = None

    def begin(self) -> None:
        self._context.watchers.append(self._changed)
        self._context.evicted.append(self._evicted)
        self.repeat()

    def repeat(self, dropped: int = 0) -> None:
        """Send all that exists again, and then a census, since the database may lack some."""
        caches = self._context.store.caches
        self._to_repeat = [(k, key) for k in (*BY_KIND, kinds.POD) for key in caches[k].cached]
        dropped += self._census.dropped if self._census else 0
        self._census = Census(frozenset(), frozenset(), True, dropped)

    def check(self) -> None:
        """Send a census, for runs that a replica left open when it was killed."""
        self._census = self._census or Census(frozenset(), frozenset(), False)

    @property
    def behind(self) -> bool:
        """There is more to take at once."""
        return bool(self._to_repeat)

    def take(self, has_room: bool = True) -> Batch:
        """Without room it has only the news, and the repeat goes on later."""
        for _ in range(min(len(self._to_repeat), _OBJECTS_AT_ONCE) * has_room):
            kind, key = self._to_repeat.pop()
            self._changed(kind, key)
            api = BY_KIND.get(kind)
            if member := self._groups.get(key + api.suffix) if api else self._pods.get(key):
                self._jobs[member.life] = self._runs[member] = None
        now = self._now()
        for member in [each for each in self._runs if each.info and each.info.pod.claims]:
            self._measure(member, now)  # its claims' watch may have been behind its own
        jobs = [self._state_of(life, now) for life in self._jobs]
        runs = [member.run for member in self._runs if member.run]
        batch = Batch(0.0 if self.behind else now, jobs, runs, self._events)
        self._jobs, self._runs, self._events = {}, {}, []
        if self._census and not self.behind:
            pods = frozenset([m.run.uid for m in self._pods.values() if m.run and not m.over])
            ids = frozenset([key for key, life in self._lives.items() if life.unfinished])
            batch.census, self._census = replace(self._census, pods=pods, jobs=ids), None
        return batch

    def _state_of(self, life: _Life, now: float) -> JobRecord:
        if life.unfinished:
            return replace(life.record, as_of=now)
        # A job that was found finished may have lost some pods, so an eyewitness prevails.
        ended = max(life.last_end, life.record.submitted)
        return replace(life.record, ended=ended, as_of=now if life.seen_open else ended)

    # Changes

    def _changed(self, kind: Kind, key: str) -> None:
        if kind is kinds.POD:
            self._pod_changed(key)
        elif kind in BY_KIND:
            self._group_changed(kind, key)

    def _pod_changed(self, key: str) -> None:
        cached, member = self._context.store.cached(kinds.POD, key), self._pods.get(key)
        info = self._ledger.pods.get(cached.uid) if cached else None
        if member and member.info is not info:
            self._end(member)
            self._leave(self._pods.pop(key))
            member = None
        if not (cached and info and info.pod.ours) or (member and member.over):
            return
        pod, job, said = info.pod, info.job, cached.observed
        if member is None and not pod.node:
            # Most pods are bound before they get a reason. One with no group has no job yet.
            adrift = pod.refusal and pod.refusal.reason is Reason.GROUP_MISSING
            if (
                not (said and said.reason)
                or adrift
                or pod.finished
                or (job.grouped and not job.group)
            ):
                return
        if member is None:
            member = self._pods[key] = self._join(job, info)
        elif (job is not member.job and not member.run) or (
            member.life.record.id < 0 and job.group
        ):
            self._move(member, job, info)
        if pod.node:
            self._follow_run(member, info)
        elif said and said.reason:
            reason = said.cause if said.cause in _REASONS else said.reason
            self._waits(member, reason, said.message, cached.version)
        if pod.finished:
            self._end(member)

    def _group_changed(self, kind: Kind, key: str) -> None:
        """A Volcano Job has no pods until its group is admitted, so the group gives the reason."""
        cached, key = self._context.store.cached(kind, key), key + BY_KIND[kind].suffix
        job = self._ledger.jobs.get(key)
        if cached is None:
            self._drop_group(key)
        if not (cached and job and job.group):
            return
        if job.pods and groupless_id(job) in self._lives:
            for info in list(job.pods.values()):
                self._pod_changed(info.pod.key)
        said = cached.observed
        if said and said.phase == "Pending" and not job.pods:
            for _, cause, message in said.conditions:
                if cause in _REASONS:
                    member = self._groups[key] = self._groups.get(key) or self._join(job, None)
                    self._waits(member, cause, message, cached.version)

    def _evicted(self, info: PodInfo, decision: Decision, why: str) -> None:
        pod, member, now = info.pod, self._pods.get(info.pod.key), self._now()
        if pod.placeholder:
            return
        member = member if member and member.info is info else None
        event = Event(
            job=member.life.record.id if member else job_id(info.job),
            key=pod.uid,
            at=now,
            reason=decision.purpose.value,
            message=storable(why, _LONGEST_TEXT),
            pod=pod.name,
            beneficiary="" if decision.job is info.job else storable(decision.job.name),
        )
        self._events.append(event)
        if member and decision.purpose is not Purpose.TIME_LIMIT:
            member.evicted_by_us = True
            self._note_eviction(member, now)

    # Jobs

    def _life_of(self, job: Job, info: PodInfo | None) -> _Life:
        key = job_id(job)
        return self._lives.get(key) or self._lives.setdefault(key, _Life(describe(job, info)))

    def _join(self, job: Job, info: PodInfo | None) -> _Member:
        life = self._life_of(job, info)
        life.members += 1
        life.unfinished += 1
        life.seen_open |= not (info and info.pod.finished)
        if life.unfinished == 1:
            self._jobs[life] = None
        if self._groups and info:
            self._drop_group(job.key)
        return _Member(life, job, info)

    def _drop_group(self, key: str) -> None:
        if member := self._groups.pop(key, None):
            self._end(member)
            self._leave(member)

    def _move(self, member: _Member, job: Job, info: PodInfo) -> None:
        """A waiting pod has changed groups, or a bound one's group has only now been seen."""
        old = _Member(member.life, member.job, None)
        member.life, member.job = self._join(job, info).life, job
        self._end(old)
        self._leave(old)
        if member.run:
            member.run, self._runs[member] = replace(member.run, job=member.life.record.id), None

    def _leave(self, member: _Member) -> None:
        member.life.members -= 1
        if not member.life.members:
            del self._lives[member.life.record.id]

    def _refresh(self, member: _Member) -> None:
        """A job can be moved to another queue while it waits."""
        life, job, info = member.life, member.job, member.info
        stated = max(life.record.stated_seconds, info.stated_seconds if info else 0.0)
        old = life.record.queue, life.record.priority, life.record.stated_seconds
        if job.queue and (job.queue, job.priority, stated) != old:
            queue, self._jobs[life] = storable(job.queue), None
            life.record = replace(
                life.record, queue=queue, priority=job.priority, stated_seconds=stated
            )

    def _waits(self, member: _Member, reason: str, message: str, version: int) -> None:
        life = member.life
        if reason != life.reason:
            self._refresh(member)
            life.reason = reason
            text = storable(message.removeprefix(f"{reason}: "), _LONGEST_TEXT)
            job, at = life.record.id, self._now()
            event = Event(job=job, key=str(version), at=at, reason=storable(reason), message=text)
            self._events.append(event)

    # Runs

    def _follow_run(self, member: _Member, info: PodInfo) -> None:
        pod, life, now = info.pod, member.life, self._now()
        if member.run is None:
            self._refresh(member)
            life.reason = ""
            life.intact.add(pod.uid)
            if life.broken_at and len(life.intact) >= member.job.minimum:
                life.broken_at = 0.0
            member.run = Run(
                uid=pod.uid,
                job=life.record.id,
                pod=pod.name,
                node=pod.node,
                queue=storable(pod.terms.queue) if pod.terms else life.record.queue,
                namespace=pod.namespace,
                started=_seen(pod.started or pod.created, now),
                estimated=pod.finished,  # until its containers say when they ended
            )
            self._runs[member] = None
            self._measure(member, now)
        elif pod.claims or pod.grants:
            self._measure(member, now)
        if pod.disrupted or member.evicted_by_us:
            self._note_eviction(member, now)
        elif member.evicted_at:  # the condition is taken back if the eviction does not follow
            member.evicted_at = life.broken_at = 0.0
            life.intact.add(pod.uid)

    def _measure(self, member: _Member, now: float) -> None:
        if not (member.run and member.info) or member.over:
            return
        held = self._context.engine.inventory.held_by(member.info)
        if held.gpus > member.run.gpus:
            self.totals.count(member.run, -1, now)
            member.run = replace(
                member.run,
                gpus=held.gpus,
                model=storable(held.model),
                devices=storable(",".join(held.devices), _LONGEST_TEXT),
                claims=storable(",".join(sorted(held.claims))) or None,
                claimed_gpus=held.claimed_gpus,
            )
            self.totals.count(member.run, 1, now)
            self._runs[member] = None

    def _note_eviction(self, member: _Member, now: float) -> None:
        life, member.evicted_at = member.life, member.evicted_at or now
        life.intact.discard(member.run.uid if member.run else "")
        if len(life.intact) < member.job.minimum > 1 and not life.broken_at:
            life.broken_at = now

    def _end(self, member: _Member) -> None:
        if member.over:
            return
        life, now = member.life, self._now()
        if member.run and member.info:
            found_finished = member.run.estimated
            life.intact.discard(member.run.uid)
            member.run, self._runs[member] = _ended(member, member.run, member.info, now), None
            # What had ended before this process began was counted by the last one.
            counted = replace(member.run, lost_from=None) if found_finished else member.run
            self.totals.count(counted, -1, now)
        member.over = True
        life.last_end = max(life.last_end, (member.run and member.run.ended) or now)
        life.unfinished -= 1
        if not life.unfinished:
            self._jobs[life], life.reason = None, ""


def _seen(stamp: float, now: float) -> float:
    """An object's times are cut to the second. Ours is exact, unless the watch was late.

    What is seen just after the stamp's second most likely happened at its very end.
    """
    if not stamp:
        return now
    return stamp + 0.5 if now > stamp + 1.5 else min(now, stamp + 1)


def _ended(member: _Member, run: Run, info: PodInfo, now: float) -> Run:
    pod = info.pod
    stamped = pod.ended + 1 >= run.started  # a kubelet writes 1970 for a container that it lost
    estimated = run.estimated and not stamped
    ended = _seen(pod.ended, now) if stamped else run.started if estimated else now
    ended = max(ended, run.started)
    outcome = Outcome.EVICTED if member.evicted_at else _OUTCOMES.get(pod.phase, Outcome.DELETED)
    if outcome is not Outcome.EVICTED and pod.terminating:
        outcome = Outcome.DELETED  # the kubelet gives a deleted pod a last phase by its exit code
    # The rest of a gang loses its work too, if it is taken down for want of the evicted member.
    stopped = member.evicted_at or (
        member.life.broken_at if outcome is not Outcome.SUCCEEDED else 0
    )
    lost_from = None
    if stopped >= run.started:
        ran, interval = min(stopped, ended) - run.started, info.options.checkpoint_seconds
        lost_from = run.started + (ran - ran % interval if interval else 0.0)
        if pod.checkpointed:
            lost_from = min(max(pod.checkpointed, run.started), ended)
    reason = storable(pod.disrupted)
    return replace(
        run,
        ended=ended,
        estimated=estimated,
        outcome=outcome.value,
        reason=reason,
        lost_from=lost_from,
    )
