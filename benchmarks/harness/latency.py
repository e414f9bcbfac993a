"""How long one pod waits on a quiet cluster, from before its POST until a watch shows it bound."""

import asyncio
import time

import numpy as np

from benchmarks.harness.realistic import fat
from benchmarks.harness.stage import BadRunError
from gangline.formats import wire
from gangline.formats.kinds import POD
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import Change

P50 = "p50 ms"
P99 = "p99 ms"

_GAP_SECONDS = 0.05
_PATIENCE_SECONDS = 60


def latency(pods):
    """A measurement that submits these pods one at a time."""

    def measure(stage, contender, cap):
        process = contender.start(stage)
        stage.settle(process)
        try:
            waits = asyncio.run(_submit(stage.plane.kubeconfig, pods))
        except TimeoutError:
            raise process.failure(f"left a pod unbound for {_PATIENCE_SECONDS} s") from None
        finally:
            process.kill()
        stage.check_room(stage.bound_pods())
        p50, p99 = np.percentile(waits, (50, 99)) * 1000
        return {P50: p50, P99: p99}

    return measure


async def _submit(kubeconfig, pods):
    loop = asyncio.get_running_loop()
    bound_at = {pod["metadata"]["name"]: loop.create_future() for pod in pods}
    watching = asyncio.Event()

    def observe(kind, change, body):
        if change is Change.LIST_FINISHED:
            watching.set()
        elif change is Change.PUT:
            future = bound_at.get(wire.decode(body, wire.Object).metadata.name)
            if future and not future.done():
                future.set_result(time.monotonic())

    waits = []
    async with Client(credentials.load(kubeconfig)) as client:
        reflector = Reflector(client, POD, observe, field_selector="spec.nodeName!=")
        watch = asyncio.create_task(reflector.run())
        try:
            await asyncio.wait_for(watching.wait(), _PATIENCE_SECONDS)
            for pod in pods:
                await asyncio.sleep(_GAP_SECONDS)
                meta, submitted = pod["metadata"], time.monotonic()
                reply = await client.send(api.post(POD.path(meta["namespace"]), fat(pod)))
                if not reply.ok:
                    raise BadRunError(f"cannot create {meta['name']}: {reply.message}")
                bound = await asyncio.wait_for(bound_at[meta["name"]], _PATIENCE_SECONDS)
                waits.append(bound - submitted)
        finally:
            watch.cancel()
    return waits
