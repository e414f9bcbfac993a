"""From a scheduler's start on the largest cluster to its first bind."""

import time
import uuid

from benchmarks.harness.burst import CPU, MEMORY, SERVERS, START
from benchmarks.harness.contenders import SCHEDULER_NAME
from benchmarks.harness.realistic import fat
from benchmarks.harness.stage import BadRunError, cpu_seconds, peak_mebibytes
from gangline.formats.kinds import POD
from gangline.model import api
from gangline.sandbox.cluster import node
from tests.support import build

WORKER = {"cpu": 1, "memory": "4Gi", "schedulerName": SCHEDULER_NAME}

_LATER_SECONDS = 2


def largest_cluster(nodes):
    running = (build.pod(f"pod-{i}", on=f"node-{i % nodes}", **WORKER) for i in range(28 * nodes))
    return [*map(node, range(nodes)), *running]


def first_bind(stage, contender, cap):
    submit(stage, name := f"probe-{uuid.uuid4()}")
    stage.settle()
    servers, process = stage.servers_cpu_seconds(), contender.start(stage)
    try:
        on = wait_bound(stage, name)
        figures = {START: time.monotonic() - process.began, CPU: cpu_seconds(process)}
        figures[SERVERS] = stage.servers_cpu_seconds() - servers
        time.sleep(_LATER_SECONDS)
        stage.settle(process)  # what it loads after its first bind counts too
        figures[MEMORY] = peak_mebibytes(process)
    finally:
        process.kill()
    stage.check_room(stage.list(POD, f"fieldSelector=spec.nodeName={on}&resourceVersion=0"))
    return figures


def submit(stage, name, **options):
    stage.plane.api.create(fat(build.pod(name, **{"gpus": 1} | WORKER | options)))


def wait_bound(stage, name):
    """This returns the pod's node."""
    deadline, read = time.monotonic() + 90, api.get(POD.path("default", name))
    while not (on := stage.plane.api.call(read)["spec"].get("nodeName")):
        if time.monotonic() > deadline:
            raise BadRunError(f"nobody bound {name}")
        time.sleep(0.05)
    return on
