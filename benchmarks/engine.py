"""The engine alone, with no API server: `python -m benchmarks.engine [CASE...]`.

Each figure is the median of three runs, in CPU time spent deciding and taking in the echoes of
binds and evictions, which a live cluster sends between decisions. Loading is not counted.
"""

import argparse
import gc
import json
import statistics
import time
from collections import Counter, deque

import psutil

from benchmarks.harness.modelled import Loop
from gangline.formats.kinds import EVENT, NODE, POD
from gangline.model.api import Change
from gangline.model.policy import Policy
from gangline.scheduler.core import Core
from tests.faults.api_server import ApiServer, kind_of
from tests.faults.objects import key_of, node_of
from tests.support.build import GPU, gang, node, pod, queue
from tests.support.fed import Fed
from tests.support.interpod import HOST, apart, app, near, spread, term
from tests.support.scene import START, Scene

WORKER = {"cpu": 4, "memory": "16Gi"}
TIERS = Policy(topology_labels=("rack", "block", "zone"))


class Echoing(Scene):
    """After each decision its pods come back bound, and its victims terminating. Counts both."""

    def __init__(self, *manifests, policy=None):
        super().__init__(*manifests, policy=policy)
        self.echoes = Counter()

    def carry_out(self, decision):
        self.echoes.update(node=len(decision.placed), terminating=len(decision.victims))
        super().carry_out(decision)


def cluster(count):
    return [
        node(
            f"n{i}",
            labels={"rack": f"r{i // 16}", "block": f"b{i // 256}", "zone": f"z{i // 2048}"},
        )
        for i in range(count)
    ]


def decide(scene, placed=0, evicted=0):
    # A full collection that loading has made due would take longer than the shorter cases.
    gc.collect()
    return timed(scene, placed, evicted)


def timed(scene, placed=0, evicted=0):
    """Seconds until the engine has nothing left to try. Checks that it did the work."""
    # Both are kept between decisions in a running scheduler.
    assert len(scene.engine.tree.root.levels) > 0
    scene.echoes.clear()
    began = time.process_time()
    scene.run()
    seconds = time.process_time() - began
    assert (scene.echoes["node"], scene.echoes["terminating"]) == (placed, evicted)
    return seconds


def median(measure, *arguments, **options):
    return statistics.median(measure(*arguments, **options) for _ in range(3))


def backlog(nodes, pods, size):
    if size == 1:
        jobs = [pod(f"p{i}", gpus=1, **WORKER) for i in range(pods)]
    else:
        jobs = [gang(f"g{i}", size, gpus=1, **WORKER) for i in range(pods // size)]
    return decide(Echoing(cluster(nodes), jobs), placed=pods)


def scaling():
    base = median(backlog, 5000, 10_000, 100)
    print(f"10,000 pods in gangs of 100 on 5,000 nodes: {10_000 / base:,.0f} pods/s (aim: 50,000)")
    print(f"the same as single pods: {10_000 / median(backlog, 5000, 10_000, 1):,.0f} pods/s")
    small = median(backlog, 5000, 4000, 100)
    print(f"10x the nodes (50,000): {median(backlog, 50_000, 4000, 100) / small:.1f}x the time")
    print(f"10x the pods (40,000): {median(backlog, 5000, 40_000, 100) / small:.1f}x the time")


def full(nodes, **options):
    return [pod(f"old{i}", gpus=1, on=f"n{i // 8}", **WORKER, **options) for i in range(8 * nodes)]


def preempt():
    def measure(gpus):
        scene = Echoing(
            cluster(5000), full(5000, priority=-1), gang("big", 1000, gpus=gpus, **WORKER)
        )
        return decide(scene, evicted=1000 * gpus)

    for gpus in (1, 8):
        seconds = median(measure, gpus)
        print(f"a gang of 1,000 {gpus}-GPU pods preempts among 40,000: {seconds:.2f} s (aim: 1 s)")


def reclaim():
    def measure():
        waiting = [pod(f"new{i}", gpus=1, queue="b", **WORKER) for i in range(4000)]
        queues = [queue(name, deserved={GPU: 2000}) for name in "ab"]
        return decide(Echoing(cluster(500), queues, full(500, queue="a"), waiting), evicted=2000)

    print(f"4,000 jobs reclaim half from 4,000 on 500 nodes: {median(measure):.2f} s (aim: 5 s)")


def topology():
    def measure(spec):
        job = gang("g", 1024, gpus=8, spec=spec, **WORKER)
        for i, member in enumerate(job[1:]):
            member["metadata"]["labels"] = {"part": str(i // 8)}
        warm = Echoing(cluster(5000), pod("first", gpus=8), policy=TIERS).run()
        return decide(warm.apply(job), placed=1024)

    rack = {"mode": "hard", "highestTierAllowed": 1}
    parts = {"name": "p", "matchLabelKeys": ["part"], "subGroupSize": 8, "networkTopology": rack}
    spec = {"networkTopology": {"highestTierAllowed": 3}, "subGroupPolicy": [parts]}
    plain, placed = median(measure, {}), median(measure, spec)
    print(
        f"1,024 pods in subgroups of 8, three tiers, 5,000 nodes: {placed * 1000:.1f} ms, "
        f"{placed / plain:.1f}x the {plain * 1000:.1f} ms without topology (aim: 3x)"
    )


def affinity():
    def measure(terms):
        names = [f"g{i}" for i in range(100)]
        jobs = [gang(name, 100, gpus=1, **WORKER, **app(name), **terms(name)) for name in names]
        return decide(Echoing(cluster(5000), jobs), placed=10_000)

    for about, terms in {
        "host anti-affinity": lambda name: apart(term(name, HOST)),
        "rack anti-affinity": lambda name: apart(term(name, "rack")),
        "rack affinity": lambda name: near(term(name, "rack")),
        "rack spread": lambda name: spread(name, "rack"),
    }.items():
        micros = median(measure, terms) * 100
        print(f"{about} in gangs of 100 on 5,000 nodes: {micros:.0f} µs a pod (aim: 100)")


def crowd():
    def measure(unfit):
        """Seconds for each of 200 pods that arrive as another leaves, a second apart."""
        busy = [pod(f"busy{i}", gpus=7 if i < 10 else 8, on=f"n{i}") for i in range(5000)]
        scene = Echoing(cluster(5000), queue("other"), busy, unfit).run()
        seconds = 0
        gc.collect()
        for i in range(200):
            scene.now += 1
            scene.apply(pod(f"new{i}", gpus=1, queue="other")).delete(pod(f"new{i - 1}"))
            seconds += timed(scene, placed=1)
        return seconds / 200

    print(f"one pod alone: {measure([]) * 1000:.2f} ms")
    for about, unfit in {
        "pods that no node has room for": lambda i: pod(f"w{i}", gpus=8 + i % 2, cpu=f"{i + 1}m"),
        "gangs that all nodes lack room for": lambda i: gang(f"w{i}", 11, gpus=1, cpu=f"{i + 1}m"),
    }.items():
        seconds = measure([unfit(i) for i in range(10_000)])
        print(f"beside 10,000 distinct {about}: {seconds * 1000:.2f} ms")


def churn():
    """Through the whole core, with its binds, status and Events, on a modelled API server."""
    fed, sizes = Fed(Core), []
    core, server = fed.core, ApiServer(lambda: fed.now)
    changes = deque()
    server.observers.append(lambda *change: changes.append(change))

    def settle():
        fed.now += 1
        while changes:
            kind, old, new = changes.popleft()
            core.receive(
                kind, Change.PUT if new else Change.DELETED, json.dumps(new or old).encode()
            )
            while not changes and (call := fed.run().core.tasks.take()):
                core.tasks.answer(call, server.send(call.request))

    for manifest in cluster(100):
        server.create(manifest)
    for i in range(2000):
        cpu, name = f"{i + 1}m", f"g{i}"
        manifests = gang(name, 50, gpus=1, cpu=cpu, **app(name), **apart(term(name, HOST)))
        manifests += [
            pod(f"p{i}-{k}", gpus=1, cpu=cpu, memory=k + 1, labels={"k": f"{i}-{k}"})
            for k in range(50)
        ]
        for manifest in manifests:
            server.create(manifest)
        settle()
        assert sum(bool(node_of(each)) for each in server.objects[POD].values()) == 100
        for manifest in manifests:
            server.delete(kind_of(manifest), key_of(manifest), grace=0)
        settle()
        server.objects[EVENT].clear()
        if i % 500 == 499:
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.0f}")
    print(f"MiB after each 50,000 of 200,000 pods with distinct shapes: {', '.join(sizes)}")


def spent(loop):
    """CPU seconds in the core since the last call."""
    return sum(map(sum, loop.take_holds().values()))


def bound(loop):
    return sum(bool(node_of(each)) for each in loop.server.objects[POD].values())


def one_by_one(loop, act, items):
    """The core gets a turn after each, as it does when a client writes them in a row."""
    for item in items:
        act(item)
        loop.turn()
        loop.advance(loop.now)


def gang_life(pods, size):
    """Seconds for gangs' pods to arrive, to be bound, and to be deleted."""
    loop = Loop(cluster(pods // 8 + 1), Policy(), START).load()
    seconds = Counter()
    for i in range(pods // size):
        *first, last = gang(f"g{i}", size, gpus=1, **WORKER)
        one_by_one(loop, loop.server.create, first)
        seconds["arriving"] += spent(loop)
        loop.server.create(last)
        loop.settle(2)
        seconds["being bound"] += spent(loop)
    assert bound(loop) == pods
    keys = list(loop.server.objects[POD])
    one_by_one(loop, lambda key: loop.server.delete(POD, key, grace=0), keys)
    loop.settle(2)
    seconds["being deleted"] = spent(loop)
    seconds["in all"] = seconds.total()
    return seconds


def queued(pods, busy, idle=0):
    """Seconds to bind single pods that are dealt out to `busy` queues."""
    queues = [queue(f"q{i}", weight=1) for i in range(busy + idle)]
    loop = Loop([*cluster(pods // 8 + 3), *queues], Policy(), START).load()
    for i in range(pods):
        loop.server.create(pod(f"p{i}", gpus=1, queue=f"q{i % busy}", **WORKER))
    loop.settle(2)
    assert bound(loop) == pods
    return spent(loop)


def relabelled(nodes):
    """How much longer a job with topology takes just after a node got an unrelated label."""
    loop, seconds = Loop(cluster(nodes), TIERS, START).load(), ([], [])
    spec = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
    for i in range(14):
        if i % 2:
            loop.server.update(NODE, f"n{i}", {"metadata": {"labels": {"inspected": "yes"}}})
        for manifest in gang(f"g{i}", 8, gpus=8, spec=spec, **WORKER):
            loop.server.create(manifest)
        loop.settle(2)
        assert bound(loop) == 8 * (i + 1)
        seconds[i % 2].append(spent(loop))
    return statistics.median(seconds[1]) / statistics.median(seconds[0])


def growth(shrink=1):
    """Through the whole core, as `churn` is. Every ratio should be near 1."""
    pods, singles, many, idle, nodes = (n // shrink for n in (10_000, 1500, 300, 1000, 5000))
    one, ten = gang_life(pods, pods), gang_life(pods, pods // 10)
    ratios = ", ".join(f"{one[phase] / ten[phase]:.1f}x {phase}" for phase in one)
    print(f"a pod in one gang of {pods:,}, against gangs of {pods // 10:,}: {ratios}")
    rounds = [[queued(singles, *case) for case in ((1,), (many,), (1, idle))] for _ in range(3)]
    ratio = statistics.median(spread / base for base, spread, _ in rounds)
    print(f"{singles:,} pods in {many} queues, against one queue: {ratio:.1f}x (aim: 2x)")
    ratio = statistics.median(beside / base for base, _, beside in rounds)
    print(f"the same pods beside {idle:,} idle queues, against none: {ratio:.1f}x")
    ratio = relabelled(nodes)
    print(f"a topology job after one of {nodes:,} nodes got a label, against before: {ratio:.1f}x")


CASES = {
    case.__name__: case
    for case in (churn, scaling, preempt, reclaim, topology, affinity, crowd, growth)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    for name in parser.parse_args().cases or CASES:
        CASES[name]()
