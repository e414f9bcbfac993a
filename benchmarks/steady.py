"""A full cluster with a deep backlog, in which jobs end one after another.

Every contender reads the same configuration file, whose actions are enqueue, allocate and backfill.
So preempt, reclaim and reserve are off for Gangline too, although they are on by default. Volcano's
cycle is shortened from 1 s to 100 ms. A contender that is never idle shows no more CPU for each
completion than the time between them, however much it would need. So they come at two paces.
"""

import asyncio
import random
import time
from collections import Counter

import numpy as np
import uvloop

from benchmarks.harness.binds import binds
from benchmarks.harness.burst import MEMORY
from benchmarks.harness.contenders import SCHEDULER_NAME
from benchmarks.harness.latency import P50, P99
from benchmarks.harness.peers import volcano_conf
from benchmarks.harness.posts_only import send
from benchmarks.harness.realistic import MODEL
from benchmarks.harness.stage import cpu_seconds, is_waiting, peak_mebibytes
from benchmarks.preemption import running_job
from gangline.formats.kinds import POD
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox.cluster import node
from tests.support import build

CPU_EACH = "CPU ms a completion"
UNUSED = "completions with no bind"
WRITES_EACH = "writes a completion"
CONF = volcano_conf(overcommit=False)

_MODELS = ("NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB")
_LAYOUTS = ((8,), (8,), (4, 4), (4, 2, 2), (4, 2, 1, 1))  # the GPUs of each job on a full node
# The pods of a waiting job, and the GPUs of each.
_SIZES = ((1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (1, 4), (1, 4), (1, 8), (2, 8), (4, 8))
_FIRST_SECONDS, _LAST_SECONDS = 300, 30  # the longest waits for the first and the last binds
_WARM_UP_SECONDS, _QUIET_SECONDS = 900, 5


def cluster(nodes, queues, jobs):
    """The queues hold equal parts of it, and each has waiting jobs of every size and model."""
    draw, held = random.Random(0), Counter({f"queue-{i}": 0 for i in range(queues)})
    manifests = [build.queue(name, weight=1) for name in held]
    for i in range(nodes):
        manifests.append(made := node(i))
        made["metadata"]["labels"][MODEL] = model = _MODELS[i % 2]
        for j, gpus in enumerate(draw.choice(_LAYOUTS)):
            held[queue := min(held, key=held.get)] += gpus
            asks = _asks(gpus, model, 32_768 * gpus)
            manifests += running_job(f"old-{i}-{j}", f"node-{i}", queue, **asks)
    for i in range(jobs):
        turn, queue = divmod(i, queues)
        (pods, gpus), model = _SIZES[turn // 2 % len(_SIZES)], _MODELS[turn % 2]
        asks = _asks(gpus, model, 16_384 * gpus + i)
        manifests += build.gang(f"new-{i}", pods, spec={"queue": f"queue-{queue}"}, **asks)
    return manifests


def _asks(gpus, model, mebibytes):
    where = {"nodeSelector": {MODEL: model}, "schedulerName": SCHEDULER_NAME}
    return {"gpus": gpus, "cpu": 8 * gpus, "memory": f"{mebibytes}Mi"} | where


def write_statuses(stage, contender):
    """A backlog that has stood for a while already says why it waits, in its scheduler's words."""
    loaded, process = stage.revision(), contender.start(stage)
    deadline, told = time.monotonic() + _WARM_UP_SECONDS, 0
    try:
        while told < len(stage.waiting):
            if time.monotonic() > deadline:
                raise process.failure(f"gave {told} of {len(stage.waiting)} pods a reason")
            time.sleep(_QUIET_SECONDS)
            process.check()
            told = len(stage.written("pods", loaded))
        if contender.idles:
            stage.settle(process)
    finally:
        process.kill()


def completions(stage, contender, cap, count, gap):
    """They are `gap` seconds apart on average."""
    process = contender.start(stage)
    try:
        figures = uvloop.run(_complete(stage, contender, process, count, gap))
        figures[MEMORY] = peak_mebibytes(process)
    except TimeoutError:
        raise process.failure(f"bound nothing in {_FIRST_SECONDS} s") from None
    finally:
        process.kill()
    stage.check_room(stage.bound_pods())
    return figures


async def _complete(stage, contender, process, count, gap):
    """Each job that ends is on a node of its own. The first only shows that the scheduler is up."""
    draw = random.Random(0)
    pods = [each for each in stage.manifests if each["kind"] == "Pod" and not is_waiting(each)]
    draw.shuffle(pods)
    by_node = {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in pods}
    first, *nodes = draw.sample(list(by_node), min(len(by_node), count + 1))
    bound_at = {name: asyncio.get_running_loop().create_future() for name in (first, *nodes)}

    async def follow(revision):
        async for now, pod in binds(client, revision):
            if (future := bound_at.get(pod["spec"]["nodeName"])) and not future.done():
                future.set_result(now)

    async def end(name):
        now, path = time.monotonic(), POD.path("default", by_node[name], "status")
        await send(client, api.patch(path, {"status": {"phase": "Succeeded"}}))
        return now

    async with Client(credentials.load(stage.plane.kubeconfig)) as client:
        watch = asyncio.create_task(follow(stage.revision()))
        await end(first)
        await asyncio.wait_for(bound_at[first], _FIRST_SECONDS)
        if contender.idles:
            await asyncio.to_thread(stage.settle, process)
        cpu, revision, ends = cpu_seconds(process), stage.revision(), []
        for name in nodes:
            ends.append(asyncio.create_task(end(name)))
            await asyncio.sleep(gap * draw.uniform(0.5, 1.5))
        await asyncio.wait([bound_at[name] for name in nodes], timeout=_LAST_SECONDS)
        cpu, writes, now = cpu_seconds(process) - cpu, stage.revision() - revision, time.monotonic()
        watch.result() if watch.done() else watch.cancel()
        ended = await asyncio.gather(*ends)
    # Room that was never used counts for as long as it was watched.
    bound = [bound_at[name].result() if bound_at[name].done() else now for name in nodes]
    p50, p99 = np.percentile(np.subtract(bound, ended), (50, 99)) * 1000
    each = {CPU_EACH: 1000 * cpu / len(nodes), WRITES_EACH: writes / len(nodes)}
    return {P50: p50, P99: p99, UNUSED: bound.count(now)} | each
