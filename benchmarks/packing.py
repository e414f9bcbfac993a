"""GPU packing on Alibaba's trace: `python -m benchmarks.packing [TRACE...]`.

The experiment of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), through the real
engine. Pods arrive one at a time in a random order until they ask for 130% of the GPUs. None
leaves, and one that does not fit is dropped. Best fit runs beside our score to check the harness.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import msgspec
import numpy as np

from gangline.engine.engine import Engine
from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.engine.plugins.gpushare.scores import Scores
from gangline.formats import kinds, wire
from gangline.formats.sources import sources
from gangline.model.cards import WHOLE
from gangline.model.errors import InvalidError
from gangline.model.quantity import CPU
from gangline.offline.simulation import alibaba
from tests.support.upstream import UPSTREAM

# The authors' percentages allocated at 100% and 130% of arrivals: best fit, then their FGD.
PAPER = {
    "default": ((92.86, 93.08), (95.23, 95.39)),
    "gpushare100": ((84.62, 85.01), (86.64, 86.90)),
    "multigpu50": ((95.62, 95.74), (97.09, 97.18)),
    "gpuspec33": ((80.39, 93.09), (87.84, 94.55)),
}


class BestFit(Scores):
    """The node with the least CPU and GPU left, each against the largest; the tightest card."""

    def __init__(self, ledger, occupancy):
        super().__init__(ledger, occupancy)
        self.columns = ledger.nodes.columns()

    def score(self, shape, rows):
        gpu = self.columns.open("gpu")
        for row in self.stale & self._occupancy.at.keys():
            gpu[row] = sum(fill.free for fill in self._occupancy.at[row].fills.values())
        self.stale.clear()
        cpu, most_cpu = self._ledger.free[CPU], self._ledger.allocatable[CPU].max()
        most_gpu = self._occupancy.cards().shape[1] * WHOLE
        return -(cpu[rows] * most_gpu + gpu[rows] * most_cpu).astype(np.int64)

    def aim(self, shape, resource, row):
        return 0


def demand(pod):
    return pod.gpus * pod.gpu_milli


def arrivals(pods, capacity, seed):
    """The pods shuffled, then cut short or padded with random copies."""
    draw = random.Random(seed)
    order, left = draw.sample(pods, len(pods)), capacity * 13 // 10
    while demand(pod := order.pop() if order else draw.choice(pods)) <= left:
        left -= demand(pod)
        yield pod


def run(nodes, pods, seed, best_fit=False):
    """Percent allocated at 100% and at 130%, and the engine's milliseconds of CPU per pod."""
    readers = {source.kind: source for source in sources({"gangline"})}

    def read(kind, manifest):
        return readers[kind].read(wire.decode(msgspec.json.encode(manifest), readers[kind].wire))

    engine = Engine()
    if best_fit:
        plugin = engine.ledger.plugin(GpuSharePlugin)
        plugin.scores = BestFit(engine.ledger, plugin.occupancy)
    for node in nodes:
        engine.put(read(kinds.NODE, node.manifest()), node.name)
    capacity = sum(node.gpus for node in nodes) * WHOLE
    arrived = allocated = at_full = seconds = 0
    for count, pod in enumerate(arrivals(pods, capacity, seed), 1):
        manifest = pod.manifest()
        manifest["metadata"] |= {"name": f"pod-{count}", "uid": str(count)}
        value = read(kinds.POD, manifest)
        began = time.process_time()
        info = engine.put_pod(value)
        while engine.decide(0.0):
            pass
        if not info.placed:
            engine.remove_pod(value.uid)
        engine.changed.clear()
        seconds += time.process_time() - began
        arrived += demand(pod)
        allocated += demand(pod) * info.placed
        if arrived <= capacity:
            at_full = allocated
    check(engine, nodes, allocated)
    return 100 * at_full / capacity, 100 * allocated / capacity, 1000 * seconds / count


def check(engine, nodes, allocated):
    """Adds the grants up afresh: no card or node is overbooked, and they match the total."""
    cards, cpu, memory = {}, {}, {}
    for info in engine.ledger.pods.values():
        name, requests = engine.ledger.node_of(info), info.pod.shape.requests
        cpu[name] = cpu.get(name, 0) + requests.get(CPU, 0)
        memory[name] = memory.get(name, 0) + requests.get("memory", 0)
        for device in (device for grant in info.booking.grants for device in grant.devices()):
            cards[device["id"]] = cards.get(device["id"], 0) + device["memoryMiB"]
    assert max(cards.values()) <= WHOLE * alibaba.MIB_PER_THOUSANDTH
    assert sum(cards.values()) == allocated * alibaba.MIB_PER_THOUSANDTH
    assert all(cpu.get(node.name, 0) <= node.cpu_milli for node in nodes)
    assert all(memory.get(node.name, 0) <= node.memory_mib * 2**20 for node in nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE", default=list(PAPER))
    parser.add_argument("--folder", type=Path, default=UPSTREAM / "traces" / "openb")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()

    def load(reader, name):
        path = options.folder / f"openb_{name}.csv"
        try:
            return reader(path.read_bytes(), str(path))
        except (OSError, InvalidError) as error:
            parser.error(f"{error}; --folder must hold alibaba/clusterdata's GPU trace of 2023")

    nodes = load(alibaba.read_nodes, "node_list_gpu_node")
    print("trace        policy    at 100%  at 130%  worst seed  ms/pod  the paper's")
    for trace in options.traces:
        pods = load(alibaba.read_pods, f"pod_list_{trace}")
        for policy, theirs, paper in zip(
            ("best fit", "gangline"), ("best fit", "FGD"), PAPER.get(trace, [None] * 2), strict=True
        ):
            runs = [run(nodes, pods, seed, policy == "best fit") for seed in range(options.seeds)]
            full, over, cost = map(statistics.mean, zip(*runs, strict=True))
            worst = min(one[1] for one in runs)
            quoted = f"{paper[0]:.2f} / {paper[1]:.2f} ({theirs})" if paper else ""
            figures = f"{full:8.2f} {over:8.2f} {worst:11.2f} {cost:7.2f}"
            print(f"{trace:12} {policy} {figures}  {quoted}", flush=True)


if __name__ == "__main__":
    main()
