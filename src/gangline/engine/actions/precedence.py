"""Which job comes before which: who may evict whom, and who may take room that is held."""

from collections.abc import Iterator

from msgspec import Struct

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Job
from gangline.engine.placement.gang import Gang
from gangline.engine.state import ClusterState
from gangline.model.groups import PriorityClass
from gangline.model.quantity import Resources

Tier = list[tuple[str, int]]  # queues and priorities that give way equally


def patience(state: ClusterState, job: Job) -> float:
    """How long the job waits before room is held for it."""
    own = job.group.max_wait_seconds if job.group else 0.0
    return own or state.ledger.policy.reserve_after_seconds


def seniority(state: ClusterState, job: Job) -> tuple[float, str]:
    return job.created + patience(state, job), job.key


def is_senior(state: ClusterState, job: Job, holder: Job) -> bool:
    """Whether an overdue job has the older claim to room that another has reserved."""
    equals = holder.reservation is not None and holder.priority == job.priority
    return equals and seniority(state, job) < seniority(state, holder)


def outranks(state: ClusterState, job: Job, holder: Job, charge: Resources, overdue: bool) -> bool:
    """Whether the job, which would pay `charge`, may take the room that is held for another."""
    queues, senior = state.queues, overdue and is_senior(state, job, holder)
    if holder.queue in (job.queue, "") or holder.queue not in queues.paths:
        return holder.priority < job.priority or senior
    if holder.reservation is None:  # the room that a reclaim freed is its queue's due
        return False
    if holder.priority < job.priority:
        return True
    entitled = queues.entitled(job.queue, charge)
    borrows = queues.borrows(holder.queue, job.queue, charge, nominated=True)
    # Age decides unless just one of the two would stay within its queue's share.
    return entitled if entitled == borrows else senior


def may_evict(gang: Gang) -> bool:
    group = gang.job.group
    named = gang.ledger.all(PriorityClass).get(group.priority_class or "") if group else None
    return (named is None or named.may_evict) and all(e.pod.may_evict for e in gang.pods)


def outranked(gang: Gang) -> list[Tier]:
    """The queues and priorities whose pods the gang may evict, in the order that they go."""
    ledger, queues, job = gang.ledger, gang.state.queues, gang.job
    others: dict[tuple[int, ...], Tier] = {}
    contested = ledger.policy.reclaim and any(q not in ("", job.queue) for q in ledger.accounts)
    if contested and queues.entitled(job.queue, gang.least_charge):
        for name, accounts in ledger.accounts.items():
            apart = queues.yields(name, job.queue) and queues.apart(name, job.queue)
            if apart and queues.borrows(name, job.queue, gang.least_charge):
                # Equal queues share a tier, so that the cheapest pods of any of them go.
                key = apart[0].priority, len(queues.apart(job.queue, name))
                for priority in (p for p, account in accounts.items() if account.used):
                    others.setdefault((*key, priority), []).append((name, priority))
    preempts = ledger.policy.preempt and has_known_priority(job, ledger)
    own = ledger.accounts[job.queue] if preempts else {}
    lower = sorted(priority for priority in own if priority < job.priority and own[priority].used)
    return [others[key] for key in sorted(others)] + [[(job.queue, p)] for p in lower]


def may_outrank(state: ClusterState, queue: str, priority: int, charge: Resources) -> bool:
    """False only if `outranked` names nobody."""
    accounts, queues, policy = state.ledger.accounts, state.queues, state.ledger.policy
    if queue not in queues.paths:
        return True
    lower = any(p < priority and own.used for p, own in accounts.get(queue, {}).items())
    return (policy.preempt and lower) or (
        policy.reclaim
        and queues.entitled(queue, charge)
        and any(queues.borrows(name, queue, charge) for name in accounts if name != queue)
    )


class Standing(Struct, frozen=True):
    """The topic of jobs that outrank nobody yet. One look at it answers for thousands of them."""

    queue: str
    priority: int
    resources: tuple[str, ...]


def outranking(state: ClusterState, standings: list[Standing]) -> Iterator[Standing]:
    """Those in which a job that asked for next to nothing may outrank somebody."""
    lost = set()
    for each in sorted(standings, key=lambda each: -each.priority):
        if (each.queue, each.resources) not in lost:
            if may_outrank(state, each.queue, each.priority, dict.fromkeys(each.resources, 0)):
                yield each
            else:  # nor may any lower priority
                lost.add((each.queue, each.resources))


def has_known_priority(job: Job, ledger: Ledger) -> bool:
    """Not while its class is missing, as it is when somebody replaces it to change its value."""
    name = job.group and job.group.priority_class
    return not name or name in ledger.all(PriorityClass)
