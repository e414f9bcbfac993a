"""Measures healing, defragmentation and maintenance windows, by replays through the real engine.

    python -m benchmarks.long_runs healing --seeds 10

The figures depend only on the seeds, not on the machine. docs/benchmarks.md has them.

In `healing`, three queues submit 200 jobs of 1 to 256 GPUs over about three weeks. All save their
work every 30 minutes; half restart whole, and half by member. In `defragmentation`, all jobs but
the whole-node ones are movable. In `windows`, the cordon starts one time limit ahead.
"""

import argparse
import random
import statistics
import time

import numpy as np
from msgspec.structs import replace

from gangline.model.maintenance import NodeWindow
from gangline.model.policy import Policy
from gangline.model.runs import RunOptions, RunRules
from gangline.offline.simulation import report, site, workload
from gangline.offline.simulation.machines import Failures, Span
from gangline.offline.simulation.replay import Replay
from gangline.offline.simulation.workload import Mix, Restart

HOUR, DAY = 3600, 86400
LARGE = 128

# About two thirds of the GPU time goes to jobs of 128 GPUs or more, which run for days.
TRAINING = Mix(
    percent_by_gpus={1: 15, 2: 8, 4: 8, 8: 30, 16: 12, 32: 10, 64: 8, 128: 6, 256: 3},
    median_seconds=DAY,
    sigma=1.0,
    longest_seconds=10 * DAY,
)
HEALING = {
    "all off": Policy(restart_hold_seconds=0),
    "restart holds": Policy(),
    "+ give-back": Policy(rules=RunRules(give_back_seconds=600)),
    "+ spares": Policy(rules=RunRules(give_back_seconds=600, max_spare_nodes=1)),
}


# Small jobs end at very different times, so each node is left with one or two.
FRAGMENTING = Mix(
    percent_by_gpus={1: 60, 2: 20, 4: 10, 8: 10},
    median_seconds=2 * HOUR,
    sigma=1.5,
    longest_seconds=3 * DAY,
)


def busy_jobs(where, count, seed, mix, backlog_seconds):
    """Work comes as fast as the cluster could do it at 95%, after a backlog at the start.

    Random arrivals would leave it idle for days on some seeds, when any policy heals at once.
    """
    jobs, due = [], -backlog_seconds
    for job in workload.synthetic(where, count, 1.0, seed, mix):
        jobs.append(replace(job, submit=max(round(due), 0)))
        due += job.gpus * job.run_time / (0.95 * where.gpus)
    return jobs


def training_jobs(where, seed):
    jobs, rng = busy_jobs(where, 200, seed, TRAINING, 4 * DAY), random.Random(seed)
    return [
        replace(
            job,
            restart=rng.choice(list(Restart)),
            options=RunOptions(checkpoint_seconds=1800, spare_nodes=int(job.gpus >= LARGE)),
        )
        for job in jobs
    ]


def healing(seeds):
    where = site.survey(site.synthetic(128))
    table("", "Failures", "Median", "Mean", "p95", "p95, whole", "p95, member", "Goodput", "Change")
    baseline = None
    for name, policy in HEALING.items():
        times, goodputs = {restart: [] for restart in Restart}, []
        for seed in seeds:
            jobs = training_jobs(where, seed)
            replay = run(
                where, policy, jobs, failures=Failures(node_mtbf_seconds=150 * DAY, seed=seed)
            )
            busy_until = jobs[-1].submit
            goodputs.append(report.goodput(where, replay, busy_until))
            for each in replay.histories.values():
                if each.job.gpus >= LARGE:
                    times[each.job.restart] += [b - a for a, b in each.outages if a < busy_until]
        baseline = baseline or goodputs
        both = [seconds for some in times.values() for seconds in some]
        spans = (
            np.median(both),
            np.mean(both),
            *(np.percentile(t, 95) for t in (both, *times.values())),
        )
        row(
            name,
            len(both),
            *map(minutes, spans),
            f"{statistics.mean(goodputs):.1%}",
            change(baseline, goodputs),
        )


def defragmentation(seeds):
    """One queue and one priority, so nothing else evicts. Nobody states a run time."""
    where = site.survey(site.synthetic(16))
    table("", "Mean wait, 8 GPUs", "Mean delay, smaller", "Moves for 100 jobs", "Work lost")
    for name, policy in {"off": Policy(), "on": Policy(rules=RunRules(defragment=True))}.items():
        histories = []
        for seed in seeds:
            jobs = [
                replace(
                    job,
                    queue="default",
                    priority=0,
                    stated_time=0.0,
                    options=RunOptions(checkpoint_seconds=1800, movable=job.gpus < 8),
                )
                for job in workload.synthetic(where, 800, 0.8, seed, FRAGMENTING)
            ]
            histories += run(where, policy, jobs).histories.values()
        lost = sum(each.job.gpus * run.lost for each in histories for run in each.runs)
        row(
            name,
            minutes(statistics.mean(each.waited for each in histories if each.job.gpus == 8)),
            minutes(statistics.mean(each.delay for each in histories if each.job.gpus < 8)),
            f"{100 * statistics.mean(len(each.runs) - 1 for each in histories):.1f}",
            f"{lost / sum(each.job.gpus * each.job.run_time for each in histories):.2%}",
        )


def windows(seeds):
    """One rack of four is needed for 4 hours after 30. No job may run longer than a day."""
    where, start, end = site.survey(site.synthetic(32)), 30 * HOUR, 34 * HOUR
    rack = frozenset(sorted(where.gpus_by_node)[:8])
    booked = replace(where, windows=[NodeWindow(key="rack", start=start, end=end, names=rack)])
    cases = {
        "no maintenance": (where, []),
        "cordon": (where, [Span(node, start - DAY, end) for node in sorted(rack)]),
        "window": (booked, []),
    }
    policy = Policy(rules=RunRules(max_run_seconds=DAY))
    mix = replace(workload.USUAL, median_seconds=HOUR, longest_seconds=DAY - HOUR)
    table("", "Idle GPU-hours, the rack", "The whole cluster", "GPU-hours run in the 4 hours")
    for name, (cluster, cordons) in cases.items():
        figures = []
        for seed in seeds:
            jobs = busy_jobs(where, 500, seed, mix, 8 * HOUR)
            assert jobs[-1].submit > end
            jobs = [replace(j, stated_time=min(j.stated_time, DAY)) for j in jobs if j.submit < end]
            replay = run(cluster, policy, jobs, cordons=cordons)
            idle = (
                8 * 24 * len(nodes) - gpu_hours(replay, nodes, start - DAY, start)
                for nodes in (rack, where.gpus_by_node)
            )
            figures.append((*idle, gpu_hours(replay, rack, start, end)))
        row(name, *(f"{mean:,.0f}" for mean in np.mean(figures, axis=0)))


def gpu_hours(replay, nodes, since, until):
    """Work that was lost counts as idle time, so that evicting cannot look like use."""
    return sum(
        each.job.gpus / each.job.pods * seconds / HOUR
        for each in replay.histories.values()
        for run in each.runs
        if (seconds := min(run.start + run.kept, until) - max(run.start, since)) > 0
        for node in run.nodes
        if node in nodes
    )


def minutes(seconds):
    return f"{seconds / 60:,.1f} min"


def run(where, policy, jobs, **conditions):
    replay = Replay(where, policy, **conditions)
    replay.run(jobs)
    stuck = [(each.job.name, each.problem) for each in replay.histories.values() if each.problem]
    assert not stuck, f"leaving out jobs that never finished would flatter the figures: {stuck}"
    return replay


def change(before, after):
    """The mean difference over the seeds, in percentage points, with its standard error."""
    points = [100 * (new - old) for old, new in zip(before, after, strict=True)]
    error = statistics.stdev(points) / len(points) ** 0.5 if len(points) > 1 else 0
    return f"{statistics.mean(points):+.1f} ± {error:.1f}" if any(points) else ""


def table(*titles):
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    experiments = {each.__name__: each for each in (healing, defragmentation, windows)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1)
    arguments = parser.parse_args()
    experiments[arguments.experiment](
        range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    )
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
