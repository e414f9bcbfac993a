"""Many requests at once."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model.api import Request
from gangline.sandbox.errors import RefusedError

IN_FLIGHT = 32


async def send_all(kubeconfig: Path, requests: Iterable[Request]) -> None:
    """Start the requests in order. Raises RefusedError, and stops, at the first that fails."""
    waiting = iter(requests)
    refusals: list[RefusedError] = []

    async def work(client: Client) -> None:
        while not refusals and (request := next(waiting, None)):
            reply = await client.send(request)
            if not reply.ok:
                refusals.append(RefusedError(request, reply))

    async with Client(credentials.load(kubeconfig)) as client:
        await asyncio.gather(*(work(client) for _ in range(IN_FLIGHT)))
    if refusals:
        raise refusals[0]
