"""Sees each bind as it happens, for scenarios that must answer it or time it singly."""

import time

import msgspec

from benchmarks.harness.stage import BadRunError
from gangline.formats.kinds import POD

_SECONDS = 3600


async def binds(client, revision):
    """This yields the time and the pod of each bind after an etcd revision."""
    query = f"watch=1&fieldSelector=spec.nodeName!=&resourceVersion={revision}"
    rest = b""
    async with client.stream(f"{POD.path()}?{query}&timeoutSeconds={_SECONDS}", _SECONDS) as chunks:
        async for chunk in chunks:
            now, (*lines, rest) = time.monotonic(), (rest + chunk).split(b"\n")
            for line in lines:
                # A pod that begins to match the selector counts as added.
                if line.startswith(b'{"type":"ADDED"'):
                    yield now, msgspec.json.decode(line)["object"]
    raise BadRunError("the watch of binds ended")
