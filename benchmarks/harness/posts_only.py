"""A ceiling: a client that only posts Bindings and Evictions, which someone else has worked out."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import uvloop

from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox.bulk import IN_FLIGHT
from gangline.sandbox.errors import RefusedError


async def send(client, request):
    reply = await client.send(request)
    if not reply.ok:
        raise RefusedError(request, reply)
    return reply.body


async def post_all(kubeconfig, sequences):
    async def work():
        for sequence in sequences:
            for request in sequence:
                await send(client, request)

    async with Client(credentials.load(kubeconfig)) as client:
        await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))


def main(kubeconfig, plan):
    sequences = [[api.post(*each) for each in posts] for posts in json.loads(plan.read_bytes())]
    uvloop.run(post_all(kubeconfig, iter(sequences)))
    # Like a scheduler, it stays until its CPU and memory have been read.
    signal.pause()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
