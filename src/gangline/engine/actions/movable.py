"""Which running pods may be moved for a gang, and what moving each would cost."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gangline.engine.actions import lost_work
from gangline.engine.actions.victims import OVERRUN, Victims
from gangline.engine.ledger.homes import barring
from gangline.engine.ledger.nodes import Mask
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.ledger.running import safe_until
from gangline.engine.placement.gang import Gang
from gangline.engine.state import ClusterState
from gangline.model.groups import Queue
from gangline.model.holds import Hold
from gangline.model.wording import span

_LOOK_SECONDS = 10.0  # some pod or other is always about to save its work


def vetoes(gang: Gang, info: PodInfo) -> Iterator[str]:
    """This says why a running pod may not be moved for the gang, and what would let it."""
    state, ledger, now = gang.state, gang.ledger, gang.cycle.now
    pod, job, limits = info.pod, info.job, ledger.policy.defragmentation
    if not pod.ours or pod.placeholder:
        yield "it is room held for a pod to come" if pod.placeholder else "another scheduler's"
        return
    yield from standing_vetoes(state, info, gang.job.queue)
    if job.identity in ledger.all(Hold) or (job.identity and job.identity == gang.job.identity):
        yield "other pods of its owner are being replaced"
    if (until := safe_until(info)) == math.inf:
        yield "it is not preemptable" if pod.node else "it is only just being bound"
    elif until > now:
        yield f"it may not be evicted for another {span(until - now)}"
    if pod.terms and pod.terms.moved and (left := info.started + limits.cooldown_seconds - now) > 0:
        yield f"it has been moved before, and stays for another {span(left)}"
    if limits.max_lost_seconds and info in state.running.slots:
        slot = state.running.slots[info]
        table = state.running.table
        lost = lost_work.if_moved({k: v[slot : slot + 1] for k, v in table.items()}, now).item()
        if lost > limits.max_lost_seconds:
            yield f"it would lose {span(lost)} of work, which is more than maxLostWork"


def standing_vetoes(state: ClusterState, info: PodInfo, queue: str) -> Iterator[str]:
    """These vetoes on a move for a job of this queue also call off one that has been decided."""
    job = info.job
    if not (info.pod.replaceable and job.identity):
        yield "no controller would make it again"
    elif veto := state.moves.owner_veto(info):
        yield veto
    if job.waiting_count:
        yield "other pods of its job wait, and would take its new room"
    if not info.options.movable:
        yield "it is not marked gangline.io/movable"
    if not state.ledger.rules(job.queue).defragment and job.queue != queue:
        yield f"defragmentation is off for queue {job.queue}"
    if barred := _bars_successor(state, job):
        yield barred
    elif not state.queues.yields(job.queue, queue):
        yield f"queue {job.queue} is not reclaimable"


def _bars_successor(state: ClusterState, job: Job) -> str:
    """A bound pod runs on through these, but a new pod would wait whatever room there is."""
    group = job.group
    if job.grouped and (group is None or group.problem or group.unsupported):
        return "its PodGroup is missing, invalid or not supported"
    if job.named_queue != job.queue:
        return f"its successor would go to queue {job.named_queue}"
    if barring(state.ledger.all(Queue), job.queue, job.namespace):
        return f"its namespace may no longer use queue {job.queue}"
    refusal = state.queues.refusal(job.queue)
    return refusal.message if refusal else ""


class Movable(Victims):
    """Shares and priorities do not rank these, as each gets other room. Only the cost does."""

    def __init__(self, gang: Gang) -> None:
        super().__init__(gang, None, [])
        ledger, running, now = gang.ledger, gang.state.running, gang.cycle.now
        table, limits = running.table, ledger.policy.defragmentation
        gang.cycle.budget.spend(20 + running.size // 20 + 2 * len(running.accounts))
        # The columns rule out most pods at once. `vetoes` has the last word on the rest.
        accounts = running.accounts.items()
        willing = [index for (queue, _), index in accounts if ledger.rules(queue).defragment]
        marked = table["movable"] & ~table["releasing"] & np.isin(table["account"], willing)
        marked &= _fit_elsewhere(gang)
        rested = np.where(table["moved"], table["started"] + limits.cooldown_seconds, 0.0)
        ready, lost = np.maximum(table["safe_until"], rested), lost_work.if_moved(table, now)
        if limits.max_lost_seconds:
            left = table["checkpoints"] - lost
            saved = np.where(left > 0, now + np.maximum(left, _LOOK_SECONDS), math.inf)
            ready = np.maximum(ready, np.where(lost > limits.max_lost_seconds, saved, 0.0))
        self.rank[marked & (ready <= now)] = OVERRUN
        self.next_chance = float(ready[marked & (ready > now)].min(initial=math.inf))
        self.size, self.loss = lost_work.weighed(table, lost_work.factors(lost))

    def bundle(self, info: PodInfo, level: float) -> Sequence[PodInfo]:
        bundle = super().bundle(info, level)
        self._state.ledger.meter.add(10 * len(bundle))
        # The pods that another pod owns are deleted with it, and may never come back.
        stays = any(
            each.placed and (each.job is not info.job or any(vetoes(self._gang, each)))
            for each in bundle
        )
        return () if stays else bundle

    def _ranks_below(self, info: PodInfo) -> bool:
        return True

    def _queue_can_give(self, info: PodInfo, bundle: Sequence[PodInfo]) -> bool:
        return True


def _fit_elsewhere(gang: Gang) -> Mask:
    """Some other node has as many cards free as each of these pods has."""
    ledger, running = gang.ledger, gang.state.running
    fits = np.ones(running.size, bool)
    for name in filter(ledger.policy.is_accelerator, running.requests.keys() & ledger.free.keys()):
        free = np.maximum(ledger.free[name], 0) * ledger.nodes.usable
        best = int(free.argmax())
        second = np.delete(free, best).max(initial=0)
        fits &= running.requests[name] <= np.where(running.table["row"] == best, second, free[best])
    return fits
