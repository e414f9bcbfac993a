"""Keeps statuses true: a dirty set, written on change, one write per object at a time."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from itertools import islice

from gangline.engine import Job, PodInfo
from gangline.formats import keys, kinds, pods, wire
from gangline.formats.group_apis import BY_KIND, api_of
from gangline.formats.versions import downgraded
from gangline.model import api, quantity
from gangline.model.api import Json, Kind, Lane, Reply, Request
from gangline.model.groups import GroupStatus, Queue
from gangline.model.nodes import HyperNode
from gangline.model.reasons import Refusal
from gangline.scheduler.context import Context
from gangline.scheduler.status import reports
from gangline.scheduler.status.owner_events import OwnerEvents
from gangline.scheduler.store import Cached
from gangline.scheduler.tasks import Task, backoff

# A pod's reason is written only once it has stood this long. Most pods are bound sooner.
_SETTLE_SECONDS = 0.5
_OWNER_SETTLE_SECONDS = 2.0  # an operator takes a moment to create a gang's pods
_GAP_SECONDS = 1.0  # between two writes to one object
_GAP_SECONDS_PER_POD = 0.01
_PLACES_SECONDS = 5.0
_MOVES_AT_ONCE, _MOVES_SECONDS = 20, 2.0  # groups whose place has changed, and the pause after them
_BACKLOG_SECONDS_PER_POD = 0.0005  # so that counting takes a few percent of the time at most
_BATCH, _BATCH_SECONDS = 2000, 0.001  # pods, and the pause that lets other work in

Sync = Callable[[], Task[bool]]  # returns False to be run again later


class StatusWriter:
    """The writer patches the status of pods, PodGroups, Queues and HyperNodes."""

    def __init__(self, context: Context) -> None:
        self._context, self._engine, self._tasks = context, context.engine, context.tasks
        self._store, self._ledger = context.store, context.ledger
        self._again: dict[Hashable, bool] = {}  # for each subject with a task
        self._places: dict[Job, int] = {}
        self._moved: dict[Job, None] = {}  # their groups have yet to be told their new places
        self._backlog: dict[PodInfo, Refusal | None] = {}
        self._put_off: set[Job] = set()
        self._queues: dict[str, object] = {}  # what each held and said at the last look
        self._deferred = self._busy = False
        self._looked_at = -math.inf
        self._owner_events = OwnerEvents(context)

    def job_changed(self, job: Job) -> None:
        if job.placed:
            self._owner_events.warn_of_start(job)
        if job.group and not job.group.derived:
            self._mark(job, partial(self._sync_group, job))
        elif job.group and job.refusal:
            self._mark(job, partial(self._owner_events.sync, job), _OWNER_SETTLE_SECONDS)
        if job in self._engine.places or job.refusal:
            self._mark((job, "pods"), partial(self._sync_pods, job), _SETTLE_SECONDS)
        if self._backlog or (job in self._engine.places and reports.is_limited(self._engine, job)):
            self._mark("backlog", self._sync_backlog, _SETTLE_SECONDS / 2)
        if job in self._places or (job.group and job.refusal):
            self._mark("places", self._sync_places, _SETTLE_SECONDS / 2, _PLACES_SECONDS)

    def pod_changed(self, info: PodInfo) -> None:
        self._mark(info, partial(self._sync_pod, info))

    def object_changed(self, kind: Kind, key: str) -> None:
        cached = self._store.cached(kind, key) if kind is kinds.POD else None
        # A write that got no answer may land when what it says is no longer true.
        if cached and cached.observed and cached.observed.reason:
            info = self._ledger.pods[cached.uid]
            report = self._report(info)
            if report and report.cause != cached.observed.cause:
                self._mark(info, partial(self._sync_pod, info), _SETTLE_SECONDS)
            elif report not in (None, cached.observed):
                # A growing gang's message changes with each pod, so it goes at the job's pace.
                self._mark((info.job, "pods"), partial(self._sync_pods, info.job), _SETTLE_SECONDS)
        if kind is kinds.QUEUE or (self._backlog and kind is kinds.POD):
            self._mark("backlog", self._sync_backlog, _SETTLE_SECONDS / 2)
        if (kind is kinds.POD or kind is kinds.QUEUE) and self._ledger.all(Queue):
            self._mark(Queue, self._sync_queues)
        elif (kind is kinds.NODE or kind is kinds.HYPERNODE) and self._ledger.all(HyperNode):
            self._mark(HyperNode, self._sync_hypernodes)
        elif kind in BY_KIND and (job := self._ledger.jobs.get(key + BY_KIND[kind].suffix)):
            self.job_changed(job)
        if self._places and self._store.cached(kind, key) is None:  # those behind it move up
            self._mark("places", self._sync_places, _SETTLE_SECONDS / 2, _PLACES_SECONDS)

    def _mark(
        self, subject: Hashable, sync: Sync, delay: float = 0.0, gap: float = _GAP_SECONDS
    ) -> None:
        if subject not in self._again:
            self._tasks.start(self._keep(subject, sync, gap), Lane.STATUS, delay)
        self._again[subject] = True

    def _keep(self, subject: Hashable, sync: Sync, gap: float) -> Task[None]:
        pauses = backoff(gap, 60.0)
        try:
            self._again[subject] = False
            done = yield from sync()
            yield self._tasks.sleep(gap if done else next(pauses))
            while not done:
                done = yield from sync()
                yield self._tasks.sleep(gap if done else next(pauses))
        finally:
            again = self._again.pop(subject)
        if again:  # through the lane again, so that its next write is worked out when it can go
            self._mark(subject, sync, 0.0, gap)

    def _write(self, kind: Kind, request: Request) -> Task[bool]:
        reply: Reply = yield request
        if reply.ok:
            self._store.observe(kind, reply.body)
        elif not (reply.transient or reply.status in (404, 409)):
            self._context.log.warning("cannot write status", path=request.path, error=reply.message)
        return reply.ok

    def _beside_incumbent(self, busy: bool) -> bool:
        """Whether a Volcano shares the cluster, as its pods show. Queues, HyperNodes and groups
        with no pods name no scheduler, so their status is then left to it.
        """
        every = (info.pod for info in self._ledger.pods.values())
        found = bool(self._ledger.foreign) and any(
            pod.incumbent and not (busy and pod.finished) for pod in every
        )
        if found and not self._deferred:
            self._deferred = True
            self._context.log.warning(
                "another scheduler has pods in PodGroups, so queues' status and groups with no "
                "pods are left to it; if it has been stopped, add its --scheduler-name"
            )
        return found

    # Pods

    def _report(self, info: PodInfo) -> pods.Observed | None:
        return reports.pod_report(self._engine, info, self._backlog)

    def _sync_backlog(self) -> Task[bool]:
        """This finds the pods that would wait for quota even if they had nodes."""
        engine, old, new = self._engine, self._backlog, dict[PodInfo, Refusal | None]()
        limited = reports.limited_queues(engine)
        jobs = [job for job in engine.places if job.queue in limited] if limited else []
        jobs.sort(key=lambda job: engine.places[job][1])
        counted = (job for job in jobs if reports.lacks_nodes(engine.refusal(job)))
        pause_at = _BATCH
        for verdicts in engine.backlog(counted):
            new |= verdicts
            if len(new) >= pause_at:
                pause_at = len(new) + _BATCH
                yield self._tasks.sleep(_BATCH_SECONDS)
        self._backlog = new
        changed = (e for e in old | new if e.waiting and old.get(e, False) != new.get(e, False))
        for job in dict.fromkeys(info.job for info in changed):
            self._mark((job, "pods"), partial(self._sync_pods, job), _SETTLE_SECONDS)
        yield self._tasks.sleep(_BACKLOG_SECONDS_PER_POD * (len(engine.places) + len(new)))
        return True

    def _sync_pods(self, job: Job) -> Task[bool]:
        waiting = job.waiting()
        for index, info in enumerate(waiting, 1):
            if index % _BATCH == 0:
                yield self._tasks.sleep(_BATCH_SECONDS)
            cached = self._store.cached(kinds.POD, info.pod.key)
            if cached and self._report(info) not in (None, cached.observed):
                self._mark(info, partial(self._sync_pod, info))
        yield self._tasks.sleep(_GAP_SECONDS_PER_POD * len(waiting))
        return True

    def _sync_pod(self, info: PodInfo) -> Task[bool]:
        pod, report = info.pod, self._report(info)
        if preparing := info in self._context.preparing and info.placed and not pod.node:
            report = reports.preparing_report(self._engine, info)
        cached = self._store.cached(kinds.POD, pod.key)
        if report is None or cached is None or cached.uid != pod.uid or report == cached.observed:
            return True
        condition = {"type": "PodScheduled", "status": "False"}
        condition |= {"reason": report.reason, "message": report.message}
        if not (cached.observed and cached.observed.reason):
            condition["lastTransitionTime"] = wire.timestamp(self._tasks.now)
        # With its version, so that a late write cannot call a bound pod unscheduled.
        body = {
            "metadata": {"uid": pod.uid, "resourceVersion": str(cached.version)},
            "status": {"conditions": [condition], "nominatedNodeName": report.nominated or None},
        }
        path = kinds.POD.path(pod.namespace, pod.name, "status")
        done = yield from self._write(kinds.POD, api.patch(path, body, api.STRATEGIC_PATCH))
        known = preparing or (cached.observed and cached.observed.cause == report.cause)
        if done and not known:
            self._context.pod_event(info, "FailedScheduling", report.message, warning=True)
        return done

    # Groups

    def _sync_places(self) -> Task[bool]:
        """A newcomer is told its place at once, and those that have moved as their turn comes."""
        yield from ()
        old, new = self._places, reports.places(self._engine)
        self._places, self._moved = new, {job: None for job in self._moved if job in new}
        changed = [job for job, place in new.items() if old.get(job) != place]
        for job in sorted(changed, key=new.__getitem__):
            if job.group and not job.group.derived:
                if job in old:
                    self._moved[job] = None
                else:
                    self._mark(job, partial(self._sync_group, job))
        self._mark_moved()
        return True

    def _mark_moved(self) -> None:
        if self._moved:
            self._mark("moved", self._sync_moved, gap=_MOVES_SECONDS)

    def _sync_moved(self) -> Task[bool]:
        """One start moves a dozen groups up, so on a busy cluster their writes are paced."""
        yield from ()
        for job in list(islice(self._moved, _MOVES_AT_ONCE)):
            del self._moved[job]
            self._mark(job, partial(self._sync_group, job))
        self._mark_moved()
        return True

    def _sync_group(self, job: Job) -> Task[bool]:
        # A preemptor may have started, and a victim be gone, by the next turn.
        if job in self._put_off:
            self._put_off.remove(job)
        elif job.members.leaving or (job.pods and job in self._ledger.nominations):
            self._put_off.add(job)
            self._again[job] = True
            return True
        group_api, group = api_of(job.key), job.group
        cached = self._store.cached(group_api.kind, job.name)
        # A group whose pods are all another scheduler's is that scheduler's to report on.
        if group is None or cached is None or (not job.pods and job.key in self._ledger.foreign):
            return True
        if not job.pods and group_api.incumbent and self._incumbent_is_busy():
            self._mark("empty groups", self._take_up_empty_groups)
            return True
        if job in self._engine.places and not job.placed:
            # A new leader must not rewrite every waiting group before it knows as much as the last.
            if self._engine.refusal(job) is None:
                return True
            self._places = self._places or reports.places(self._engine)
        annotations: Json = {}
        if job.started is not None and job.started != group.started and job.minimum > 1:
            annotations[keys.STARTED] = str(job.started).lower()
        if (domain := reports.domain_report(self._engine, job)) and domain != group.domain:
            annotations[keys.DOMAIN] = domain
        ours = reports.group_report(self._engine, job, self._places.get(job))
        admitted = group_api.admits and ours.phase == "Inqueue"
        if admitted and job.started is None and not job.placed and job.minimum > 1:
            self._engine.never_started(job)
            annotations[keys.STARTED] = "false"
        report = group_api.report(ours, cached.observed, len(job.pods), job.minimum)
        if report == cached.observed and not annotations:
            return True
        return (yield from self._write_group(job, cached, report, annotations))

    def _write_group(
        self, job: Job, cached: Cached, report: GroupStatus, annotations: Json
    ) -> Task[bool]:
        group_api = api_of(job.key)
        kind, observed = group_api.kind, cached.observed
        served = self._store.served(kind)
        # With its version, so that a late write neither undoes a newer one nor hits a namesake.
        meta: Json = {"resourceVersion": str(cached.version)}
        meta |= {"annotations": annotations} if annotations else {}
        if annotations and group_api.subresource:
            # The reply is a change to the group, which brings us back for its status.
            request = api.patch(served.path_of(job.name), {"metadata": meta})
            return (yield from self._write(kind, request))
        transition = f"{cached.uid}-{cached.version}"
        status = group_api.status_patch(report, observed, transition, self._tasks.now)
        path = served.path_of(job.name, group_api.subresource)
        body = downgraded(kind, served.api_version, {"metadata": meta, "status": status})
        if not (yield from self._write(kind, api.patch(path, body, group_api.patch_type))):
            return False
        before = [(old.type, old.cause) for old in observed.conditions] if observed else []
        for new, cause, message in report.conditions:
            if (new, cause) not in before:
                self._context.event(kind, job.name, cached.uid, new, message, new != "Scheduled")
        return True

    def _incumbent_is_busy(self) -> bool:
        """Thousands of groups may ask at once, and the answer can take a pass over all pods."""
        if self._tasks.now >= self._looked_at + _GAP_SECONDS:
            self._looked_at, self._busy = self._tasks.now, self._beside_incumbent(busy=True)
        return self._busy

    def _take_up_empty_groups(self) -> Task[bool]:
        """Once the incumbent's pods have ended, nobody else may be left to admit them."""
        yield from ()
        if self._incumbent_is_busy():
            return False
        for job in self._ledger.jobs.values():
            if not job.pods:
                self.job_changed(job)
        return True

    # Queues and HyperNodes

    def _sync_queues(self) -> Task[bool]:
        yield from ()
        old, self._queues = self._queues, {}
        if not self._beside_incumbent(busy=False):
            for name in self._ledger.all(Queue):
                held = dict(self._engine.queues.allocated(name))
                self._queues[name] = held, self._store.cached(kinds.QUEUE, name)
                if self._queues[name] != old.get(name):
                    self._mark((Queue, name), partial(self._sync_queue, name))
        return True

    def _sync_hypernodes(self) -> Task[bool]:
        yield from ()
        if not self._beside_incumbent(busy=False):
            for name in self._ledger.all(HyperNode):
                self._mark((HyperNode, name), partial(self._sync_hypernode, name))
        return True

    def _sync_queue(self, name: str) -> Task[bool]:
        cached = self._store.cached(kinds.QUEUE, name)
        if cached is None or cached.observed is None:
            return True
        report = reports.queue_report(self._engine, name)
        if _values(report) == _values(cached.observed):
            return True
        allocated = dict.fromkeys(cached.observed) | report
        body = {"metadata": {"uid": cached.uid}, "status": {"allocated": allocated}}
        request = api.patch(kinds.QUEUE.path("", name, "status"), body)
        return (yield from self._write(kinds.QUEUE, request))

    def _sync_hypernode(self, name: str) -> Task[bool]:
        kind, tree = kinds.HYPERNODE, self._engine.tree
        cached = self._store.cached(kind, name)
        nodes = len(tree.named[name].rows) if name in tree.named else 0
        problem = tree.problems.get(name, "")
        if cached is None or cached.observed in (None, (nodes, problem)):
            return True
        condition = {
            "type": "Ready",
            "status": str(not problem),
            "reason": "InvalidTopology" if problem else "Valid",
            "message": problem,
            "lastTransitionTime": wire.timestamp(self._tasks.now),
        }
        status = {"nodeCount": nodes, "conditions": [condition]}
        body = {"metadata": {"uid": cached.uid}, "status": status}
        done = yield from self._write(kind, api.patch(kind.path("", name, "status"), body))
        if done and problem:
            self._context.event(kind, name, cached.uid, "InvalidTopology", problem, warning=True)
        return done


def _values(amounts: dict[str, str]) -> object:
    try:
        return {name: quantity.parse(value) for name, value in amounts.items()}
    except ValueError:
        return None
