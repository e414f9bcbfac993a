"""Faults and the largest cluster, beside kube-scheduler: `python -m benchmarks.resilience CASE`."""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.contenders import gangline
from benchmarks.harness.peers import KUBE
from benchmarks.harness.stage import BadRunError, Stage, control_plane, cpu_seconds
from benchmarks.restart import WORKER, largest_cluster, submit, wait_bound
from gangline.formats.kinds import POD
from gangline.model import api
from gangline.sandbox.cluster import node
from gangline.sandbox.control_plane import API_SERVER
from tests.support import build


def kills(scale):
    """400 nodes, 3,840 one-GPU pods, and the API server killed 20 times among the binds."""
    nodes, times = round(400 * scale), 20
    pods = [build.pod(f"p{i}", gpus=1, **WORKER) for i in range(round(9.6 * nodes))]
    with control_plane() as plane:
        stage = Stage(plane, [*map(node, range(nodes)), *pods]).load()
        for contender in (gangline(), KUBE):
            stage.reset()
            mark, done = stage.revision(), 0
            process = contender.start(stage)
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
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        # A server that died by itself must not pass for the end of the binds.
        stage.plane.check()
        enough_writes = stage.revision() >= since + count
        if enough_writes and len(stage.written("pods", since)) >= count:
            return True
        time.sleep(0.01)
    return False


def largest(scale):
    """5,000 nodes and 140,000 running pods: stalls, idling and handover."""
    with control_plane() as plane:
        stage = Stage(plane, largest_cluster(round(5000 * scale))).load()
        stage.reset()
        _handovers(stage)


def _handovers(stage):
    replica = gangline(leader_elect=True)
    leader = replica.start(stage)
    submit(stage, "first")
    wait_bound(stage, "first")
    for how in ("a clean stop", "a kill"):
        standby = replica.start(stage)
        stage.settle(standby)
        began = time.monotonic()
        leader.popen.terminate() if how == "a clean stop" else leader.kill()
        leader.popen.wait()
        submit(stage, name := how.replace(" ", "-"))
        wait_bound(stage, name)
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
    submit(stage, "urgent", cpu=70, priorityClassName="urgent")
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
