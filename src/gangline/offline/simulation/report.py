"""Compares policies on one workload. The structs here are the JSON that `simulate` prints."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gangline.model.nodes import Topology
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from gangline.offline.simulation.machines import Failures
from gangline.offline.simulation.outcomes import History
from gangline.offline.simulation.replay import Replay
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import SOFT, TimedJob

_SIZES = {"0-1": 1, "2-8": 8, "9-63": 63, "64+": math.inf}
_RECOVERY_SIZES = {"0-8": 8, "9-127": 127, "128+": math.inf}
_MOMENTS = 120
_HOUR = 3600
_Key = TypeVar("_Key", str, int)


class Variant(Struct, frozen=True):
    policy: Policy
    topology: Literal["as asked", "off", "one rack"] = "as asked"
    about: str = "the configuration in this file"


def built_in(labels: tuple[str, ...], configured: Policy | None = None) -> dict[str, Variant]:
    """A configuration's pools and accelerators describe the cluster, so all policies share them."""
    site = configured or Policy()
    default = Policy(
        topology_labels=labels, pool_labels=site.pool_labels, accelerators=site.accelerators
    )
    return {
        "default": Variant(default, about="Gangline with no configuration file"),
        "no-reservations": Variant(
            replace(default, reservations=0), about="no room is reserved for a job that waits"
        ),
        "no-preemption": Variant(
            replace(default, preempt=False, reclaim=False),
            about="nothing is evicted, by preemption or reclaim",
        ),
        "no-topology": Variant(
            replace(default, topology_by_default=False), "off", "jobs' topology wishes are dropped"
        ),
        "one-rack": Variant(
            default, "one rack", "a gang that a rack could hold waits for one rack"
        ),
        "opportunistic": Variant(
            replace(default, rules=RunRules(opportunistic=True)),
            about="any job may run in reserved room, and is evicted when its holder can start",
        ),
        "oldest-first": Variant(
            replace(default, order_by_size=False), about="jobs go by age, whatever their size"
        ),
        "no-restart-holds": Variant(
            replace(default, restart_hold_seconds=0),
            about="a job that restarts does not keep its room",
        ),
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


class Recovery(Struct, rename="camel"):
    """How long jobs of one size took from a node's failure to running again."""

    gpus: str
    failures: int
    mean_seconds: float
    median_seconds: float
    p95_seconds: float
    longest_seconds: float


class Unfinished(Struct):
    name: str
    why: str


class Result(Struct, rename="camel"):
    policy: str
    about: str
    utilisation: float
    goodput: float
    fairness: float
    evictions: int
    evictions_by_purpose: dict[str, int]
    lost_gpu_hours: float
    stalled_gpu_hours: float  # that bound pods held while their job did no work
    node_failures: int
    recoveries: list[Recovery]
    finished_jobs: int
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
    # The same, to the report's `whole_run_seconds`.
    whole_run_busy_gpus: list[float]
    whole_run_waiting_gpus: list[float]


class Report(Struct, rename="camel"):
    nodes: int
    gpus: float
    racks: int
    jobs: int
    gpu_hours: float
    timeline_seconds: float
    results: list[Result]
    notes: list[str]
    whole_run_seconds: float
    last_submit_seconds: float
    failures: Failures | None
    input: str = ""


def compare(
    site: Site,
    jobs: list[TimedJob],
    variants: dict[str, Variant],
    progress: Callable[[str], None] = lambda _: None,
    failures: Failures | None = None,
) -> Report:
    """`progress` is told the policy's name for each job that finishes."""
    if failures:
        failures.check(site.nodes, max(job.submit + job.run_time for job in jobs))
    replays = {}
    for name, variant in variants.items():
        replays[name] = Replay(site, variant.policy, partial(_wish, site, variant), failures)
        replays[name].run(jobs, partial(progress, name))
    work, arrivals = sum(job.gpus * job.run_time for job in jobs), max(job.submit for job in jobs)
    # A stream of jobs is measured while it lasts, as the emptying afterwards says nothing.
    # What comes much faster than it can run is a backlog, and is measured until it is done.
    stream = arrivals if 2 * arrivals * site.gpus > work else None
    whole = max(_makespan(replay.histories.values()) for replay in replays.values())
    return Report(
        nodes=site.nodes,
        gpus=site.gpus,
        racks=len(set(site.racks.values())),
        jobs=len(jobs),
        gpu_hours=round(work / _HOUR, 1),
        timeline_seconds=stream or whole,
        results=[
            _result(name, variants[name], replay, site, stream, whole)
            for name, replay in replays.items()
        ],
        notes=site.notes[:],
        whole_run_seconds=whole,
        last_submit_seconds=arrivals,
        failures=failures,
    )


def goodput(site: Site, replay: Replay, until: float) -> float:
    """This is the share of the working nodes' GPU time that went to work that was kept."""
    down = [(site.gpus_by_node[s.node], s.start, s.end) for s in replay.machines.outages]
    working = site.gpus - _means(down, until, 1)[0]
    return round(_means(_kept(replay), until, 1)[0] / working, 4) if working > 0 else 0.0


def _kept(replay: Replay) -> list[tuple[float, float, float]]:
    histories = replay.histories.values()
    return [(h.job.gpus, run.start, run.start + run.kept) for h in histories for run in h.runs]


def _wish(site: Site, variant: Variant, job: TimedJob) -> Topology | None:
    if variant.topology == "one rack" and job.topology == SOFT and 0 < job.gpus <= site.rack_gpus:
        return Topology(tier=site.rack_tier)
    return None if variant.topology == "off" else job.topology


def _makespan(histories: Iterable[History]) -> float:
    return max((run.end for history in histories for run in history.runs), default=0.0)


def _result(
    name: str, variant: Variant, replay: Replay, site: Site, stream: float | None, whole: float
) -> Result:
    everything = replay.histories.values()
    done = [history for history in everything if not history.problem]
    runs = [(history.job.gpus, run) for history in everything for run in history.runs]
    busy = [(gpus, run.start, run.end) for gpus, run in runs]
    stalled = replay.bound_gpu_seconds - sum(gpus * (end - start) for gpus, start, end in busy)
    evictions = Counter(str(run.cause) for _, run in runs if run.evicted)
    waits = [
        (h.job.gpus, since, run.start)
        for h in done
        for since, run in zip([h.job.submit, *(r.end for r in h.runs)], h.runs, strict=False)
    ]
    makespan = _makespan(everything)
    queues = [QueueShare(q, round(replay.had[q] / due, 4)) for q, due in replay.due.items() if due]
    return Result(
        policy=name,
        about=variant.about,
        utilisation=round(_means(_kept(replay), stream or makespan, 1)[0] / site.gpus, 4),
        goodput=goodput(site, replay, stream or makespan),
        fairness=min((queue.fair_share_received for queue in queues), default=1.0),
        evictions=evictions.total(),
        evictions_by_purpose=dict(evictions),
        lost_gpu_hours=round(max(sum(gpus * run.lost for gpus, run in runs), 0.0) / _HOUR, 1),
        stalled_gpu_hours=round(max(stalled, 0.0) / _HOUR, 1),
        node_failures=sum(span.start < makespan for span in replay.machines.outages),
        recoveries=_recoveries([history for history in everything if history.outages]),
        finished_jobs=len(done),
        makespan_seconds=makespan,
        mean_delay_seconds=_mean([history.delay for history in done]),
        sizes=_sizes(done, site.racks),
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
        busy_gpus=_means(busy, stream or whole, _MOMENTS),
        waiting_gpus=_means(waits, stream or whole, _MOMENTS),
        whole_run_busy_gpus=_means(busy, whole, _MOMENTS),
        whole_run_waiting_gpus=_means(waits, whole, _MOMENTS),
    )


def _means(spans: Sequence[tuple[float, float, float]], until: float, steps: int) -> list[float]:
    """The mean GPUs that some (GPUs, start, end) spans hold in each step."""
    if not (spans and until):
        return [0.0] * steps
    gpus, starts, ends = np.array(spans, float).T
    edges = np.linspace(0, until, steps + 1)
    held = [float((gpus * (np.clip(edge, starts, ends) - starts)).sum()) for edge in edges]
    return [round(float(mean), 3) for mean in np.diff(held) * steps / until]


def _sizes(done: list[History], racks: dict[str, str]) -> list[Size]:
    sizes = []
    for name, members in _by_size(done, _SIZES):
        spans = [len({racks.get(node, node) for node in h.runs[-1].nodes}) for h in members]
        spanned = round(sum(spans) / len(spans), 2) if racks else None
        sizes.append(Size(name, spanned, **_waits(members)))
    return sizes


def _recoveries(struck: list[History]) -> list[Recovery]:
    recoveries = []
    for name, members in _by_size(struck, _RECOVERY_SIZES):
        times = [again - failed for history in members for failed, again in history.outages]
        percentiles = np.percentile(times, (50, 95, 100)).round(1).tolist()
        recoveries.append(Recovery(name, len(times), _mean(times), *percentiles))
    return recoveries


def _by_size(histories: list[History], sizes: dict[str, float]) -> list[tuple[str, list[History]]]:
    classes = _grouped(histories, lambda job: sum(job.gpus > most for most in sizes.values()))
    return [(list(sizes)[index], members) for index, members in classes]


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
