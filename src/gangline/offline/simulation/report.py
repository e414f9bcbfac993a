"""Compares policies on one workload. The structs here are the JSON that `simulate` prints."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.model.nodes import Topology
from gangline.model.policy import Policy
from gangline.offline.simulation.replay import History, Replay
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import SOFT, TimedJob

_SIZES = {"0-1": 1, "2-8": 8, "9-63": 63, "64+": math.inf}
_MOMENTS = 120
_HOUR = 3600
_Key = TypeVar("_Key", str, int)


class Variant(Struct, frozen=True):
    policy: Policy
    topology: Literal["as asked", "off", "one rack"] = "as asked"


def built_in(labels: tuple[str, ...], configured: Policy | None = None) -> dict[str, Variant]:
    """A configuration's pools and accelerators describe the cluster, so all policies share them."""
    site = configured or Policy()
    default = Policy(
        topology_labels=labels, pool_labels=site.pool_labels, accelerators=site.accelerators
    )
    return {
        "default": Variant(default),
        "no-reservations": Variant(replace(default, reservations=0)),
        "no-preemption": Variant(replace(default, preempt=False, reclaim=False)),
        "no-topology": Variant(replace(default, topology_by_default=False), "off"),
        "one-rack": Variant(default, "one rack"),
    }


class Waits(Struct, kw_only=True, rename="camel"):
    """How long some of the jobs that finished were queued."""

    jobs: int
    mean_wait_seconds: float
    median_wait_seconds: float
    p95_wait_seconds: float
    longest_wait_seconds: float
    mean_delay_seconds: float


class Size(Waits):
    gpus: str
    racks_spanned: float | None


class QueueWaits(Waits):
    queue: str
    gpu_hours: float  # of work that was kept


class PriorityWaits(Waits):
    priority: int


class QueueShare(Struct, rename="camel"):
    name: str
    fair_share_received: float


class PoolUse(Struct, rename="camel"):
    """What one queue used of a pool in which some queue has quota."""

    queue: str
    pool: str
    gpu_hours: float
    peak_gpus: float
    deserved: float | None
    capability: float | None


class Unfinished(Struct):
    name: str
    why: str


class Result(Struct, rename="camel"):
    policy: str
    utilisation: float
    fairness: float
    evictions: int
    lost_gpu_hours: float
    makespan_seconds: float
    mean_delay_seconds: float
    sizes: list[Size]
    waits_by_queue: list[QueueWaits]
    waits_by_priority: list[PriorityWaits]
    queues: list[QueueShare]
    pools: list[PoolUse]
    unfinished: list[Unfinished]
    # Means over equal steps from the start to the report's `timeline_seconds`.
    busy_gpus: list[float]
    waiting_gpus: list[float]


class Report(Struct, rename="camel"):
    nodes: int
    gpus: float
    racks: int
    jobs: int
    gpu_hours: float
    timeline_seconds: float
    results: list[Result]
    notes: list[str]


def compare(
    site: Site,
    jobs: list[TimedJob],
    variants: dict[str, Variant],
    progress: Callable[[str], None] = lambda _: None,
) -> Report:
    """`progress` is told the policy's name for each job that finishes."""
    replays = {}
    for name, variant in variants.items():
        replays[name] = Replay(site, variant.policy, partial(_wish, site, variant))
        replays[name].run(jobs, partial(progress, name))
    work, arrivals = sum(job.gpus * job.run_time for job in jobs), max(job.submit for job in jobs)
    # A stream of jobs is measured while it lasts, as the emptying afterwards says nothing.
    # What comes much faster than it can run is a backlog, and is measured until it is done.
    stream = arrivals if 2 * arrivals * site.gpus > work else None
    timeline = stream or max(_makespan(replay.histories.values()) for replay in replays.values())
    results = [_result(name, replay, site, stream, timeline) for name, replay in replays.items()]
    racks, hours = len(set(site.racks.values())), round(work / _HOUR, 1)
    return Report(site.nodes, site.gpus, racks, len(jobs), hours, timeline, results, site.notes[:])


def _wish(site: Site, variant: Variant, job: TimedJob) -> Topology | None:
    if variant.topology == "one rack" and job.topology == SOFT and 0 < job.gpus <= site.rack_gpus:
        return Topology(tier=site.rack_tier)
    return None if variant.topology == "off" else job.topology


def _makespan(histories: Iterable[History]) -> float:
    return max((run.end for history in histories for run in history.runs), default=0.0)


def _result(name: str, replay: Replay, site: Site, stream: float | None, timeline: float) -> Result:
    everything = replay.histories.values()
    done = [history for history in everything if not history.problem]
    runs = [(history.job.gpus, run) for history in everything for run in history.runs]
    kept = [(gpus, run.start, run.end) for gpus, run in runs if not run.evicted]
    lost = [gpus * (run.end - run.start) for gpus, run in runs if run.evicted]
    waits = [
        (h.job.gpus, since, run.start)
        for h in done
        for since, run in zip([h.job.submit, *(r.end for r in h.runs)], h.runs, strict=False)
    ]
    makespan = _makespan(everything)
    queues = [QueueShare(q, round(replay.had[q] / due, 4)) for q, due in replay.due.items() if due]
    return Result(
        policy=name,
        utilisation=round(_means(kept, stream or makespan, 1)[0] / site.gpus, 4),
        fairness=min((queue.fair_share_received for queue in queues), default=1.0),
        evictions=len(lost),
        lost_gpu_hours=round(sum(lost) / _HOUR, 1),
        makespan_seconds=makespan,
        mean_delay_seconds=_mean([history.delay for history in done]),
        sizes=_sizes(done, bool(site.racks)),
        waits_by_queue=[
            QueueWaits(queue, _gpu_hours(members), **_waits(members))
            for queue, members in _grouped(done, lambda job: job.queue)
        ],
        waits_by_priority=[
            PriorityWaits(priority, **_waits(members))
            for priority, members in _grouped(done, lambda job: job.priority)
        ],
        queues=queues,
        pools=[
            PoolUse(queue, pool, round(seconds / _HOUR, 1), most, *replay.quota(queue, pool))
            for queue, pools in replay.in_pools.items()
            for pool, (seconds, most) in sorted(pools.items())
        ],
        unfinished=[Unfinished(h.job.name, h.problem) for h in everything if h.problem],
        busy_gpus=_means([(gpus, run.start, run.end) for gpus, run in runs], timeline, _MOMENTS),
        waiting_gpus=_means(waits, timeline, _MOMENTS),
    )


def _means(spans: list[tuple[float, float, float]], until: float, steps: int) -> list[float]:
    """The mean GPUs that some (GPUs, start, end) spans hold in each step."""
    if not (spans and until):
        return [0.0] * steps
    gpus, starts, ends = np.array(spans, float).T
    edges = np.linspace(0, until, steps + 1)
    held = [float((gpus * (np.clip(edge, starts, ends) - starts)).sum()) for edge in edges]
    return [round(float(mean), 3) for mean in np.diff(held) * steps / until]


def _sizes(done: list[History], racks: bool) -> list[Size]:
    sizes = []
    for index, members in _grouped(done, lambda job: sum(job.gpus > n for n in _SIZES.values())):
        spanned = round(sum(h.runs[-1].racks for h in members) / len(members), 2)
        sizes.append(Size(list(_SIZES)[index], spanned if racks else None, **_waits(members)))
    return sizes


def _grouped(
    histories: list[History], key: Callable[[TimedJob], _Key]
) -> list[tuple[_Key, list[History]]]:
    groups: dict[_Key, list[History]] = {}
    for history in histories:
        groups.setdefault(key(history.job), []).append(history)
    return sorted(groups.items())


def _waits(members: list[History]) -> dict[str, Any]:
    waits = [history.waited for history in members]
    median, p95, longest = np.percentile(waits, (50, 95, 100)).round(1).tolist()
    return {
        "jobs": len(members),
        "mean_wait_seconds": _mean(waits),
        "median_wait_seconds": median,
        "p95_wait_seconds": p95,
        "longest_wait_seconds": longest,
        "mean_delay_seconds": _mean([history.delay for history in members]),
    }


def _gpu_hours(histories: list[History]) -> float:
    return round(sum(h.job.gpus * h.job.run_time for h in histories) / _HOUR, 1)


def _mean(values: list[float]) -> float:
    return round(sum(values) / len(values), 1) if values else 0.0
