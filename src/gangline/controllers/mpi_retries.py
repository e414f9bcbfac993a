"""Keeps our own evictions from spending an MPIJob's backoffLimit.

The launcher's batch Job does the counting, and cannot tell why mpirun failed. So its limit is
raised before an eviction, and settled afterwards at the user's limit plus the launchers that
evictions have cost. The account is an annotation on the batch Job, and changes with the limit.
"""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gangline.controllers import mpi_objects
from gangline.controllers.cache import View
from gangline.controllers.eviction import Eviction
from gangline.controllers.writes import Patch, Precaution
from gangline.formats import keys, kinds
from gangline.formats.controlled import BatchJob, Pod
from gangline.formats.mpijob import MPIJob
from gangline.formats.wire import Wire

_DEFAULT_LIMIT = 6
_LARGEST_LIMIT = 2**31 - 1
# More restarts than a kubelet makes of one container while an eviction's aftermath lasts.
_MARGIN = 10


class Account(Wire):
    limit: int  # as the batch Job had it before any eviction
    eviction: Eviction = Eviction()
    excused: int = 0  # launcher pods
    exposed: str = ""  # the UID of the launcher pod that the last eviction may still end
    restarts: int = 0  # that it had by then

    def settled(self, pods: list[Pod], now: float) -> "Account":
        """This closes the last eviction, once the launcher's fate is known."""
        pod = self._exposed(pods)
        if self.exposed and (pod is None or self.eviction.broke(pod, now)):
            return replace(self, excused=self.excused + 1, exposed="", restarts=0)
        if pod and not (pod.terminating or self.crashed(pods)):
            over = pod.ended or now >= self.eviction.until
            return replace(self, exposed="", restarts=0) if over else self
        return self

    def crashed(self, pods: list[Pod]) -> list[Pod]:
        """A launcher that restarted in place must go, since its restarts would count for ever."""
        pod = self._exposed(pods)
        return [pod] if pod and pod.restarts > self.restarts and not pod.ended else []

    def backoff_limit(self, pods: list[Pod]) -> int:
        if self.exposed:
            return self.limit + self.excused + _MARGIN
        # The one limit also caps a pod's restarts in place, of which none has been excused.
        restarts = sum(pod.restarts for pod in pods if not pod.ended)
        return self.limit if restarts >= max(self.limit, 1) else self.limit + self.excused

    def _exposed(self, pods: list[Pod]) -> Pod | None:
        return next((pod for pod in pods if pod.metadata.uid == self.exposed), None)


def account_of(launcher: BatchJob | None) -> Account | None:
    if launcher and (text := launcher.metadata.annotations.get(keys.EVICTIONS)):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=Account)
    return None


def keep(launcher: BatchJob, account: Account, pods: list[Pod]) -> Patch | None:
    limit = min(account.backoff_limit(pods), _LARGEST_LIMIT)
    if (account, limit) == (account_of(launcher), launcher.spec.get("backoffLimit")):
        return None
    annotations = {keys.EVICTIONS: msgspec.json.encode(account).decode()}
    body = {"metadata": {"annotations": annotations}, "spec": {"backoffLimit": limit}}
    return Patch(kinds.BATCH_JOB, launcher.metadata, body, guarded=True)


def before_eviction(victim: Pod, view: View) -> Precaution | None:
    meta = victim.metadata
    name = meta.labels.get(mpi_objects.JOB_NAME, "")
    job = view.get(kinds.MPI_JOB, f"{meta.namespace}/{name}", MPIJob)
    if job is None or not view.settings.manages(job):
        return None

    def patch(launcher: BatchJob, now: float) -> Patch | None:
        owner = launcher.metadata.controller
        if owner is None or owner.uid != job.metadata.uid:
            return None
        pods = list(view.owned(kinds.POD, launcher.metadata, Pod).values())
        workers = view.owned(kinds.POD, job.metadata, Pod).values()
        old = account_of(launcher) or Account(launcher.spec.get("backoffLimit", _DEFAULT_LIMIT))
        account = replace(old.settled(pods, now), eviction=Eviction.of((*pods, *workers), now))
        live = next((pod for pod in pods if not (pod.ended or pod.terminating)), None)
        if live and not account.exposed:
            account = replace(account, exposed=live.metadata.uid, restarts=live.restarts)
        return keep(launcher, account, pods)

    return Precaution(kinds.BATCH_JOB, f"{meta.namespace}/{name}-launcher", patch)
