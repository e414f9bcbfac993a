"""Pods with a share of a card, which go through the lock of HAMi's device plugin one at a time."""

import asyncio
import time
from collections import Counter, defaultdict

import msgspec
import uvloop

from benchmarks.harness.binds import binds
from benchmarks.harness.burst import BOUND, CPU, MEMORY, RATE, SERVERS, wait_for_binds
from benchmarks.harness.contenders import SCHEDULER_NAME, client
from benchmarks.harness.locks_only import LOCK
from benchmarks.harness.posts_only import send
from benchmarks.harness.stage import BadRunError, cpu_seconds, peak_mebibytes
from gangline.formats.kinds import NODE
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox import device_plugin
from gangline.sandbox.cluster import node
from tests.support import build

_CARDS, _CARD_MIB, _PODS_PER_NODE = 8, 81_920, 10
_MIB, _CORES = 20_000, 25
_ALLOCATED = "hami.io/vgpu-devices-allocated"


def cluster(nodes):
    """Packed, as is HAMi's default, its binds would collide on one node's lock."""
    share = {"nvidia.com/gpumem": str(_MIB), "nvidia.com/gpucores": str(_CORES)}
    spread = {"hami.io/node-scheduler-policy": "spread"}
    asks = {"gpus": 1, "cpu": 1, "resources": share, "schedulerName": SCHEDULER_NAME}
    pods = (
        build.pod(f"pod-{i}", annotations=spread, **asks) for i in range(_PODS_PER_NODE * nodes)
    )
    return [*(node(i, _CARDS, shared=True) for i in range(nodes)), *pods]


def _plans(stage):
    plans, nodes = defaultdict(list), len(stage.waiting) // _PODS_PER_NODE
    for i in range(len(stage.waiting)):
        on = f"node-{i % nodes}"
        devices = f"GPU-{on}-{i // nodes % _CARDS},NVIDIA,{_MIB},{_CORES}:;"
        annotations = dict.fromkeys((_ALLOCATED, "hami.io/vgpu-devices-to-allocate"), devices)
        annotations |= dict.fromkeys(("hami.io/vgpu-time", "hami.io/bind-time"), "1767607200")
        annotations |= {"hami.io/vgpu-node": on, "hami.io/bind-phase": "allocating"}
        plans[on].append((f"pod-{i}", annotations))
    return plans


WRITES_ONLY = client("writes-only", "locks_only", _plans)


def share_burst(stage, contender, cap):
    servers, loaded = stage.servers_cpu_seconds(), stage.revision()
    process = contender.start(stage)
    try:
        times = uvloop.run(
            _serve(stage, loaded, lambda: wait_for_binds(stage, contender, process, cap))
        )
        cost = {CPU: cpu_seconds(process), MEMORY: peak_mebibytes(process)}
        cost[SERVERS] = stage.servers_cpu_seconds() - servers
    finally:
        process.kill()
    if len(times) < 2:
        raise process.failure(f"bound {len(times)} pods")
    check_cards(bound := stage.bound_pods())
    stage.check_room(bound)
    return {RATE: len(times) / (times[-1] - times[0]), BOUND: len(times)} | cost


async def _serve(stage, revision, wait):
    """This plays every node's device plugin until `wait` returns, and gives the binds' times."""
    times = []

    async def allocate(pod):
        name, on = pod["metadata"]["name"], pod["spec"]["nodeName"]
        found = msgspec.json.decode(await send(http, api.get(NODE.path(name=on))))
        if not found["metadata"]["annotations"].get(LOCK, "").endswith(f",{name}"):
            raise BadRunError(f"{name} was bound to {on} without its lock")
        if rejection := await device_plugin.allocate(http, found, pod):
            raise BadRunError(f"{name}: {rejection.message}")

    async def follow():
        async for now, pod in binds(http, revision):
            times.append(now)
            tasks.create_task(allocate(pod))

    http = Client(credentials.load(stage.plane.kubeconfig))
    async with http, asyncio.TaskGroup() as tasks:
        watch = tasks.create_task(follow())
        if await asyncio.to_thread(wait):
            deadline = time.monotonic() + 10
            while len(times) < len(stage.waiting) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        watch.cancel()
    return times


def check_cards(bound):
    """Raise unless each pod has its share of a card on its node, and no card is overbooked."""
    memory, cores = Counter(), Counter()
    for pod in bound:
        card, _, mib, percent = pod["metadata"]["annotations"][_ALLOCATED].strip(":;").split(",")
        memory[card] += int(mib)
        cores[card] += int(percent)
        on_its_node = card.rpartition("-")[0] == f"GPU-{pod['spec']['nodeName']}"
        if not on_its_node or (int(mib), int(percent)) != (_MIB, _CORES):
            raise BadRunError(f"{pod['metadata']['name']} did not get what it asked for")
        if memory[card] > _CARD_MIB or cores[card] > 100:
            raise BadRunError(f"{pod['metadata']['name']} overbooks {card}")
