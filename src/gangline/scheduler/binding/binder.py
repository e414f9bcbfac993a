"""Turns bookings into Bindings, and gives back the room of those that fail."""

from gangline.engine.actions.attempt import Outcome
from gangline.engine.ledger.members import is_partial
from gangline.engine.ledger.records import Entry, Job
from gangline.formats import keys, kinds, wire
from gangline.model import api
from gangline.model.api import Lane, Reply
from gangline.model.reasons import Reason, Refusal
from gangline.scheduler.binding.dra import ClaimStep
from gangline.scheduler.binding.hami import ShareStep
from gangline.scheduler.binding.steps import Start, Step
from gangline.scheduler.binding.volumes import VolumeStep
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Together, Wait, backoff

STEPS: tuple[type[Step], ...] = (VolumeStep, ClaimStep, ShareStep)

_TRIES = 5
_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0


class Binder:
    def __init__(self, context: Context) -> None:
        self._context, self._tasks = context, context.tasks
        self._steps = [step(context) for step in STEPS]
        self.waits: list[float] = []  # from creation to bind, for the caller to empty

    def start(self, outcome: Outcome) -> None:
        until = outcome.backfilled_until
        start = Start(outcome.placed, {keys.BACKFILLED_UNTIL: str(int(until) + 1)} if until else {})
        steps = {e: [step for step in self._steps if step.applies(e)] for e in outcome.placed}
        if any(steps.values()):
            self._tasks.start(self._prepare_all(start, steps), Lane.BIND)
        else:
            self._bind_all(start, steps)

    def refused(self, job: Job) -> None:
        for step in self._steps:
            step.refused(job)

    def rehearse(self, entry: Entry) -> Task[bool]:
        """Whether the API server would take a Binding to the promised node. If not, back off."""
        pod, node = entry.pod, self._context.ledger.node_of(entry)
        body = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": node}}
        path = kinds.POD.path(pod.namespace, pod.name, "binding")
        errors, pauses = 0, backoff(0.1, 5.0)
        while entry.promised:
            reply: Reply = yield api.post(f"{path}?dryRun=All", body)
            errors += reply.status not in (0, 429)
            if reply.transient and errors < _TRIES:
                yield self._pause(entry, max(next(pauses), reply.retry_after))
                continue
            if not reply.ok and entry.promised:
                self._back_off(entry, _refused(node, reply))
            return reply.ok
        return True

    def _bind_all(self, start: Start, steps: dict[Entry, list[Step]]) -> None:
        for entry, own in steps.items():
            self._tasks.start(self._bind(entry, start, own), Lane.BIND)

    def _prepare_all(self, start: Start, steps: dict[Entry, list[Step]]) -> Task[None]:
        refusals = yield Together([self._prepare(e, start, own) for e, own in steps.items()])
        if not (start.abandoned or any(refusals)):
            self._bind_all(start, steps)
            return
        yield Together([self._leave(own, entry, start, False) for entry, own in steps.items()])
        for entry, refusal in zip(steps, refusals, strict=True):
            self._give_back(entry, start, refusal)

    def _prepare(self, entry: Entry, start: Start, steps: list[Step]) -> Task[Refusal | None]:
        refusal = None
        for step in steps:
            if self._wanted(entry, start) and not (refusal or start.abandoned):
                refusal = yield from self._guarded(step.prepare(entry, start))
        if refusal or not self._wanted(entry, start):
            start.abandoned = True
            self._tasks.signal(start)
        return refusal

    def _wanted(self, entry: Entry, start: Start) -> bool:
        """Whether all that the decision rested on is still there.

        A Binding to a node that does not exist would succeed.
        """
        booking, job = start.bookings[entry], entry.job
        if entry.booking is not booking or entry.pod.terminating or (job.grouped and not job.group):
            return False
        return self._context.ledger.nodes.at[booking.row] is not None

    def _bind(self, entry: Entry, start: Start, steps: list[Step]) -> Task[None]:
        if not start.sending:  # until the first Binding goes, the gang can still be called off
            start.sending = True
            start.abandoned = not all(self._wanted(member, start) for member in start.bookings)
        annotations = dict(start.annotations)
        refusal, bound = None, False
        for step in steps:
            if self._wanted(entry, start) and not (refusal or start.abandoned):
                refusal = yield from self._guarded(step.enter(entry, start, annotations))
        if self._wanted(entry, start) and not (refusal or start.abandoned):
            node = self._context.ledger.node_of(entry)
            refusal = yield from self._post(entry, start, node, annotations)
            if bound := refusal is None and (entry.placed or entry.pod.node == node):
                self._context.counts["binds"] += 1
                self.waits.append(self._tasks.now - entry.pod.created)
                text = f"Successfully assigned {entry.pod.key} to {node}"
                self._context.pod_event(entry, "Scheduled", text)
                start.bound += 1
                if start.bound == len(start.bookings) and not is_partial(entry.job):
                    entry.job.started = True  # a watch that is cut now may never show it whole
        yield from self._leave(steps, entry, start, bound)
        if not bound:
            self._give_back(entry, start, refusal)

    def _leave(self, steps: list[Step], entry: Entry, start: Start, bound: bool) -> Task[None]:
        for step in reversed(steps):
            yield from self._guarded(step.leave(entry, start, bound))

    def _guarded(self, task: Task[Refusal | None]) -> Task[Refusal | None]:
        """A step that raises must not leave its pod booked for ever."""
        try:
            return (yield from task)
        except Exception as error:
            self._context.failed(error)
            return Refusal(Reason.INTERNAL_ERROR, "preparing to bind it failed; see the log")

    def _post(
        self, entry: Entry, start: Start, node: str, annotations: dict[str, str]
    ) -> Task[Refusal | None]:
        """Returns only when no Binding that we sent can land any more.

        Each Binding carries the pod's version. One that got no answer is harmless once the pod
        has moved past that version, and until then the room stays booked.
        """
        pod, store = entry.pod, self._context.store
        path = kinds.POD.path(pod.namespace, pod.name)
        in_doubt, errors, pauses = 0, 0, backoff(0.1, 5.0)
        while entry.booking is start.bookings[entry] and (known := store.known(kinds.POD, pod.key)):
            if not self._wanted(entry, start):
                text = f"it, its group or node {node} was deleted"
                if known.version > in_doubt:
                    return Refusal(Reason.BIND_FAILED, text)
                yield from self._fence(entry, path, text)
                yield from store.reread(kinds.POD, pod.key)
                if store.known(kinds.POD, pod.key) is known:
                    yield self._pause(entry, next(pauses))
                continue
            meta = {"name": pod.name, "uid": pod.uid, "resourceVersion": str(known.version)}
            body = {"metadata": meta | {"annotations": annotations}, "target": {"name": node}}
            reply: Reply = yield (request := api.post(f"{path}/binding", body))
            if reply.ok:
                return None
            self._context.counts["bind_errors"] += 1
            if api.may_yet_land(request, reply):
                in_doubt = known.version
            if reply.status == 429 or reply.status == 0:
                yield self._pause(entry, max(next(pauses), reply.retry_after))
                continue
            # A server that is starting refuses for a moment, and the room would go to another job.
            errors += 1
            patient = errors < _TRIES and (reply.transient or reply.status in (403, 409))
            if not patient and reply.status != 404 and known.version == in_doubt:
                yield from self._fence(entry, path, reply.message)
            yield from store.reread(kinds.POD, pod.key)
            now = store.known(kinds.POD, pod.key)
            moved = now is None or now.version > known.version
            if entry.booking is not start.bookings[entry]:
                break
            patient = patient and self._wanted(entry, start)
            if reply.status == 409 and moved and patient:
                continue
            if now is None or (now.version > in_doubt and not patient):
                return _refused(node, reply)
            yield self._pause(entry, next(pauses))
        return None

    def _pause(self, entry: Entry, seconds: float) -> Wait:
        return Wait(self._tasks.now + seconds, ((kinds.POD, entry.pod.key),))

    def _fence(self, entry: Entry, path: str, why: str) -> Task[None]:
        """Change the pod, so that a Binding still on its way fails."""
        known = self._context.store.known(kinds.POD, entry.pod.key)
        if known is None or entry.pod.node:
            return
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "SchedulerError",
            "message": f"{Reason.BIND_FAILED}: {why}",
            "lastProbeTime": wire.timestamp(self._tasks.now),
        }
        meta = {"uid": entry.pod.uid, "resourceVersion": str(known.version)}
        body = {"metadata": meta, "status": {"conditions": [condition]}}
        yield api.patch(f"{path}/status", body, api.STRATEGIC_PATCH)

    def _give_back(self, entry: Entry, start: Start, refusal: Refusal | None) -> None:
        if entry.booking is not start.bookings[entry]:
            return
        if refusal:
            self._back_off(entry, refusal)
        else:
            self._context.engine.release(entry)

    def _back_off(self, entry: Entry, refusal: Refusal) -> None:
        delay = min(_FIRST_RETRY * 2**entry.failures, _LAST_RETRY)
        entry.failures = min(entry.failures + 1, 16)
        self._context.log.warning("cannot bind", pod=entry.pod.key, error=refusal.message)
        self._context.engine.release(entry, refusal, self._tasks.now + delay)


def _refused(node: str, reply: Reply) -> Refusal:
    text = f"binding it to {node} was refused ({reply.status}): {reply.message}"
    return Refusal(Reason.BIND_FAILED, text)
