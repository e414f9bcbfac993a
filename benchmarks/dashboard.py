"""The CPU and bytes of each of the dashboard's views, and how long each holds the scheduler up.

The cluster is nine tenths full, half of it with gangs of 8 nodes and half with 1-GPU pods.
"""

import argparse
import gc
import gzip

import msgspec

from benchmarks.harness.slices import timed
from gangline.scheduler.core import Core
from gangline.server.dashboard import overview, views
from tests.support.build import GPU, gang, node, pod, queue
from tests.support.fed import Fed

_QUEUES, _WAITING = 200, 2000


def manifests(nodes):
    yield [queue(f"q{i}", deserved={GPU: 8 * nodes // _QUEUES}) for i in range(_QUEUES)]
    for i in range(nodes):
        labels = {"nvidia.com/gpu.product": f"model-{i % 4}"}
        yield node(f"n{i}", labels=labels | {"topology.kubernetes.io/rack": f"rack-{i // 32}"})
    half = nodes * 9 // 160 * 8
    for i in range(0, half, 8):
        on, team = [f"n{i + j}" for j in range(8)], i // 8 % _QUEUES
        yield gang(f"g{i}", 8, gpus=8, on=on, spec={"queue": f"q{team}"}, namespace=f"team-{team}")
    for i in range(8 * half + _WAITING):
        home = {"queue": f"q{i % _QUEUES}", "namespace": f"team-{i % _QUEUES}"}
        runs = i < 8 * half
        yield pod(f"p{i}", gpus=1 if runs else 9, on=f"n{half + i // 8}" * runs, **home)


def measure(name, work):
    body, total, longest = timed(work, msgspec.json.encode)
    print(
        f"{name:9} {1000 * total:6.0f} ms of CPU, {1000 * longest:5.1f} ms at a stretch, "
        f"{len(body) / 1000:7.0f} kB, {len(gzip.compress(body, 3)) / 1000:5.0f} kB sent"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    fed = Fed(Core, manifests(parser.parse_args().nodes)).run()
    core, engine, now = fed.core, fed.core.engine, fed.now
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # as in `gangline run`
    print(f"{len(engine.ledger.pods):,} pods in {len(engine.ledger.jobs):,} jobs")
    measure("overview", overview.overview(core, "scheduling", now))
    measure("again", overview.overview(core, "scheduling", now))
    measure("jobs", views.jobs(engine, "", ""))
    measure("job", views.job_detail(core, "team-0", "g0"))
    measure("queues", overview.queues(engine))
    measure("nodes", views.nodes(engine, now, None, None))
    measure("node", views.node_detail(engine, "n0", now))
    measure("search", views.search(engine, "p12", now))


if __name__ == "__main__":
    main()
