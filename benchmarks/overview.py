"""The CPU time of each list, and its longest slice: `python -m benchmarks.overview [NODES]`."""

import gc
import sys

import msgspec
from msgspec.structs import replace

from benchmarks.harness.slices import timed
from gangline.engine import Engine
from gangline.formats.questions import packed
from gangline.model.groups import Queue
from gangline.model.nodes import Node
from gangline.model.pods import Pod, Shape
from gangline.model.quantity import in_thousandths
from gangline.scheduler.overview.jobs import list_jobs
from gangline.scheduler.overview.nodes import list_nodes
from gangline.scheduler.overview.queues import list_queues

GPU, QUEUES = "nvidia.com/gpu", 300


def cluster(nodes: int) -> Engine:
    """Each node runs 8 GPU pods and 16 others, and 4 more wait. Every pod is a job of its own."""
    engine = Engine()
    for i in range(QUEUES):
        engine.put(Queue(key=f"q{i}", deserved={GPU: 64_000}), f"q{i}")
    asks = {"cpu": 1000, "pods": 1}, {"cpu": 1000, "pods": 1, GPU: 1}
    small, large = (Shape("team", each, in_thousandths(each)) for each in asks)
    for i in range(nodes):
        labels = {
            "nvidia.com/gpu.product": f"m{i % 3}",
            "topology.kubernetes.io/rack": f"r{i // 16}",
        }
        engine.put(Node(f"n{i}", {"cpu": 96_000, "pods": 110, GPU: 8}, labels), f"n{i}")
        for j in range(28):
            name, queue = f"pod-{i}-{j}", f"q{i % QUEUES}"
            pod = Pod(uid=name, namespace="team", name=name, shape=large, queue=queue, created=i)
            pod = replace(pod, shape=small) if j < 16 else pod
            engine.put_pod(replace(pod, node=f"n{i}") if j < 24 else pod)
    while engine.decide(nodes):
        pass
    return engine


def main(nodes: int) -> None:
    gc.freeze()  # as `gangline run` does
    gc.set_threshold(20_000, 20, 20)
    engine = cluster(nodes)
    lists = list_jobs(engine, limit=10_000), list_queues(engine), list_nodes(engine, nodes)
    for name, work in zip(("10,000 jobs", "queues", "nodes"), lists, strict=True):
        rows, total, longest = timed(work)
        size = len(packed(msgspec.json.encode(rows)))
        print(f"{name}: {total:.2f} s, longest slice {longest * 1000:.0f} ms, {size // 1000} kB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
