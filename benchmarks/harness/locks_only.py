"""The ceiling for shares: a client that only labels each pod, locks its node and binds it."""

import asyncio
import json
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks.harness.posts_only import send
from gangline.formats import wire
from gangline.formats.kinds import NODE, POD
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import Change
from gangline.sandbox.bulk import IN_FLIGHT

LOCK = "hami.io/mutex.lock"


async def write_all(kubeconfig, plans):
    unlocked, slots = defaultdict(asyncio.Queue), asyncio.Semaphore(IN_FLIGHT)

    def observe(kind, change, body):
        if change is Change.PUT and LOCK not in (meta := wire.identify(body)).annotations:
            unlocked[meta.name].put_nowait(meta.resource_version)

    async def serve(node, pods):
        for name, annotations in pods:
            version, path = await unlocked[node].get(), POD.path("default", name)
            lock = {LOCK: f"{wire.timestamp(time.time())},default,{name}"}
            locked = {"metadata": {"resourceVersion": version, "annotations": lock}}
            labelled = {"metadata": {"labels": {"hami.io/vgpu-node": node}}}
            bound = {"metadata": {"name": name, "annotations": annotations}}
            async with slots:
                await send(client, api.patch(path, labelled))
                await send(client, api.patch(NODE.path(name=node), locked))
                await send(client, api.post(f"{path}/binding", bound | {"target": {"name": node}}))

    async with Client(credentials.load(kubeconfig)) as client:
        watch = asyncio.create_task(Reflector(client, NODE, observe).run())
        await asyncio.gather(*(serve(*each) for each in plans.items()))
        watch.cancel()


if __name__ == "__main__":
    uvloop.run(write_all(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes())))
    signal.pause()  # like a scheduler, it stays until its CPU and memory have been read
