"""From submitting urgent pods to a full cluster until the last of them is bound."""

import time

import uvloop

from benchmarks.harness.burst import BOUND, Timeline
from benchmarks.harness.contenders import SCHEDULER_NAME
from benchmarks.harness.stage import key
from benchmarks.jobs import SECONDS, creations, wait_until_bound
from gangline.formats.kinds import POD
from gangline.sandbox import bulk
from gangline.sandbox.cluster import node
from tests.support import build

EVICTED = "evicted"

# With no grace period a victim goes at once, although no kubelet runs.
_WORKER = {"gpus": 1, "cpu": 4, "schedulerName": SCHEDULER_NAME, "terminationGracePeriodSeconds": 0}


def full_cluster(nodes):
    running = [build.pod(f"low-{i}", on=f"node-{i // 8}", **_WORKER) for i in range(8 * nodes)]
    return [build.priority_class("urgent", 10), *map(node, range(nodes)), *running]


def urgent_pods(stage, contender):
    nodes = sum(manifest["kind"] == "Node" for manifest in stage.manifests)
    pods = [build.pod(f"urgent-{i}", priorityClassName="urgent", **_WORKER) for i in range(nodes)]
    stage.waiting = set(map(key, pods))
    process = contender.start(stage.plane, stage.manifests)
    try:
        stage.settle(process)
        with Timeline(stage.plane.etcd) as timeline:
            began = time.monotonic()
            uvloop.run(bulk.send_all(stage.plane.kubeconfig, creations(POD, pods)))
            bound = wait_until_bound(stage, timeline)
    finally:
        process.kill()
    stage.check_room(bound)
    revisions = [int(p["metadata"]["resourceVersion"]) for p in bound if key(p) in stage.waiting]
    seconds = timeline.time_of(max(revisions)) - began
    return {SECONDS: seconds, BOUND: len(revisions), EVICTED: 9 * nodes - len(bound)}
