"""Follows a pod's owners upwards, and gathers the queue and priority that they ask for."""

from collections.abc import Hashable, Mapping
from functools import reduce
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from gangline.engine import LedgerView, barring
from gangline.model.groups import Group, PriorityClass, Queue
from gangline.model.membership import Membership, Wishes
from gangline.model.pods import Pod
from gangline.model.runs import NO_OPTIONS, RunOptions
from gangline.model.workloads import Role, Workload

_MOST_OWNERS = 8  # references can form a loop


class Lineage(Struct, frozen=True):
    owner: Workload | None
    wishes: tuple[Wishes, ...]  # of the owner and of those above it, nearest first
    queue: str
    priority_class: str
    evictable: bool
    options: RunOptions
    topics: tuple[Hashable, ...]  # what was looked up
    role: str  # set if the pods are guests in the owner's gang


def trace(
    member: Membership, namespace: str, workloads: Mapping[str, Workload], ledger: LedgerView
) -> Lineage:
    owner = workloads.get(member.owner)
    if member.standalone:
        role = Role(pods=member.size, minimum=member.size, wishes=member.wishes)
        owner = Workload(key=member.owner, roles=(role,))
    elif owner and member.owner_uid not in ("", owner.uid):
        owner = None
    topics: list[Hashable] = [member.owner]
    guest = ""
    if owner and (parent := workloads.get(owner.parent)) and parent.guest:
        topics.append(parent.host)
        if not owner.roles and (host := workloads.get(parent.host)):
            owner, guest = host, parent.guest.name
        if owner.roles:
            owner = replace(owner, roles=(*owner.roles, parent.guest))
    chain: list[Wishes] = []
    above = owner
    while above and len(chain) < _MOST_OWNERS:
        chain.append(above.wishes)
        topics += [above.parent] if above.parent else []
        above = workloads.get(above.parent)
    templates = [role.wishes for role in owner.roles] if owner else []
    nearest_first = [*templates, *chain, member.wishes]
    # Kueue and KAI let the top owner's label prevail.
    top_first = [*reversed(chain), *templates, member.wishes]
    queue = next((each.queue for each in nearest_first if each.queue), "")
    hints = [] if queue else [name for each in top_first for name in each.queue_hints]
    classes = [each.priority_class for each in top_first if each.priority_class]
    topics += [*((Queue, name) for name in hints), *((PriorityClass, name) for name in classes)]
    queues = ledger.all(Queue)
    return Lineage(
        owner,
        tuple(chain),
        queue or next((n for n in hints if n in queues and not barring(queues, n, namespace)), ""),
        next((name for name in classes if name in ledger.all(PriorityClass)), ""),
        all(each.evictable for each in (*chain, member.wishes)),
        reduce(RunOptions.over, (each.options for each in chain), NO_OPTIONS),
        tuple(topics),
        guest,
    )


def member_of(pod: Pod, lineage: Lineage) -> Membership:
    assert pod.membership
    return replace(pod.membership, role=lineage.role) if lineage.role else pod.membership


def gang_key(pod: Pod, lineage: Lineage, role: Role | None) -> str:
    """The key starts with the job's name. It is empty for a pod that needs no group."""
    owner, member = lineage.owner, pod.membership
    assert member
    if owner is None or not (role or owner.problem):
        # Only a group can have another priority than its pods.
        return f"{pod.key}/Pod./{pod.uid}" if lineage.priority_class else ""
    name, _, kind = owner.key.rpartition("/")
    name = owner.subject.key if owner.subject else name
    name += f"-{member.part}" if member.part else ""
    return intern(f"{name}/{kind}/{owner.uid}/{member.attempt}/{role.stage if role else ''}")


def as_lone_pod(pod: Pod, lineage: Lineage) -> Pod:
    queue, evictable = pod.queue or lineage.queue, pod.evictable and lineage.evictable
    options = pod.options.over(lineage.options)
    if (queue, evictable, options) == (pod.queue, pod.evictable, pod.options):
        return pod
    return replace(pod, queue=queue, evictable=evictable, options=options)


def group_of(key: str, sample: Pod, lineage: Lineage) -> Group:
    """This is a group of one. A pod's own queue, as a webhook may set it, beats its owners'."""
    owner = lineage.owner
    gang = owner is not None and bool(owner.roles or owner.problem)
    stated = owner and any(role.wishes.queue for role in owner.roles)
    return Group(
        key=key,
        uid=owner.uid if owner else sample.uid,
        created=owner.created if owner and gang and owner.created else sample.created,
        minimum=1,
        queue=lineage.queue if stated else sample.queue or lineage.queue,
        priority_class=lineage.priority_class,
        topology=sample.topology,
        evictable=lineage.evictable and not (owner and owner.problem),
        max_wait_seconds=next(filter(None, (w.max_wait_seconds for w in lineage.wishes)), 0.0),
        options=lineage.options,
        problem=owner.problem if owner else "",
        admitted=True,
        derived=True,
        identity=_identity(key, sample),
        subject=owner.subject if owner and gang else None,
        marks=owner.marks if owner and gang else None,
    )


def _identity(key: str, sample: Pod) -> str:
    if key.endswith(sample.uid):  # a group of one, made only to give the pod a priority
        return sample.maker
    *workload, _attempt, stage = key.split("/")
    return "/".join((*workload, "", stage))
