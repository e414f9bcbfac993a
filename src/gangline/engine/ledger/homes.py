"""Which queue a job counts against, and at which priority. docs/tenancy.md gives the rules."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

from gangline.engine.ledger.records import Job, PodInfo
from gangline.model.affinity import Namespace
from gangline.model.groups import SYSTEM_CLASSES, PriorityClass, Queue, ResourceQuota, admits
from gangline.model.pods import LARGEST_TERM, Pod, Terms
from gangline.model.policy import DEFAULT_QUEUE, ROOT, queue_for

T = TypeVar("T")

_LONGEST_NAME = 253  # a group may name any text as its class, and the record must stay readable


class Objects(Protocol):
    """This is the part of the ledger that a job's home is derived from."""

    class_quotas: dict[str, dict[str, ResourceQuota]]

    def all(self, kind: type[T]) -> dict[str, T]: ...


def job_key(pod: Pod) -> str:
    return group_of(pod) or f"{pod.namespace}/{pod.name}/{pod.uid}"


def group_of(pod: Pod) -> str:
    return (pod.terms.group if pod.terms else pod.group) if pod.ours else ""


def terms_of(
    info: PodInfo,
    backfilled_until: float,
    limit: float = 0.0,
    borrowed: bool = False,
    began: float = 0.0,
    turn_until: float = 0.0,
    moved: bool = False,
    assumed: bool = False,
) -> Terms:
    """This returns the terms that a pod has now, to be kept until it ends."""
    pod, job = info.pod, info.job
    return Terms(
        queue=job.queue,
        group=group_of(pod),
        priority=job.priority,
        priority_class=job.group.priority_class[:_LONGEST_NAME] if job.group else "",
        evictable=info.evictable,
        cooldown_seconds=math.ceil(min(pod.cooldown_seconds, LARGEST_TERM)),
        backfilled_until=math.ceil(min(backfilled_until, LARGEST_TERM)),
        run_seconds=math.ceil(min(info.stated_seconds, LARGEST_TERM)),
        limit_seconds=math.ceil(min(limit, LARGEST_TERM)),
        began=int(began),
        borrowed=borrowed,
        turn_until=math.ceil(min(turn_until, LARGEST_TERM)),
        moved=moved,
        assumed=assumed,
    )


def default_queue(objects: Objects, namespace: str) -> str:
    found = objects.all(Namespace).get(namespace)
    return found.queue if found and found.queue else DEFAULT_QUEUE


def lineage(queues: Mapping[str, Queue], name: str) -> Iterator[str]:
    """This yields a queue's name and its ancestors', even where the tree is broken."""
    seen = set()
    while name not in seen:
        seen.add(name)
        yield name
        name = (queues[name].parent if name in queues else "") or ROOT


def barring(queues: Mapping[str, Queue], name: str, namespace: str) -> str:
    """This names the queue, or the ancestor of it, that a namespace may not use, if any."""
    path = (queues[each] for each in lineage(queues, name) if each in queues)
    return next((queue.key for queue in path if not admits(queue.namespaces, namespace)), "")


def settle(objects: Objects, job: Job, lone: Pod | None) -> tuple[str, int]:
    """This returns a job's queue and priority, and notes on the job what they depend on."""
    if lone and not lone.ours:
        return lone.queue if lone.placeholder else "", lone.priority
    if lone and lone.terms:
        job.named_queue = lone.terms.queue
        return lone.terms.queue, lone.priority
    if lone:
        named, priority = lone.queue, lone.priority
    elif job.group:
        named, priority = job.group.queue, _group_priority(objects, job)
        if job.group.pods_name_queue:
            named, job.follows_pods = min(job.pods_queues, default=""), True
    else:
        # Its group is gone, and it keeps the priority that its pods were bound at.
        job.follows_pods = True
        named, priority = "", -int(job.members.negated_bound_priority.value)
    default = default_queue(objects, job.namespace)
    job.named_queue = queue_for(named, default)
    if job.bound_in:
        return min(job.bound_in), priority
    if not (lone or job.group or (job.pods and job.members.unfinished)):
        return "", 0
    # Neither its demand nor a pod that skipped the scheduler may use up a queue that bars it.
    barred = barring(objects.all(Queue), job.named_queue, job.namespace)
    return default if barred else job.named_queue, priority


def _pods_priority(job: Job) -> int:
    if len(job.pods) > 1:
        return -int(job.members.negated_priority.value)
    return next((info.pod.priority for info in job.pods.values()), 0)  # making counts costs more


def _rationed_priority(job: Job) -> int:
    """A ResourceQuota counts only pods with its class, so all with devices must have it."""
    lowest = job.members.priority
    return int((lowest[True] or lowest[False]).value)


def _group_priority(objects: Objects, job: Job) -> int:
    assert job.group
    name, classes = job.group.priority_class, objects.all(PriorityClass)
    quotas = objects.class_quotas.get(job.namespace, {}).values()
    # The API server rations these classes for pods, and knows nothing of groups.
    job.follows_pods = not name or name in SYSTEM_CLASSES or any(q.covers(name) for q in quotas)
    if not name and job.pods and job.group.priority is None:
        highest = _pods_priority(job)
        rationed = (each.value for q in quotas for each in classes.values() if q.covers(each.key))
        return _rationed_priority(job) if highest in rationed else highest
    defaults = (each.value for each in classes.values() if each.default)
    priority = classes[name].value if name in classes else min(defaults, default=0)
    if job.group.priority is not None:
        priority = job.group.priority
    return min(priority, _rationed_priority(job)) if name and job.follows_pods else priority


def may_change_with(job: Job, old: Pod | None, pod: Pod, first: bool) -> bool:
    """This says whether a job's home may depend on a pod that has joined it, or changed."""
    if job.group is None and (job.grouped or (old and not (old.terms and pod.terms))):
        return True
    if job.follows_pods and (first or pod.priority != job.priority):
        return True
    if job.group and job.group.pods_name_queue and (job.pods_queues or old):
        return True
    due = min(job.bound_in) if job.bound_in else job.named_queue or job.queue
    return due != job.queue or _was_last_bound(job, old)


def may_change_without(job: Job, pod: Pod) -> bool:
    """This says the same of a pod that has left it."""
    if not (job.pods or job.group):
        return False
    return job.follows_pods or job.named_queue != job.queue or _was_last_bound(job, pod)


def _was_last_bound(job: Job, pod: Pod | None) -> bool:
    """Bound pods keep a job in their queue, even once that has come to bar its namespace."""
    return bool(pod and pod.terms and not job.bound_in)


def concerned(objects: Objects, jobs: Iterable[Job], old: object, new: object) -> list[Job]:
    """This returns the jobs whose home may depend on the change of an object."""
    either = new or old
    if isinstance(either, PriorityClass):
        return [job for job in jobs if job.group]
    if _bearing(old) == _bearing(new):
        return []
    if isinstance(either, Queue):
        queues = objects.all(Queue)
        if _bearing(old) is None and all(each.namespaces is None for each in queues.values()):
            return []
        below = {name for name in (*queues, DEFAULT_QUEUE) if either.key in lineage(queues, name)}
        below.add(either.key)
        return [job for job in jobs if job.named_queue in below]
    assert isinstance(either, Namespace | ResourceQuota)
    prefix = either.key.partition("/")[0] + "/"
    return [job for job in jobs if job.key.startswith(prefix)]


def _bearing(item: object) -> object:
    """This returns the part of an object that homes depend on, or None."""
    if isinstance(item, Namespace):
        return item.queue or None
    if isinstance(item, ResourceQuota):
        return item.classes
    if isinstance(item, Queue) and (item.namespaces is not None or item.parent not in ("", ROOT)):
        return item.namespaces, item.parent
    return None
