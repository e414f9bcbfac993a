"""Names the pods that keep a waiting job from cards that are free but scattered."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from gangline.engine.actions.attempt import Attempt, Turn
from gangline.engine.actions.bundles import is_torn, lost_with
from gangline.engine.actions.movable import Movable, vetoes
from gangline.engine.actions.move import REASONS
from gangline.engine.actions.precedence import may_evict
from gangline.engine.actions.relocation import Relocation, is_scattered, relocations
from gangline.engine.actions.victims import Candidates, budgets_of
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.placement.gang import Gang
from gangline.engine.placement.prefilter import ready_pods
from gangline.engine.state import ClusterState
from gangline.engine.work import SECOND, Budget, Cycle, OutOfWorkError
from gangline.model.wording import count, span

_OURS, _FOREIGN = 2, 3  # ranks, after that of a pod that may be moved
_MOST_WORK = 4 * SECOND


class Blocker(Struct):
    pod: str
    node: str
    to: str | None  # where a trial placed its successor
    vetoes: list[str]  # why it may not be moved


class Fragmentation(Struct):
    """The job would fit if these pods were elsewhere."""

    pods: list[Blocker]
    vetoes: list[str]  # why nothing is moved for this job, whatever the pods allow


class _AnyPods(Candidates):
    """These are all the pods that could ever leave a node, those that may be moved first."""

    def __init__(self, gang: Gang) -> None:
        running = self._running = gang.state.running
        movable = Movable(gang)
        self.size, self.loss = movable.size, movable.loss
        self.rank = np.full(running.size, math.inf)
        for info, slot in running.slots.items():
            if not info or info.job is gang.job or info.pod.placeholder:
                continue
            if info.pod.evictable or not info.pod.endless:
                self.rank[slot] = _OURS if info.pod.ours else _FOREIGN
        np.minimum(self.rank, movable.rank, out=self.rank)

    def bundle(self, info: PodInfo, level: float) -> Sequence[PodInfo]:
        return lost_with(self._running, info) if info.placed else (info,)

    def tears(self, returned: Sequence[PodInfo]) -> bool:
        jobs = {info.job for info in returned if info.placed and info.job.grouped}
        return any(is_torn(self._running, job) for job in jobs)


def in_the_way(state: ClusterState, job: Job, now: float) -> Fragmentation | None:
    """This takes a pass over all pods, and changes nothing."""
    ledger, reservation = state.ledger, job.reservation
    ready = ready_pods(ledger, job, job.waiting(), now)
    if ready.refusal or not ready.kinds or job.queue not in state.queues.paths:
        return None
    state.running.refresh(Budget())
    try:
        with ledger.trial():
            cycle = Cycle(now, Budget(ledger.meter, _MOST_WORK))
            return _find(Attempt(state, cycle, Turn(job, ready.kinds, ())))
    except OutOfWorkError:
        return None
    finally:
        job.reservation = reservation


def _find(attempt: Attempt) -> Fragmentation | None:
    gang, ledger = attempt.looking_ahead, attempt.ledger
    if gang.satisfied or attempt.refusal.reason not in REASONS or not is_scattered(gang):
        return None
    best = None
    for found in relocations(gang, _AnyPods(gang), attempt.find_room_in_any_pool, {}, {}):
        best = best if best and found.stuck else found
        if not found.stuck:
            break
    going = [info for info in best.plan.removed if info.placed] if best else []
    if not (best and going):
        return None
    spent = Counter(budget.key for info in going for budget in budgets_of(gang.state, info))
    names = {info: ledger.nodes.names[at.row] for info, at in best.destinations.items()}
    pods = [
        Blocker(e.pod.key, ledger.node_of(e), names.get(e), [*_of_pod(gang, e, best, spent)])
        for e in going
    ]
    return Fragmentation(sorted(pods, key=lambda e: (e.node, e.pod)), [*_of_job(gang, len(going))])


def _of_pod(gang: Gang, info: PodInfo, found: Relocation, spent: Counter[str]) -> Iterator[str]:
    yield from vetoes(gang, info)
    budgets = budgets_of(gang.state, info)
    for budget in budgets:
        if spent[budget.key] > budget.allowed:
            yield f"PodDisruptionBudget {budget.key} allows {count(budget.allowed, 'disruption')}"
    if len(budgets) > 1:
        yield "several PodDisruptionBudgets cover it, so the Eviction API refuses it"
    if info.pod.ours and info in found.stuck:
        yield "no other node has room for it"
    whole = sum(other.job is info.job for other in found.plan.removed) >= info.job.placed
    if whole and not gang.ledger.policy.evict_whole_gangs:
        yield "allowWholeBundle is false, and its job cannot spare it"


def _of_job(gang: Gang, pods: int) -> Iterator[str]:
    ledger, queue, now = gang.ledger, gang.job.queue, gang.cycle.now
    if not ledger.rules(queue).defragment:
        yield f"defragmentation is off for queue {queue}; an admin can turn it on"
    if not may_evict(gang):
        yield "its preemptionPolicy is Never"
    free_at = gang.state.moves.free_at(ledger, pods, now)
    if free_at == math.inf:
        yield f"podsPerHour is less than these {count(pods, 'pod')}"
    elif free_at > now:
        yield f"podsPerHour allows these moves in {span(free_at - now)}"
