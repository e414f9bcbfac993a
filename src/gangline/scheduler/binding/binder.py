"""Turns bookings into Bindings, and gives back the room of those that fail."""

from collections.abc import Callable

from gangline.engine import Decision, Job, PodInfo
from gangline.formats import kinds, terms, wire
from gangline.model import api
from gangline.model.api import Lane, Reply
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.binding.dra import ClaimStep
from gangline.scheduler.binding.hami import ShareStep
from gangline.scheduler.binding.steps import BindBatch, Step
from gangline.scheduler.binding.volumes import VolumeStep
from gangline.scheduler.context import Context
from gangline.scheduler.recent import Happened, Recent
from gangline.scheduler.tasks import Task, Together, Wait, backoff

STEPS: tuple[type[Step], ...] = (VolumeStep, ClaimStep, ShareStep)

_TRIES = 5
_WAIT_SECONDS = 1.0  # most steps end sooner, and a status written meanwhile would fail the Binding


class Binder:
    """The binder runs the bind steps for a decision's pods, and posts their Bindings."""

    def __init__(
        self, context: Context, on_wait: Callable[[PodInfo], None], recent: Recent
    ) -> None:
        self._on_wait, self._recent = on_wait, recent
        self._context, self._tasks = context, context.tasks
        self._steps = [step(context) for step in STEPS]
        self.waits: list[float] = []  # from creation to bind, for the caller to empty

    def start(self, decision: Decision) -> None:
        batch = BindBatch(decision.placed)
        steps = {e: [step for step in self._steps if step.applies(e)] for e in decision.placed}
        if any(steps.values()):
            self._tasks.start(self._prepare_all(batch, steps), Lane.BIND)
        else:
            self._bind_all(batch, steps)

    def lead(self) -> None:
        for step in self._steps:
            step.lead()

    def refused(self, job: Job) -> None:
        for step in self._steps:
            step.refused(job)

    def dry_run(self, info: PodInfo) -> Task[bool]:
        """Whether the API server would take a Binding to the nominated node. If not, back off."""
        pod, node = info.pod, self._context.ledger.node_of(info)
        body = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": node}}
        path = kinds.POD.path(pod.namespace, pod.name, "binding")
        errors, pauses = 0, backoff(0.1, 5.0)
        while info.nominated:
            reply: Reply = yield api.post(f"{path}?dryRun=All", body)
            errors += reply.status not in (0, 429)
            if reply.transient and errors < _TRIES:
                yield self._pause(info, max(next(pauses), reply.retry_after))
                continue
            if not reply.ok and info.nominated:
                self._back_off(info, _refused(node, reply))
            return reply.ok
        return True

    def _bind_all(self, batch: BindBatch, steps: dict[PodInfo, list[Step]]) -> None:
        for info, own in steps.items():
            self._tasks.start(self._bind(info, batch, own), Lane.BIND)

    def _prepare_all(self, batch: BindBatch, steps: dict[PodInfo, list[Step]]) -> Task[None]:
        self._tasks.start(self._announce(batch), Lane.STATUS)
        refusals = yield Together([self._prepare(e, batch, own) for e, own in steps.items()])
        batch.prepared = True
        self._context.preparing.difference_update(steps)
        if not (batch.abandoned or any(refusals)):
            self._bind_all(batch, steps)
            return
        yield Together([self._leave(own, info, batch, False) for info, own in steps.items()])
        for info, refusal in zip(steps, refusals, strict=True):
            self._give_back(info, batch, refusal)

    def _announce(self, batch: BindBatch) -> Task[None]:
        if not batch.prepared:
            yield self._tasks.sleep(_WAIT_SECONDS)
        if not batch.prepared:
            self._context.preparing.update(batch.bookings)
            for info in batch.bookings:
                self._on_wait(info)

    def _prepare(self, info: PodInfo, batch: BindBatch, steps: list[Step]) -> Task[Refusal | None]:
        refusal = None
        for step in steps:
            if self._wanted(info, batch) and not (refusal or batch.abandoned):
                refusal = yield from self._guarded(step.prepare(info, batch))
        if refusal or not self._wanted(info, batch):
            batch.abandoned = True
            self._tasks.signal(batch)
        return refusal

    def _wanted(self, info: PodInfo, batch: BindBatch) -> bool:
        """Whether all that the decision rested on is still there.

        A Binding to a node that does not exist would succeed.
        """
        booking, job = batch.bookings[info], info.job
        if info.booking is not booking or info.pod.terminating or (job.grouped and not job.group):
            return False
        return self._context.ledger.nodes.at[booking.row] is not None

    def _bind(self, info: PodInfo, batch: BindBatch, steps: list[Step]) -> Task[None]:
        if not batch.sending:  # until the first Binding goes, the gang can still be called off
            batch.sending = True
            batch.abandoned = not all(self._wanted(member, batch) for member in batch.bookings)
        annotations = terms.annotations(info.pod.terms) if info.pod.terms else {}
        refusal, bound = None, False
        for step in steps:
            if self._wanted(info, batch) and not (refusal or batch.abandoned):
                refusal = yield from self._guarded(step.enter(info, batch, annotations))
        if self._wanted(info, batch) and not (refusal or batch.abandoned):
            node = self._context.ledger.node_of(info)
            refusal = yield from self._post(info, batch, node, annotations)
            if bound := refusal is None and (info.placed or info.pod.node == node):
                self._context.counts["binds"] += 1
                self.waits.append(self._tasks.now - info.pod.created)
                text = f"Successfully assigned {info.pod.key} to {node}"
                self._context.pod_event(info, "Scheduled", text)
                anew = not batch.bound and info.job.placed <= len(batch.bookings)
                self._recent.placed(info.job, node, self._tasks.now, anew)
                batch.bound += 1
                if batch.bound == len(batch.bookings):
                    self._context.engine.bound(info.job)
        yield from self._leave(steps, info, batch, bound)
        if not bound:
            self._give_back(info, batch, refusal)

    def _leave(self, steps: list[Step], info: PodInfo, batch: BindBatch, bound: bool) -> Task[None]:
        for step in reversed(steps):
            yield from self._guarded(step.leave(info, batch, bound))

    def _guarded(self, task: Task[Refusal | None]) -> Task[Refusal | None]:
        """A step that raises must not leave its pod booked for ever."""
        try:
            return (yield from task)
        except Exception as error:
            self._context.failed(error)
            return Refusal(Reason.INTERNAL_ERROR, "preparing to bind it failed; see the log")

    def _post(
        self, info: PodInfo, batch: BindBatch, node: str, annotations: dict[str, str]
    ) -> Task[Refusal | None]:
        """Returns only when no Binding that we sent can land any more.

        Each Binding carries the pod's version. One that got no answer is harmless once the pod
        has moved past that version, and until then the room stays booked.
        """
        pod, store = info.pod, self._context.store
        path = kinds.POD.path(pod.namespace, pod.name)
        in_doubt, errors, pauses = 0, 0, backoff(0.1, 5.0)
        while info.booking is batch.bookings[info] and (cached := store.cached(kinds.POD, pod.key)):
            if not self._wanted(info, batch):
                text = f"it, its group or node {node} was deleted"
                if cached.version > in_doubt:
                    return Refusal(Reason.BIND_FAILED, text)
                yield from self._fence(info, path, text)
                yield from store.reread(kinds.POD, pod.key)
                if store.cached(kinds.POD, pod.key) is cached:
                    yield self._pause(info, next(pauses))
                continue
            meta = {"name": pod.name, "uid": pod.uid, "resourceVersion": str(cached.version)}
            body = {"metadata": meta | {"annotations": annotations}, "target": {"name": node}}
            reply: Reply = yield (request := api.post(f"{path}/binding", body))
            if reply.ok:
                return None
            self._context.counts["bind_errors"] += 1
            if api.may_yet_land(request, reply):
                in_doubt = cached.version
            if reply.status == 429 or reply.status == 0:
                yield self._pause(info, max(next(pauses), reply.retry_after))
                continue
            # A server that is starting refuses for a moment, and the room would go to another job.
            errors += 1
            patient = errors < _TRIES and (reply.transient or reply.status in (403, 409))
            if not patient and reply.status != 404 and cached.version == in_doubt:
                yield from self._fence(info, path, reply.message)
            yield from store.reread(kinds.POD, pod.key)
            now = store.cached(kinds.POD, pod.key)
            moved = now is None or now.version > cached.version
            if info.booking is not batch.bookings[info]:
                break
            patient = patient and self._wanted(info, batch)
            if reply.status == 409 and moved and patient:
                continue
            if now is None or (now.version > in_doubt and not patient):
                return _refused(node, reply)
            yield self._pause(info, next(pauses))
        return None

    def _pause(self, info: PodInfo, seconds: float) -> Wait:
        return Wait(self._tasks.now + seconds, ((kinds.POD, info.pod.key),))

    def _fence(self, info: PodInfo, path: str, why: str) -> Task[None]:
        """Change the pod, so that a Binding still on its way fails."""
        cached = self._context.store.cached(kinds.POD, info.pod.key)
        if cached is None or info.pod.node:
            return
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "SchedulerError",
            "message": f"{Reason.BIND_FAILED}: {why}",
            "lastProbeTime": wire.timestamp(self._tasks.now),
        }
        meta = {"uid": info.pod.uid, "resourceVersion": str(cached.version)}
        body = {"metadata": meta, "status": {"conditions": [condition]}}
        yield api.patch(f"{path}/status", body, api.STRATEGIC_PATCH)

    def _give_back(self, info: PodInfo, batch: BindBatch, refusal: Refusal | None) -> None:
        if info.booking is not batch.bookings[info]:
            return
        if refusal:
            self._back_off(info, refusal)
        else:
            self._context.engine.release(info)

    def _back_off(self, info: PodInfo, refusal: Refusal) -> None:
        self._context.log.warning("cannot bind", pod=info.pod.key, error=refusal.message)
        job, now = info.job, self._tasks.now
        self._recent.refused(Happened.BIND_REFUSED, job, now, job, refusal.message)
        self._context.engine.bind_failed(info, refusal, now)


def _refused(node: str, reply: Reply) -> Refusal:
    text = f"binding it to {node} was refused ({reply.status}): {reply.message}"
    return Refusal(Reason.BIND_FAILED, text)
