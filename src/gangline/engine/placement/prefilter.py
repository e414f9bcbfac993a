"""The cheap checks on a job's pods, made before any node is looked at."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import lack_in, lack_now
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import PreFilter, TimedPreFilter
from gangline.model.reasons import Reason, Refusal, Topic

# A job with more waiting pods than this has them all checked only so often, unless it may start.
_FEW_PODS, _SECONDS_PER_POD = 64, 0.005


class Ready(NamedTuple):
    kinds: dict[PodInfo, Hashable]  # the pods that may be placed, in order, and which are alike
    refusal: Refusal | None  # set when they are too few
    wake: tuple[Topic, ...]  # what the other pods wait for
    retry_at: float


def standing_refusal(job: Job, now: float) -> Refusal | None:
    """This says why a large gang waits without a look at its pods, where its counts suffice.

    Pods are created and ungated one at a time, and each gives the job a turn.
    """
    waiting, last = job.waiting_count, job.refusal
    grew, job.looked_at = waiting > job.looked_at, waiting
    if waiting <= _FEW_PODS:
        return None
    if last and now < job.next_look:
        members = job.members
        lacking = lack_in(job, members.ungated)
        if lacking and lack_in(job, members.present):
            return Refusal(Reason.GANG_INCOMPLETE, f"the gang needs {lacking}")
        if lacking and last.reason is Reason.GATED:
            return last
        if grew and last.reason is not Reason.GANG_INCOMPLETE and not lack_now(job):
            return last  # it is one more pod beyond the minimum, behind many that were refused
    job.next_look = now + _SECONDS_PER_POD * waiting
    return None


def ready_pods(ledger: Ledger, job: Job, waiting: list[PodInfo], now: float) -> Ready:
    """Also leaves on each of the other pods the reason why it may not be placed."""
    prefilters = _prefilters(ledger, now)
    ledger.meter.add(4 * len(waiting))
    kinds: dict[PodInfo, Hashable] = {}
    held_up: list[PodInfo] = []
    retry_at = math.inf
    if len(waiting) > 1:
        waiting.sort(key=lambda info: (-info.pod.task_priority, info.pod.rank, info.pod.name))
    if job.group and job.group.task_topology:
        waiting.sort(key=lambda info: info.precedence)
    for info in waiting:
        pod = info.pod
        if info.refusal and info.retry_at > now:
            retry_at = min(retry_at, info.retry_at)
        elif pod.gates:
            info.refusal = Refusal(Reason.GATED, f"held by the gates {', '.join(pod.gates)}")
        else:
            info.refusal = pod.refusal
            kind: list[Hashable] = [pod.shape]
            for prefilter in () if info.refusal else prefilters:
                token = prefilter(info)
                if type(token) is Refusal:
                    info.refusal = token
                    break
                kind.append(token)
            if info.refusal is None:
                kinds[info] = tuple(kind)
        if info.refusal:
            held_up.append(info)
    wake = tuple({topic: None for e in held_up if e.refusal for topic in e.refusal.wake})
    return Ready(kinds, _too_few(job, kinds, held_up), wake, retry_at)


def _prefilters(ledger: Ledger, now: float) -> list[Callable[[PodInfo], Refusal | Hashable]]:
    timed = [each.prefilter_at(now) for each in ledger.plugins_of(TimedPreFilter)]
    return [*[each.prefilter for each in ledger.plugins_of(PreFilter)], *filter(None, timed)]


def _too_few(job: Job, kinds: dict[PodInfo, Hashable], held_up: list[PodInfo]) -> Refusal | None:
    lacking = lack_now(job, kinds)
    first = held_up[0] if held_up else None
    if first and first.refusal and (lacking or not kinds) and not lack_now(job, [*kinds, *held_up]):
        text = f"waits for pod {first.pod.name}: {first.refusal.message}"
        return Refusal(first.refusal.reason, text)
    if lacking:
        return Refusal(Reason.GANG_INCOMPLETE, f"the gang needs {lacking}")
    if job.group and job.group.subgroups:
        subgroups = {info: subgroup for info in kinds if (subgroup := info.subgroup)}
        ready, counted = Counter(subgroups.values()), job.members.counted.sizes
        for info, subgroup in subgroups.items():
            has = ready[subgroup] + counted.get(subgroup, 0)
            if has < (size := job.group.subgroups[subgroup[0]].size):
                text = f"its subgroup needs {size} pods and has {has}"
                info.refusal = Refusal(Reason.GANG_INCOMPLETE, text)
                del kinds[info]
        if (lacking := lack_now(job, kinds)) or not kinds:
            return Refusal(Reason.GANG_INCOMPLETE, f"the gang needs {lacking or 'whole subgroups'}")
    return None
