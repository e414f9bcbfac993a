"""For asynchronous tests of the client, over a network that can be made to fail."""

import asyncio
import dataclasses
import functools
import time
from contextlib import asynccontextmanager, suppress

import uvloop

from gangline.kube import credentials
from gangline.kube.client import Client


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return uvloop.run(test(*args, **kwargs))

    return run


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        await asyncio.sleep(0.01)


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


class Relay:
    """Passes connections on to a port on loopback."""

    def __init__(self, port):
        self._port = port
        self._open = []
        self._silenced = []
        self.down = False

    def cut(self):
        while self._open:
            self._open.pop().transport.abort()

    def silence(self):
        """Open connections stay open and deliver nothing. New ones work."""
        self._silenced += self._open

    async def accept(self, reader, writer):
        if self.down:
            writer.transport.abort()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._open += [writer, far_writer]
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silenced and not writer.is_closing():
                    writer.write(data)
        if writer not in self._silenced:
            writer.close()


def connect(kubeconfig, **options):
    return Client(credentials.load(kubeconfig), **options)


@asynccontextmanager
async def relayed(cluster, kubeconfig=None):
    """A client, and the relay that stands between it and the API server."""
    relay = Relay(cluster.plane.api.port)
    server = await asyncio.start_server(relay.accept, "127.0.0.1", 0)
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    direct = credentials.load(kubeconfig or cluster.kubeconfig)
    try:
        async with Client(dataclasses.replace(direct, server=url)) as client:
            yield client, relay
    finally:
        server.close()
        relay.cut()
