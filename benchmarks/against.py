"""The engine against another checkout's: `python -m benchmarks.against CHECKOUT [CASE...]`.

Each round runs a case once in each checkout, in a process of its own. A figure is the CPU time
spent deciding, which leaves out loading and taking in the echoes of binds and evictions. That of
`simulate` is the whole command's. Without a checkout, this shows how `steady` grows.
"""

import argparse
import csv
import gc
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

# Every release has these here, wherever it defines them.
from benchmarks.engine import GPU, WORKER, Scene, cluster, full, gang, node, pod, queue

MODEL = "nvidia.com/gpu.product"
SIZES = [(1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (4, 8), (4, 2)]  # pods, and GPUs of each


def deciding(scene, work):
    decide, seconds = scene.engine.decide, 0.0

    def timed(now):
        nonlocal seconds
        began = time.process_time()
        decision = decide(now)
        seconds += time.process_time() - began
        return decision

    scene.engine.decide = timed
    gc.collect()
    work()
    return seconds


def singles():
    scene = Scene(cluster(5000), [pod(f"p{i}", gpus=1, **WORKER) for i in range(10_000)])
    seconds = deciding(scene, scene.run)
    assert len(scene.bound) == 10_000
    return seconds


def reclaim():
    waiting = [pod(f"new{i}", gpus=1, queue="b", **WORKER) for i in range(4000)]
    queues = [queue(name, deserved={GPU: 2000}) for name in "ab"]
    scene = Scene(cluster(500), queues, full(500, queue="a"), waiting)
    seconds = deciding(scene, scene.run)
    assert len(scene.evictions) == 2000
    return seconds


def steady(nodes=1250, jobs=5000, queues=100, completions=20):
    """Seconds for each completion, half a second apart, on a full cluster of two GPU models."""
    rng, running = random.Random(0), []
    for i in range(nodes):
        gpus = rng.choice([1, 2, 4, 8])
        for k in range(8 // gpus):
            home = f"q{len(running) % queues}"
            running.append(pod(f"old{i}-{k}", gpus=gpus, on=f"n{i}", queue=home, **WORKER))
    waiting = [
        gang(f"w{i}", pods, gpus=gpus, cpu=f"{1000 + i}m", spec={"queue": f"q{i % queues}"})
        for i, (pods, gpus) in enumerate(rng.choices(SIZES, k=jobs))
    ]
    machines = [node(f"n{i}", labels={MODEL: "AB"[i % 2]}) for i in range(nodes)]
    scene = Scene(machines, [queue(f"q{i}", weight=1) for i in range(queues)], running, waiting)
    while scene.run(2).reap():
        pass
    before = scene.bound
    ending = rng.sample([p for p in running if p["metadata"]["name"] in before], completions)
    seconds = deciding(scene, lambda: [scene.delete(each).run(0.5) for each in ending])
    assert len(scene.bound.keys() - before.keys()) > completions / 2
    return seconds / completions


def simulate():
    from gangline.cli import app

    began = time.process_time()
    command = ["simulate", os.environ["JOB_TABLE"], "--nodes", "16", "--policy", "default"]
    with redirect_stdout(io.StringIO()) as printed:
        app(command, standalone_mode=False)
    assert "Utilisation" in printed.getvalue()
    return time.process_time() - began


CASES = {case.__name__: case for case in (singles, reclaim, steady, simulate)}


def write_job_table(trace, table):
    """The first release reads no such trace as it is."""
    with trace.open(newline="") as source, table.open("w", newline="") as target:
        writer = csv.writer(target)
        writer.writerow(["name", "submit", "run_time", "gpus"])
        for i, row in enumerate(csv.DictReader(source)):
            writer.writerow([f"j{i}", row["submission_time"], row["duration"], row["num_gpu"]])


def run_in(checkout, case, table):
    paths = os.pathsep.join([str(checkout / "src"), str(checkout)])
    env = os.environ | {"PYTHONPATH": paths, "JOB_TABLE": str(table)}
    command = [sys.executable, "-P", __file__, "--here", case]
    return float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def growth():
    small = {"nodes": 500, "jobs": 500, "queues": 10}
    base = steady(**small, completions=100)
    print(f"a completion among {small}: {base * 1000:.2f} ms")
    for name, size in small.items():
        ratio = steady(**small | {name: 10 * size}, completions=100) / base
        print(f"ten times the {name}: {ratio:.1f}x (aim: 10x at most)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trace", type=Path, help="cluster02.csv of the ITP traces, for simulate")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return print(CASES[options.here]())
    if options.checkout is None:
        return growth()
    cases = options.cases or [name for name in CASES if options.trace or name != "simulate"]
    if "simulate" in cases and not options.trace:
        parser.error("simulate needs --trace")
    checkouts = Path(__file__).resolve().parents[1], options.checkout.resolve()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "jobs.csv")
        if options.trace:
            write_job_table(options.trace, table)
        for case in cases:
            rounds = [
                [run_in(each, case, table) for each in checkouts] for _ in range(options.runs)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(other / own for own, other in rounds)
            spread = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f}-{ratios[-1]:.1f})"
            print(f"{case}: {ours:.3g} s against {theirs:.3g} s, {spread}", flush=True)
    return None


if __name__ == "__main__":
    main()
