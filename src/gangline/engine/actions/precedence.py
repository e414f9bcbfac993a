"""Which job comes before which: who may evict whom, and who may take room that is held."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from msgspec import Struct

from gangline.engine.actions.fair_order import goes_first
from gangline.engine.actions.idle import entitlement_of
from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.records import Job, Least, PodInfo
from gangline.engine.placement.charges import least_of
from gangline.engine.placement.gang import Gang
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.state import ClusterState
from gangline.model.groups import PriorityClass
from gangline.model.quantity import Resources, base_of

Tier = list[tuple[str, int]]  # queues and priorities that give way equally


def patience(state: ClusterState, job: Job) -> float:
    """How long the job waits before room is held for it."""
    own = job.group.max_wait_seconds if job.group else 0.0
    return own or state.ledger.policy.reserve_after_seconds


def is_senior(state: ClusterState, job: Job, holder: Job, overdue: bool) -> bool:
    """This says whether a job has the better claim to room that one of its priority has reserved.

    Once the holder may not be passed any more, the job must be overdue too.
    """
    equals = holder.reservation is not None and holder.priority == job.priority
    if equals and job.queue == holder.queue and job.ranks != holder.ranks:
        return job.ranks < holder.ranks
    by_use = goes_first(state, job, holder) if equals and job.queue == holder.queue else None
    if by_use is not None:
        return by_use
    own, other = job.seniority, holder.seniority
    return (
        equals and (overdue or other.passable) and (own.order, job.key) < (other.order, holder.key)
    )


def outranks(
    state: ClusterState,
    job: Job,
    holder: Job,
    overdue: bool,
    entitlements: Callable[[], list[Entitlement]] | None,
) -> bool:
    """This says whether the job may take the room that is held for another.

    `entitlements` gives the job's in each pool that it may use. None stands for having none.
    """
    queues, senior = state.queues, is_senior(state, job, holder, overdue)
    if holder.queue in (job.queue, "") or holder.queue not in queues.paths:
        return holder.priority < job.priority or senior
    if holder.reservation is None:  # the room that a reclaim freed is its queue's due
        return False
    if holder.priority < job.priority:
        return True
    by_use = goes_first(state, job, holder)
    if entitlements is None:
        return senior if by_use is None else by_use
    stated = any(queue.stated for queue in queues.apart(job.queue, holder.queue))
    if by_use is not None:
        return by_use or (stated and any(each.is_stated(holder.queue) for each in entitlements()))
    booking = next(iter(state.ledger.nominations[holder])).booking
    charge = booking.charge if booking else {}
    entitled = [each for each in entitlements() if each.against(holder.queue)]
    borrows = any(
        each.borrowed(holder.queue, charge, lambda: charge, nominated=True)
        for each in entitled or entitlements()[:1]
    )
    # Seniority decides unless just one of the two would stay within its queue's share.
    return bool(entitled) if bool(entitled) == borrows else senior


def may_displace(state: ClusterState, job: Job, holder: Job, least: Least) -> bool:
    """This is `outranks` for a parked job, with whatever pool and idle room would favour it."""

    def entitlements() -> list[Entitlement]:
        state.ledger.meter.add(40 + len(state.ledger.accounts))
        charge = least_in_a_pool(state, job, least)
        possible = possible_entitlements(state, job.queue, charge)
        return possible or [Entitlement(state.queues, job.queue, charge)]

    known = job.queue in state.queues.paths
    return not known or outranks(state, job, holder, least.overdue, cache(entitlements))


def least_in_a_pool(state: ClusterState, job: Job, least: Least) -> Resources:
    """Any part of what several pods cost may fall in one pool."""
    apart = state.queues.pooled and (least.several_kinds or job.waiting_count > 1)
    return dict.fromkeys(least.charge, 0) if apart else least.charge


def may_pass(state: ClusterState, job: Job, pods: Iterable[PodInfo], head: Job) -> bool:
    """This says whether a job may pass an overdue job of its queue that waits for quota.

    A job within the queue's stated quota may, unless the queue's own pods hold what the other
    lacks. Only then does holding later jobs back bring its start closer.
    """
    queues, needed = state.queues, _least_charge(head, head.waiting())
    for limit in queues.limits(job.queue):
        if limit.left < needed.get(base_of(limit.resource), 0):
            freed = limit.left + queues.used(job.queue, limit.resource)
            if freed >= needed[base_of(limit.resource)]:
                return False
    entitlements = possible_entitlements(state, job.queue, _least_charge(job, pods))
    return any(each.stated for each in entitlements)


def _least_charge(job: Job, pods: Iterable[PodInfo]) -> Resources:
    return least_of([(info.charge, 1) for info in pods], max(job.minimum - job.placed, 1))


def may_evict(gang: Gang) -> bool:
    return allows_evicting(gang.ledger, gang.job, gang.pods)


def allows_evicting(ledger: Ledger, job: Job, pods: Iterable[PodInfo]) -> bool:
    group = job.group
    named = ledger.all(PriorityClass).get(group.priority_class or "") if group else None
    allowed = (group is None or group.may_evict) and (named is None or named.may_evict)
    return allowed and all(e.pod.may_evict for e in pods)


def borrowers(gang: Gang, entitlement: Entitlement) -> list[Tier]:
    """This returns the other queues whose pods the gang may evict, in the order that they go."""
    ledger, queues, job = gang.ledger, gang.state.queues, gang.job
    tiers: dict[tuple[int, ...], Tier] = {}
    scarce = cache(lambda: _scarce(gang))
    for name, accounts in ledger.accounts.items():
        holding = [priority for priority, account in accounts.items() if account.used]
        if not holding or name in ("", job.queue) or not queues.yields(name, job.queue):
            continue
        gang.cycle.budget.spend(40)
        if entitlement.against(name) and entitlement.may_borrow(name, scarce):
            # Equal queues share a tier, so that the cheapest pods of any of them go.
            apart, kin = queues.apart(name, job.queue), len(queues.apart(job.queue, name))
            key = not entitlement.is_plain_borrower(name), apart[0].priority, kin
            for priority in holding:
                tiers.setdefault((*key, priority), []).append((name, priority))
    return [tiers[key] for key in sorted(tiers)]


def quota_holders_last(
    state: ClusterState, entitlement: Entitlement, tiers: list[Tier]
) -> list[Tier]:
    """This gives another order to try for a job within its stated quota, if there is one.

    A queue with a quota gives only its excess. The cheapest victims may spend that on one node,
    which another queue's pods could have freed, and leave none for the next.
    """
    keeps = {
        name: any(queue.stated for queue in state.queues.apart(name, entitlement.queue))
        for tier in tiers
        for name, _ in tier
    }
    if not entitlement.stated or len(set(keeps.values())) < 2:
        return []
    split = ([e for e in tier if keeps[e[0]] == last] for last in (False, True) for tier in tiers)
    reordered = list(filter(None, split))
    return [] if reordered == tiers else reordered


def _scarce(gang: Gang) -> set[str]:
    """The gang could lack these on some node, however many of its pods went there."""
    scarce, free = gang.short_of_quota(), gang.ledger.free
    for placer in gang.placers:
        ceiling, requests = placer.ceiling(), placer.sample.pod.shape.requests
        if not placer.exact:  # cards, devices and affinity are not counted in the columns
            scarce.update(placer.sample.charge)
        scarce.update(
            name
            for name, units in requests.items()
            if name in free and ((free[name] // units < ceiling) & (ceiling > 0)).any()
        )
    return scarce or set(gang.least_charge)


def lower_priorities(gang: Gang) -> list[Tier]:
    """This returns the priorities in its own queue that the gang may evict, lowest first."""
    ledger, queues, job = gang.ledger, gang.state.queues, gang.job
    if not (ledger.policy.preempt and has_known_priority(job, ledger)):
        return []
    own = ledger.accounts[job.queue]
    lower = sorted(priority for priority in own if priority < job.priority and own[priority].used)
    if lower and gang.satisfied:  # spare pods evict only to keep their queue's share for themselves
        staying = [account for priority, account in own.items() if priority >= job.priority]
        entitlement = entitlement_of(gang)
        for name in queues.counted(job.queue, gang.least_charge):
            held = sum(account.claims(name) for account in staying)
            if held + gang.least_charge[name] > entitlement.share(name):
                return []
    return [[(job.queue, priority)] for priority in lower]


def possible_entitlements(state: ClusterState, queue: str, charge: Resources) -> list[Entitlement]:
    """The pool that a job would go to is not known, so there is one for each that could apply."""
    queues = state.queues
    charges = [charge]
    charges += [{**charge, r: charge[base_of(r)]} for r in queues.pooled if base_of(r) in charge]
    return [each for one in charges if (each := Entitlement(queues, queue, one)).possible]


def may_outrank(state: ClusterState, queue: str, priority: int, charge: Resources) -> bool:
    """False is certain: such a job may evict nobody."""
    accounts, queues, policy = state.ledger.accounts, state.queues, state.ledger.policy
    if queue not in queues.paths:
        return True
    if policy.preempt and any(p < priority and a.used for p, a in accounts.get(queue, {}).items()):
        return True

    def others() -> Iterator[str]:
        names = (name for name in accounts if name not in ("", queue))
        return (name for name in names if any(each.used for each in accounts[name].values()))

    return (policy.reclaim and any(others())) and any(
        queues.yields(name, queue) and each.against(name) and each.may_borrow(name, lambda: charge)
        for each in possible_entitlements(state, queue, charge)
        for name in others()
    )


class Standing(Struct, frozen=True):
    """The topic of jobs that outrank nobody yet. One look at it answers for thousands of them."""

    queue: str
    priority: int
    resources: tuple[str, ...]


def outranking(state: ClusterState, standings: list[Standing]) -> Iterator[Standing]:
    """This yields those in which a job, if it were small enough, could evict somebody."""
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
