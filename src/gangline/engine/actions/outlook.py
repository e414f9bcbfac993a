"""Says in words on what grounds a waiting job may evict, and what keeps it from its victims."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gangline.engine.actions.overshoot import overshoots
from gangline.engine.actions.precedence import may_evict
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.ledger.running import safe_until
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.pools import Choice
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.quota.entitlement import Entitlement
from gangline.engine.state import ClusterState
from gangline.engine.work import Cycle
from gangline.model.groups import DisruptionBudget
from gangline.model.selectors import matches
from gangline.model.wording import count

_VETOES_SHOWN = 8


def outlook(state: ClusterState, job: Job, now: float) -> list[str]:
    """This takes a pass over all pods. It says nothing unless other queues hold the job's nodes."""
    if not (gang := _ready_gang(state, job, now)):
        return []
    gang.want(max(gang.need.pods, 1))
    lines: list[str] = []
    choices: Sequence[Choice | None] = gang.choices
    for choice in choices or [None]:
        with gang.confined(choice):
            names = sorted({each.name for each in choice.filters.values()}) if choice else []
            where = f"on {' and '.join(names)}: " if names else ""
            lines += [where + line for line in _in_these_pools(gang)]
    return list(dict.fromkeys(lines))


def preempt_outlook(state: ClusterState, job: Job, now: float) -> list[str]:
    """This counts the pods of the job's own queue that hold its nodes, by what protects them."""
    if not (gang := _ready_gang(state, job, now)):
        return []

    def veto(info: PodInfo) -> str:
        if info.job.priority >= job.priority:
            return f"priority {info.job.priority} is not below its own"
        if not state.ledger.policy.preempt:
            return "preemption is turned off"
        if not may_evict(gang):
            return "its preemptionPolicy is Never"
        return _protection(gang, info) or "of lower priority, so they may be preempted"

    own = (info for info in _on_its_nodes(gang) if info.job.queue == job.queue)
    vetoes = Counter(veto(info) for info in own if info.job is not job).most_common(_VETOES_SHOWN)
    return [f"{count(pods, 'pod')} of queue {job.queue}: {text}" for text, pods in vetoes]


def _ready_gang(state: ClusterState, job: Job, now: float) -> Gang | None:
    ledger = state.ledger
    ready = ready_pods(ledger, job, job.waiting(), now)
    if ready.refusal or not ready.kinds or job.queue not in state.queues.paths:
        return None
    gang = Gang(state, Cycle(now), job, ready.kinds)
    if ledger.rules.in_use:
        state.running.refresh(gang.cycle.budget)
    return gang


def _on_its_nodes(gang: Gang) -> Iterator[PodInfo]:
    ceilings = [placer.ceiling() for placer in gang.placers]
    for info in gang.ledger.pods.values():
        if info.booking and info.placed and any(each[info.booking.row] for each in ceilings):
            yield info


def _in_these_pools(gang: Gang) -> Iterator[str]:
    ledger, queues, queue = gang.ledger, gang.state.queues, gang.job.queue
    others = [
        e for e in _on_its_nodes(gang) if e.job.queue != queue and e.job.queue in queues.paths
    ]
    if not others:
        return
    if not (ledger.policy.reclaim and may_evict(gang)):
        yield "its preemptionPolicy is Never" if ledger.policy.reclaim else "reclaim is turned off"
        return
    entitlement = Entitlement(queues, queue, gang.least_charge)
    if not entitlement.possible:
        yield f"it would take queue {queue} above its share, so it may not reclaim"
        return
    ground = "share by weight"
    if any(map(entitlement.is_stated, {info.job.queue for info in others})):
        ground = "guarantee" if entitlement.guaranteed else "deserved quota"
    yield f"it is within the {ground} of queue {queue}, so it may reclaim"
    spared = {
        job: _is_spared(gang, entitlement, info) for job, info in {e.job: e for e in others}.items()
    }
    vetoes = Counter((e.job.queue, _veto(gang, entitlement, e, spared[e.job])) for e in others)
    for (other, veto), pods in vetoes.most_common(_VETOES_SHOWN):
        yield f"{count(pods, 'pod')} of queue {other}: {veto}"


def _is_spared(gang: Gang, entitlement: Entitlement, info: PodInfo) -> bool:
    job = info.job
    going = [info] if job.placed > job.minimum else [e for e in job.pods.values() if e.placed]
    return overshoots(gang, entitlement, info, going)


def _veto(gang: Gang, entitlement: Entitlement, info: PodInfo, spared: bool) -> str:
    assert info.booking
    other = info.job.queue
    if not gang.state.queues.yields(other, gang.job.queue):
        return "the queue is not reclaimable"
    if entitlement.has_used_more(other):
        return "that queue has used far less of late"
    if entitlement.keeps_turn(info):
        return "started on that queue's turn, as it had used less"
    if not entitlement.against(other):
        return "the job has no claim against that part of the queue tree"
    if not entitlement.borrowed(other, info.booking.charge, lambda: gang.least_charge):
        return "within that queue's own share"
    if spared:
        return "a far larger gang of higher priority, which only a stated quota could reclaim"
    return _protection(gang, info) or "above that queue's share"


def _protection(gang: Gang, info: PodInfo) -> str:
    pod = info.pod
    if not info.evictable:
        return "not preemptable"
    if safe_until(info) > gang.cycle.now:
        return (
            "within its minimum run time"
            if info.job.protected_until > gang.cycle.now
            else "just started, or in a cooldown time"
        )
    for key, budget in gang.ledger.all(DisruptionBudget).items():
        covers = budget.selector is not None and matches(budget.selector, pod.labels)
        if covers and key.startswith(f"{pod.namespace}/") and budget.allowed <= 0:
            return f"PodDisruptionBudget {key} allows no disruption"
    return ""
