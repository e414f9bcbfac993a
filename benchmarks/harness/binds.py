"""Sees each bind as it happens, for scenarios that must answer it or time it singly."""

import time

import msgspec

from benchmarks.harness.stage import BadRunError
from gangline.formats.kinds import POD

_SECONDS = 3600


async def binds(client, revision):
    """This yields the time and the pod of each bind after an etcd revision.

    A busy API server ends a watch that has fallen behind, so it goes on from the last bind.
    """
    while True:
        query = f"watch=1&fieldSelector=spec.nodeName!=&resourceVersion={revision}"
        path, rest = f"{POD.path()}?{query}&timeoutSeconds={_SECONDS}", b""
        async with client.stream(path, _SECONDS) as chunks:
            async for chunk in chunks:
                now, (*lines, rest) = time.monotonic(), (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b'{"type":"ERROR"'):
                        raise BadRunError(f"the watch of binds failed: {line.decode()}")
                    # A pod that begins to match the selector counts as added.
                    if line.startswith(b'{"type":"ADDED"'):
                        pod = msgspec.json.decode(line)["object"]
                        revision = pod["metadata"]["resourceVersion"]
                        yield now, pod
