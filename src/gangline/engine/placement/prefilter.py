"""The cheap checks on a job's pods, made before any node is looked at."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from gangline.engine.ledger.ledger import Ledger
from gangline.engine.ledger.members import counted, lack, subgroup_of
from gangline.engine.ledger.records import Job, PodInfo
from gangline.engine.plugins.interface import PreFilter
from gangline.model.reasons import Reason, Refusal, Topic


class Ready(NamedTuple):
    kinds: dict[PodInfo, Hashable]  # the pods that may be placed, in order, and which are alike
    refusal: Refusal | None  # set when they are too few
    wake: tuple[Topic, ...]  # what the other pods wait for
    retry_at: float


def ready_pods(ledger: Ledger, job: Job, waiting: list[PodInfo], now: float) -> Ready:
    """Also leaves on each of the other pods the reason why it may not be placed."""
    prefilters = [plugin.prefilter for plugin in ledger.plugins if isinstance(plugin, PreFilter)]
    ledger.meter.add(4 * len(waiting))
    kinds: dict[PodInfo, Hashable] = {}
    held_up: list[PodInfo] = []
    retry_at = math.inf
    waiting.sort(key=lambda info: (-info.pod.task_priority, info.pod.rank, info.pod.name))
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


def _too_few(job: Job, kinds: dict[PodInfo, Hashable], held_up: list[PodInfo]) -> Refusal | None:
    members = counted(job) + list(kinds)
    lacking = lack(job, members)
    first = held_up[0] if held_up else None
    if first and first.refusal and not lack(job, members + held_up) and (lacking or not kinds):
        text = f"waits for pod {first.pod.name}: {first.refusal.message}"
        return Refusal(first.refusal.reason, text)
    if lacking:
        return Refusal(Reason.GANG_INCOMPLETE, f"the gang needs {lacking}")
    if job.group and job.group.subgroups:
        sizes: dict[object, int] = {}
        for member in members:
            subgroup = subgroup_of(member)
            sizes[subgroup] = sizes.get(subgroup, 0) + 1
        for info in list(kinds):
            subgroup = subgroup_of(info)
            if subgroup and sizes[subgroup] < (size := job.group.subgroups[subgroup[0]].size):
                text = f"its subgroup needs {size} pods and has {sizes[subgroup]}"
                info.refusal = Refusal(Reason.GANG_INCOMPLETE, text)
                del kinds[info]
        if (lacking := lack(job, counted(job) + list(kinds))) or not kinds:
            return Refusal(Reason.GANG_INCOMPLETE, f"the gang needs {lacking or 'whole subgroups'}")
    return None
