"""Waits on Microsoft's ITP traces: `python -m benchmarks.waits [TRACE:NODES...]`.

The traces are those of Gu et al., "ElasticFlow" (ASPLOS 2023). Each is replayed through the real
engine, as `gangline simulate` does, and under a baseline: EASY backfill where run times are
stated, and FIFO where they are not. The command fails if a target is missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import baselines
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from gangline.offline.simulation import job_table, report, site, workload
from tests.support.upstream import UPSTREAM

TRACES = ("cluster02:16", "cluster04:80", "cluster06:16")
# Whether run times are stated, our policy, its baseline, and the target for the mean delay.
CASES = {
    "stated": (True, Policy(), baselines.easy, 0.6),
    "unstated": (False, Policy(), baselines.fifo, 0.65),
    "opportunistic": (False, Policy(rules=RunRules(opportunistic=True)), baselines.fifo, 0.45),
}
SIZES = {"0-1": (0, 1), "2-8": (1, 8), "9-63": (8, 63), "64+": (63, np.inf)}
COLUMNS = ("mean", "64+ p95", *SIZES)
MOST_RATIO, MOST_LOST = 1.1, 0.02
HOUR = 3600


def of_baseline(policy, jobs, nodes):
    """The figures are the COLUMNS, in seconds."""
    waits, gpus = np.array(baselines.waits(policy, jobs, nodes)), np.array([j.gpus for j in jobs])
    by_size = {name: waits[(gpus > low) & (gpus <= high)] for name, (low, high) in SIZES.items()}
    figures = {name: each.mean() for name, each in by_size.items() if len(each)}
    if "64+" in figures:
        figures["64+ p95"] = np.percentile(by_size["64+"], 95)
    return {"mean": waits.mean(), **figures}


def of_engine(policy, jobs, cluster):
    """This returns the same figures, and the part of the work that was lost."""
    compared = report.compare(cluster, jobs, {"gangline": report.Variant(policy)})
    (result,) = compared.results
    assert not result.unfinished, result.unfinished[0]
    figures = {size.gpus: size.mean_delay_seconds for size in result.sizes}
    if "64+" in figures:
        figures["64+ p95"] = result.sizes[-1].p95_wait_seconds
    lost = result.lost_gpu_hours / compared.gpu_hours
    return {"mean": result.mean_delay_seconds, **figures}, lost


def show(name, figures, unit=1, rest=""):
    cells = (f"{figures[c] / unit:9.2f}" if c in figures else " " * 9 for c in COLUMNS)
    print(f"{name:30}{''.join(cells)}  {rest}", flush=True)


def measure(case, traces, seed):
    """This prints one case, and returns the targets that it misses."""
    stated, policy, baseline, target = CASES[case]
    ratios, missed = {}, []
    for name, cluster, jobs in traces:
        timed = workload.with_stated_times(jobs, seed) if stated else jobs
        theirs, began = of_baseline(baseline, timed, cluster.nodes), time.process_time()
        ours, lost = of_engine(policy, timed, cluster)
        show(f"{name} {baseline.__name__}", theirs, HOUR)
        show(f"{name} {case}", ours, HOUR, f"{lost:.2%} lost, {time.process_time() - began:.0f} s")
        for column in ours:  # a minute more on both sides, as nobody may have waited at all
            ratios.setdefault(column, []).append((ours[column] + 60) / (theirs[column] + 60))
        missed += [f"{case}: lost work on {name}"] * (lost >= MOST_LOST)
    means = {column: statistics.geometric_mean(each) for column, each in ratios.items()}
    show(f"{case} / {baseline.__name__}", means, rest="geometric mean of the ratios\n")
    limits = dict.fromkeys(COLUMNS, MOST_RATIO) | {"mean": target}
    return missed + [f"{case}: {c}" for c, ratio in means.items() if ratio > limits[c]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE:NODES", default=TRACES)
    parser.add_argument("--folder", type=Path, default=UPSTREAM / "traces" / "itp")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--seed", type=int, default=0, help="for the stated times")
    parser.add_argument("--baselines", action="store_true", help="run only the three baselines")
    options = parser.parse_args()

    def load(text):
        name, _, nodes = text.partition(":")
        path = options.folder / f"{name}.csv"
        try:
            cluster = site.survey(site.synthetic(int(nodes)))
            jobs, _ = job_table.read(path.read_bytes(), str(path), cluster)
        except (OSError, ValueError, InvalidError) as error:
            parser.error(f"{text}: {error}; --folder must hold microsoft/elasticflow-traces' files")
        return name, cluster, [job for job in jobs if job.gpus <= cluster.gpus]

    traces = [load(text) for text in options.traces]
    print(f"{'delay in hours, by GPUs':30}{''.join(f'{column:>9}' for column in COLUMNS)}")
    if options.baselines:
        for name, cluster, jobs in traces:
            timed = workload.with_stated_times(jobs, options.seed)
            for policy in (baselines.fifo, baselines.greedy, baselines.easy):
                show(f"{name} {policy.__name__}", of_baseline(policy, timed, cluster.nodes), HOUR)
    elif missed := [m for c in options.case or CASES for m in measure(c, traces, options.seed)]:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
