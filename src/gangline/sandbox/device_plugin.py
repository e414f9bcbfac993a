"""Plays HAMi's NVIDIA device plugin: it learns which pod is starting from the node's lock.

This shares no parsing with the scheduler, so that it can catch the scheduler's mistakes.
"""

import msgspec

from gangline.formats.kinds import NODE, POD
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.api import Json
from gangline.sandbox.admission import Rejection, amounts

GPU = "nvidia.com/gpu"
SLOTS = 10

_REGISTER = "hami.io/node-nvidia-register"
_LOCK = "hami.io/mutex.lock"
_TO_ALLOCATE = "hami.io/vgpu-devices-to-allocate"
_PHASE = "hami.io/bind-phase"
# Stands for the environment that a real plugin gives each container.
_GIVEN = "sandbox.gangline.io/devices"


class _AllocationError(Exception):
    pass


def registration(node: str, gpus: int, memory_mib: int = 81920) -> dict[str, str]:
    """The node annotations that the plugin writes when it starts."""
    cards = [
        {
            "id": f"GPU-{node}-{i}",
            "index": i,
            "count": SLOTS,
            "devmem": memory_mib,
            "devcore": 100,
            "type": "NVIDIA A100-SXM4-80GB",
            "numa": 2 * i // gpus,
            "mode": "hami-core",
            "health": True,
        }
        for i in range(gpus)
    ]
    return {_REGISTER: msgspec.json.encode(cards).decode()}


async def allocate(client: Client, node: Json, starting: Json) -> Rejection | None:
    """Like the real plugin, it learns only the number of devices from the pod that is starting."""
    spec = starting["spec"]
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    counts = {c["name"]: amounts(c.get("resources", {}).get("limits"))[GPU] for c in containers}
    if _REGISTER not in _annotations(node) or not any(counts.values()):
        return None
    try:
        pod = await _pod_in_turn(client, node)
    except _AllocationError as error:
        return Rejection("UnexpectedAdmissionError", f"Allocate failed: {error}")
    segments = _annotations(pod).get(_TO_ALLOCATE, "").split(";")
    given, rejection = {}, None
    for name, count in counts.items():
        if count:
            first = next((i for i, segment in enumerate(segments) if segment), None)
            if first is None or segments[first].count(":") != count:
                problem = f"Allocate failed: {name} needs {count} devices, which were not assigned"
                rejection = Rejection("UnexpectedAdmissionError", problem)
                break
            given[name], segments[first] = segments[first], ""
            segments.append("")
    await _annotate(client, starting, {_GIVEN: msgspec.json.encode(given).decode()})
    outcome = {_TO_ALLOCATE: ";".join(segments)}
    if rejection or not any(segments):
        outcome[_PHASE] = "failed" if rejection else "success"
    await _annotate(client, pod, outcome)
    if _PHASE in outcome:
        await _release(client, node["metadata"]["name"], pod)
    return rejection


async def _pod_in_turn(client: Client, node: Json) -> Json:
    name = node["metadata"]["name"]
    _, *holder = _annotations(node).get(_LOCK, "").split(",")
    if len(holder) == 2:
        return await _read(client, POD.path(*holder))
    if holder:
        raise _AllocationError("the node's lock is malformed")
    listed = await _read(client, f"{POD.path()}?fieldSelector=spec.nodeName%3D{name}")
    pods: list[Json] = listed["items"]
    for pod in pods:
        annotations = _annotations(pod)
        if (
            pod["status"]["phase"] == "Pending"
            and "hami.io/bind-time" in annotations
            and annotations.get(_PHASE) in ("allocating", "success")
            and annotations.get("hami.io/vgpu-node") == name
        ):
            return pod
    raise _AllocationError("no pod on the node is waiting for devices")


async def _release(client: Client, name: str, pod: Json) -> None:
    ours = [pod["metadata"]["namespace"], pod["metadata"]["name"]]
    while (reply := await client.send(api.get(NODE.path(name=name)))).ok:
        node = msgspec.json.decode(reply.body)
        lock = _annotations(node).get(_LOCK)
        if lock is None or lock.split(",")[1:] not in ([], ours):
            return
        version = node["metadata"]["resourceVersion"]
        body = {"metadata": {"resourceVersion": version, "annotations": {_LOCK: None}}}
        if (await client.send(api.patch(NODE.path(name=name), body))).status != 409:
            return


async def _read(client: Client, path: str) -> Json:
    reply = await client.send(api.get(path))
    if not reply.ok:
        raise _AllocationError(reply.message)
    return msgspec.json.decode(reply.body, type=Json)


async def _annotate(client: Client, pod: Json, annotations: dict[str, str]) -> None:
    path = POD.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
    await client.send(api.patch(path, {"metadata": {"annotations": annotations}}))


def _annotations(holder: Json) -> dict[str, str]:
    annotations: dict[str, str] = holder["metadata"].get("annotations", {})
    return annotations
