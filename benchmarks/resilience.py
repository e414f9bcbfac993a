"""Faults and the largest cluster, beside kube-scheduler: `python -m benchmarks.resilience CASE`."""

import argparse
import base64
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from rich.console import Console

from benchmarks.harness.burst import MEMORY, START
from benchmarks.harness.contenders import SCHEDULER_NAME, gangline, kube_scheduler
from benchmarks.harness.report import Target, table
from benchmarks.harness.stage import BadRunError, cpu_seconds, peak_mebibytes, staged
from gangline.formats.kinds import POD
from gangline.model import api
from gangline.sandbox.cluster import node
from gangline.sandbox.control_plane import API_SERVER, KUBE_SCHEDULER
from tests.support import build

_WORKER = {"cpu": 1, "memory": "4Gi", "schedulerName": SCHEDULER_NAME}


def kills(scale):
    """400 nodes, 3,840 one-GPU pods, and the API server killed 20 times among the binds."""
    nodes, times = round(400 * scale), 20
    pods = [build.pod(f"p{i}", gpus=1, **_WORKER) for i in range(round(9.6 * nodes))]
    with staged([*map(node, range(nodes)), *pods], {}) as stage:
        for contender in (gangline(), kube_scheduler()):
            stage.reset()
            mark, done = stage.revision(), 0
            process = contender.start(stage.plane, stage.manifests)
            with ThreadPoolExecutor(1) as starter:
                # Binds resume before the server calls itself ready, so that is not waited for.
                while done < times and _pods_written(stage, mark, nodes // times):
                    stage.plane.kill(API_SERVER)
                    mark, done = stage.revision(), done + 1
                    starter.submit(stage.plane.start, API_SERVER)
            while _pods_written(stage, mark, 1, seconds=20):
                mark = stage.revision()
                time.sleep(1)
            process.kill()
            held = Counter(pod["spec"]["nodeName"] for pod in stage.bound_pods())
            over = sum(count > 8 for count in held.values())
            print(
                f"{contender.name}: {done} kills, {held.total():,} bound, {over} nodes overbooked"
            )


def _pods_written(stage, since, count, seconds=60):
    """Wait until so many pods have changed in etcd. False if that does not happen in time."""
    start, end = (base64.b64encode(b"/registry/pods" + tail).decode() for tail in (b"/", b"0"))
    query = {"key": start, "range_end": end, "keys_only": True, "min_mod_revision": since + 1}
    request, deadline = api.post("/v3/kv/range", query), time.monotonic() + seconds
    while time.monotonic() < deadline:
        # A server that died by itself must not pass for the end of the binds.
        stage.plane.check()
        enough_writes = stage.revision() >= since + count
        if enough_writes and len(stage.plane.etcd.call(request).get("kvs", ())) >= count:
            return True
        time.sleep(0.01)
    return False


def largest(scale):
    """5,000 nodes and 140,000 running pods: restart, memory, stalls, idling and handover."""
    nodes = round(5000 * scale)
    running = [build.pod(f"p{i}", on=f"node-{i % nodes}", **_WORKER) for i in range(28 * nodes)]
    with staged([*map(node, range(nodes)), *running], {}) as stage:
        stage.reset()
        results = {}
        for round_, contender in product(range(3), (gangline(), kube_scheduler())):
            figures = _restart(stage, contender, f"{contender.name}-{round_}")
            results.setdefault(contender.name, []).append(figures)
        Console().print(table(results))
        print(Target(START, KUBE_SCHEDULER, at_most=1.5).verdict(results))
        print(Target(MEMORY, KUBE_SCHEDULER, at_most=0.5).verdict(results))
        _handovers(stage)


def _submit(stage, name, **options):
    stage.plane.api.create(build.pod(name, **{"gpus": 1} | _WORKER | options))


def _wait_bound(stage, name):
    deadline = time.monotonic() + 90
    while not stage.plane.api.call(api.get(POD.path("default", name)))["spec"].get("nodeName"):
        if time.monotonic() > deadline:
            raise BadRunError(f"nobody bound {name}")
        time.sleep(0.05)


def _restart(stage, contender, name):
    _submit(stage, name)
    stage.settle()
    began = time.monotonic()
    process = contender.start(stage.plane, stage.manifests)
    ready = time.monotonic()
    _wait_bound(stage, name)
    bound = time.monotonic()
    figures = {START: bound - began, "once ready s": bound - ready, MEMORY: peak_mebibytes(process)}
    process.kill()
    stage.plane.running.pop(contender.name, None)
    return figures


def _handovers(stage):
    replica = gangline(leader_elect=True)
    leader = replica.start(stage.plane, stage.manifests)
    _submit(stage, "first")
    _wait_bound(stage, "first")
    for how in ("a clean stop", "a kill"):
        standby = replica.start(stage.plane, stage.manifests)
        stage.settle(standby)
        began = time.monotonic()
        leader.popen.terminate() if how == "a clean stop" else leader.kill()
        leader.popen.wait()
        _submit(stage, name := how.replace(" ", "-"))
        _wait_bound(stage, name)
        print(f"after {how}, the standby binds in {time.monotonic() - began:.1f} s")
        leader = standby
    _preempt(stage, leader)
    before = cpu_seconds(leader)
    time.sleep(30)
    print(f"idle: {(cpu_seconds(leader) - before) / 30:.2%} of a core (target 1%)")
    metrics = leader.http.send(api.get("/metrics")).body.decode().splitlines()
    (stall,) = (m.split()[1] for m in metrics if m.startswith("gangline_longest_stall_seconds"))
    print(f"longest stall since it started: {float(stall) * 1000:.0f} ms (aim: 250)")


def _preempt(stage, leader):
    """A search for victims among all the pods, which is the longest single decision."""
    stage.settle(leader)
    stage.plane.api.create(build.priority_class("urgent", 10))
    stage.settle(leader)
    _submit(stage, "urgent", cpu=70, priorityClassName="urgent")
    stage.settle(leader)
    if not stage.plane.api.call(api.get(POD.path("default", "urgent")))["status"].get(
        "nominatedNodeName"
    ):
        raise BadRunError("the urgent pod did not preempt")


CASES = {"kills": kills, "largest": largest}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies nodes and pods")
    options = parser.parse_args()
    CASES[options.case](options.scale)
