"""Gives back the members of a gang that never came together and cannot now."""

from gangline.engine import Job, PodInfo, is_partial
from gangline.formats import kinds
from gangline.formats.group_apis import subject_of
from gangline.model import api
from gangline.model.api import Lane
from gangline.scheduler.context import Context
from gangline.scheduler.tasks import Task, Together, backoff

TIMEOUT_SECONDS = 120.0
_LONGEST_HOLD = 1800.0


class GangTimeout:
    """The timeout deletes the bound pods of a gang that has stayed partial for too long."""

    def __init__(self, context: Context) -> None:
        self._context, self._tasks = context, context.tasks
        self._watched: set[Job] = set()

    def note(self, job: Job) -> None:
        if job.started is False and job not in self._watched and is_partial(job):
            self._watched.add(job)
            self._tasks.start(self._watch(job), Lane.OBJECT)

    def _members(self, job: Job) -> list[PodInfo]:
        """Those to delete: none unless a controller would recreate them all."""
        if job.started is not False or job.group is None or not is_partial(job):
            return []
        members = [info for info in job.pods.values() if info.placed]
        settled = all(info.pod.node and info.pod.replaceable for info in members)
        # The last leader may have died between a gang's last bind and recording that.
        inherited = not all(info.since for info in members)
        return members if settled and (not inherited or _was_never_whole(job, members)) else []

    def _watch(self, job: Job) -> Task[None]:
        context = self._context
        while job.started is False and is_partial(job):
            yield self._tasks.sleep(TIMEOUT_SECONDS)
            evicting = job in context.ledger.nominations and job.reservation is None
            if not evicting and (members := self._members(job)) and job.group:
                text = (
                    f"Only {len(members)} of {job.minimum} pods were placed within "
                    f"{TIMEOUT_SECONDS:g} s, so they are deleted to be placed again together"
                )
                context.counts["gangs_released"] += 1
                context.log.warning("releasing a partial gang", group=job.name, pods=len(members))
                if subject := subject_of(job.group):
                    context.event(*subject, "GangReleased", text, True)
                hold = min(TIMEOUT_SECONDS / 8 * 2**job.releases, _LONGEST_HOLD)
                context.engine.hold(job, members, self._tasks.now + hold)
                if precautions := [t for each in context.before_eviction for t in each(members)]:
                    yield Together(precautions)
                yield Together([self._delete(info) for info in members])
        self._watched.discard(job)

    def _delete(self, info: PodInfo) -> Task[None]:
        pod, pauses = info.pod, backoff(0.5, 30.0)
        while info.booking and not info.pod.terminating:
            reply = yield api.delete(kinds.POD.path(pod.namespace, pod.name), pod.uid)
            if reply.ok or reply.status == 404 or reply.uid_mismatch:
                return
            if not reply.transient:
                self._context.log.warning("cannot delete", pod=pod.key, error=reply.message)
                self._context.engine.reprieve(info, 0.0)
                return
            yield self._tasks.sleep(next(pauses))


def _was_never_whole(job: Job, members: list[PodInfo]) -> bool:
    """Whether more pods than the gang can do without have waited since before any was bound."""
    first = min(info.started for info in members)
    waited = sum(info.pod.created <= first for info in job.waiting())
    return waited > max(len(job.pods) - job.minimum, 0)
