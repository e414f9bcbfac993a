"""Seeded hard jobs on full clusters, through the whole core: `python -m benchmarks.hard_jobs`.

It reports how long the loop was held, and how many jobs started. A hold is the CPU time of one
step with the task work after it, of one received change, or of one reply. Each job meets its
cluster alone, and has started if its minimum is bound within ten simulated minutes. Loading a
cluster is not counted. Deleting the job and putting its victims back is.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gangline
from benchmarks.harness.full_cluster import FullCluster
from tests.support import hard_jobs

AIM_SECONDS = 0.25
OUTCOMES = ("started", "reserved", "waiting", "capped", "failed")


class Capped(BaseException):
    """Not an Exception, which the core would contain."""


@contextmanager
def cpu_limit(seconds):
    reached = []

    def stop(*_):
        reached.append(True)
        raise Capped

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        if reached:  # a core that is stopped halfway may raise something else as it unwinds
            raise Capped


def measure(cluster, job, cap):
    result = {name: getattr(job, name) for name in ("seed", "nodes", "kind", "outlook", "pods")}
    try:
        with cpu_limit(cap):
            outcome, seconds = cluster.run(job)
        result |= {"outcome": outcome, "seconds": seconds, "victims": cluster.victims}
        result["reason"] = "" if outcome == "started" else cluster.reason(job)
        cluster.restore(job)
    except Capped:
        result["outcome"] = "capped"
    except Exception as error:
        traceback.print_exc()
        result |= {"outcome": "failed", "reason": repr(error)}
    result["per unit"] = cluster.microseconds_per_unit(least=15_000)
    holds = cluster.take_holds()
    result["cpu"] = sum(map(sum, holds.values()))
    result["steps"] = len(holds["step"])
    result["longest"] = {name: max(seconds, default=0) for name, seconds in holds.items()}
    result["hold"] = max(result["longest"].values())
    return result


def run(seeds, options):
    results, cluster = [], None
    jobs = [job for job in map(hard_jobs.job, seeds) if job.nodes <= options.max_nodes]
    for nodes in sorted({job.nodes for job in jobs}):
        for job in (job for job in jobs if job.nodes == nodes):
            cluster = cluster or FullCluster(nodes)
            results.append(result := measure(cluster, job, options.cap))
            if result["outcome"] in ("capped", "failed"):  # the core was stopped halfway
                cluster = None
            if options.verbose:
                print(describe(result), result.get("reason", "")[:200], file=sys.stderr)
        cluster = None
    return sorted(results, key=lambda result: result["seed"])


def run_other(checkout, options):
    """The same jobs and the same harness, on another revision's sources."""
    source = (checkout / "src").resolve()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks.hard_jobs", *options.seeds]
        command += [f"--max-nodes={options.max_nodes}", f"--cap={options.cap}", f"--json={file}"]
        subprocess.run(
            command + ["--verbose"] * options.verbose,
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONPATH": str(source)},
            stdout=subprocess.DEVNULL,
            check=False,  # jobs that failed are in its results
        )
        other = json.loads(file.read_text())
    if Path(other["source"]) != source:
        sys.exit(f"--against: the run used {other['source']}, not {source}")
    return other["results"]


def describe(result):
    return (
        "seed {seed}: {kind}, {outlook}, {pods} pods on {nodes} nodes: {outcome}; "
        "longest hold {hold:.3f} s, {cpu:.2f} s in {steps} steps"
    ).format(**result)


def figures(results):
    def holds(some):
        quantiles = np.percentile([result["hold"] for result in some], [50, 99, 100])
        return " / ".join(f"{1000 * seconds:,.0f}" for seconds in quantiles)

    counts = Counter(result["outcome"] for result in results)
    rows = {"jobs": len(results)} | {outcome: counts[outcome] for outcome in OUTCOMES}
    rows["pods evicted"] = sum(result.get("victims", 0) for result in results)
    rows["CPU s in the core"] = f"{sum(result['cpu'] for result in results):.1f}"
    for name in ("step", "receive", "reply"):
        rows[f"longest {name}, ms"] = f"{1000 * max(r['longest'][name] for r in results):,.0f}"
    ratios = [ratio for result in results for ratio in result.get("per unit", ())]
    spread = f"{np.median(ratios):.1f} / {max(ratios):.1f}" if ratios else "-"
    rows["CPU µs for a unit of work: p50 / max"] = spread
    over = sum(result["hold"] > AIM_SECONDS for result in results)
    rows[f"jobs with a hold over {1000 * AIM_SECONDS:.0f} ms (aim: 0)"] = over
    rows["a job's longest hold, ms: p50 / p99 / max"] = holds(results)
    for nodes in sorted({result["nodes"] for result in results}):
        rows[f"  on {nodes:,} nodes"] = holds([r for r in results if r["nodes"] == nodes])
    return rows


def report(columns):
    tables = [figures(results) for results in columns.values()]
    print(" " * 44 + "".join(f"{name:>28}" for name in columns))
    for row in tables[0]:
        print(f"{row:44}" + "".join(f"{table[row]:>28}" for table in tables))
    started = {
        name: {result["seed"] for result in results if result["outcome"] == "started"}
        for name, results in columns.items()
    }
    for name, results in columns.items():
        print(f"\nThe longest holds of {name}:")
        for result in sorted(results, key=lambda result: -result["hold"])[:5]:
            print(f"  {describe(result)}")
        if len(columns) > 1:
            alone = started[name] - set.intersection(*started.values())
            print(f"  started only here: {', '.join(map(str, sorted(alone))) or 'none'}")


def seeds_of(words):
    ranges = (word.partition("-") for word in words)
    return sorted({s for a, _, b in ranges for s in range(int(a), int(b or a) + 1)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", default=["0-499"], help="such as 7 or 0-99 (default: 0-499)")
    add("--max-nodes", type=int, default=max(hard_jobs.SIZES), help="skip larger clusters")
    add("--cap", type=float, default=30, help="CPU seconds after which a job is given up")
    add("--json", type=Path, metavar="FILE", help="write the result of each seed")
    add("--against", type=Path, metavar="PATH", help="also run this checkout of another revision")
    add("-v", "--verbose", action="store_true", help="print each job as it ends")
    options = parser.parse_args()
    if options.against and not (options.against / "src/gangline").is_dir():
        parser.error(f"--against: {options.against} has no src/gangline")
    try:
        seeds = seeds_of(options.seeds)
    except ValueError:
        parser.error("a seed is a number, or a range such as 0-99")
    results = run(seeds, options)
    if not results:
        parser.error("none of these seeds has a cluster within --max-nodes")
    columns = {"this revision": results}
    saved = {"source": str(Path(gangline.__file__).resolve().parents[1]), "results": results}
    if options.against:
        saved["against"] = columns["the other"] = run_other(options.against, options)
    if options.json:
        options.json.write_text(json.dumps(saved, indent=1))
    report(columns)
    return any(result["outcome"] == "failed" for result in results)


if __name__ == "__main__":
    sys.exit(main())
