"""The ceiling for DRA: a client that only makes a scheduler's three writes for each pod."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import uvloop

from gangline.formats import claim_writes
from gangline.formats.dra import ClaimObject, read_claim
from gangline.formats.kinds import POD
from gangline.formats.wire import decode
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox.bulk import IN_FLIGHT
from gangline.sandbox.errors import RefusedError


async def write_all(kubeconfig, plans):
    async def send(request):
        reply = await client.send(request)
        if not reply.ok:
            raise RefusedError(request, reply)
        return reply.body

    async def work():
        for claim, allocation, name, uid, node in plans:
            claim = read_claim(decode(await send(claim_writes.protect(claim)), ClaimObject))
            await send(claim_writes.allocate(claim, allocation, {uid: name}))
            binding = {"metadata": {"name": name, "uid": uid}, "target": {"name": node}}
            await send(api.post(POD.path("default", name, "binding"), binding))

    async with Client(credentials.load(kubeconfig)) as client:
        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))


def main(kubeconfig, path):
    plans = json.loads(path.read_bytes())
    plans = [
        (read_claim(decode(json.dumps(claim).encode(), ClaimObject)), *rest)
        for claim, *rest in plans
    ]
    uvloop.run(write_all(kubeconfig, iter(plans)))
    # Like a scheduler, it stays until its CPU and memory have been read.
    signal.pause()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
