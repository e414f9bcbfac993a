"""Finds the workloads that one of our evictions would fail, so that their owners can be told."""

from collections.abc import Mapping

from gangline.engine import Engine, Job, PodInfo
from gangline.formats import keys, kinds
from gangline.formats.workloads.reading import key_suffix
from gangline.model.groups import SYSTEM_CLASSES, PriorityClass
from gangline.model.maintenance import NodeWindow
from gangline.model.workloads import Fragility, Workload

_JOB = key_suffix(kinds.BATCH_JOB.api_version, kinds.BATCH_JOB.name)


def fragility(info: PodInfo, workloads: Mapping[str, Workload]) -> Fragility | None:
    """That of the pod's owner, or of the object above it, as a RayJob is above its cluster."""
    pod = info.pod
    key = pod.membership.owner if pod.membership else ""
    # The pods of a Job that name a PodGroup are not traced to their owner.
    if not key and (name := pod.labels.get(keys.BATCH_JOB_NAME)):
        key = f"{pod.namespace}/{name}{_JOB}"
    if (owner := workloads.get(key)) is None:
        return None
    parent = workloads.get(owner.parent)
    return owner.fragility or (parent.fragility if parent else None)


def can_be_evicted(info: PodInfo, engine: Engine) -> bool:
    """This says whether the cluster, as it is set up, has any ground to evict the pod."""
    ledger, job = engine.ledger, info.job
    if not (info.pod.ours and info.evictable):
        return False
    if info.options.movable or info.options.opportunistic:
        return True
    if job.minimum > 1 and ledger.rules(job.queue).give_back_seconds:
        return True
    if any(window.evict for window in ledger.all(NodeWindow).values()):
        return True
    classes = (each for each in ledger.all(PriorityClass).values() if each.may_evict)
    higher = (each.value > job.priority for each in classes if each.key not in SYSTEM_CLASSES)
    if ledger.policy.preempt and any(higher):
        return True
    queues = engine.queues
    above = {queue.key for queue in queues.paths.get(job.queue, ())}
    others = (name for name in queues.paths if name not in above)
    return ledger.policy.reclaim and any(queues.yields(job.queue, other) for other in others)


def at_risk(job: Job, engine: Engine, workloads: Mapping[str, Workload]) -> Fragility | None:
    info = next((info for info in job.pods.values() if not info.pod.placeholder), None)
    found = fragility(info, workloads) if info and not info.pod.finished else None
    return found if info and found and can_be_evicted(info, engine) else None
