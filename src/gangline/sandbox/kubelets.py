"""Simulated kubelets, for every Node in a cluster. They run nothing, and report as if they did."""

import asyncio
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from ipaddress import ip_address
from pathlib import Path

import msgspec
import structlog
from msgspec import Raw

from gangline.formats.kinds import NODE, POD
from gangline.formats.wire import timestamp
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.kube.watch import Reflector
from gangline.model import api
from gangline.model.api import Change, Json, Kind, Reply, Request
from gangline.sandbox import admission, pod_status
from gangline.sandbox.admission import Amounts, Rejection
from gangline.sandbox.pod_status import Ending

log = structlog.get_logger()

# Gets the node, freshly read, and a pod that has room on it, one pod at a time for each node.
DevicePlugin = Callable[[Client, Json, Json], Awaitable[Rejection | None]]

_FIRST_ADDRESS = ip_address("10.128.0.1")
_IN_FLIGHT = 16


@dataclass(frozen=True)
class Behaviour:
    # For pods with no run time of their own, unless their restart policy is Always.
    default_run_seconds: float | None = None
    terminate_seconds: float = 0.2
    device_plugin: DevicePlugin | None = None


@dataclass
class _Node:
    exists: asyncio.Event = field(default_factory=asyncio.Event)
    admitting: asyncio.Lock = field(default_factory=asyncio.Lock)
    admitted: dict[str, Amounts] = field(default_factory=dict)


@dataclass
class _Pod:
    uid: str
    latest: Json
    node: _Node
    started: float | None = None
    resize_pending: str = ""  # the reason, as last reported
    # Set before our own write is echoed, and never taken back.
    over: bool = False
    gone: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def terminating(self) -> bool:
        return "deletionTimestamp" in self.latest["metadata"]

    def path(self, subresource: str = "") -> str:
        meta = self.latest["metadata"]
        return POD.path(meta["namespace"], meta["name"], subresource)

    def release(self) -> None:
        self.over = True
        self.node.admitted.pop(self.uid, None)
        self.changed.set()


class Kubelets:
    def __init__(self, client: Client, behaviour: Behaviour) -> None:
        self._client = client
        self._behaviour = behaviour
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._pods: dict[str, _Pod] = {}
        self._unlisted: dict[Kind, set[str]] = {}
        # Clear during a list, when pods that hold room may not have been seen yet.
        self._pods_known = asyncio.Event()
        self._addresses = (str(_FIRST_ADDRESS + i) for i in itertools.count())
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Runs until cancelled."""
        async with self._tasks:
            for kind, fields in ((NODE, ""), (POD, "spec.nodeName!=")):
                reflector = Reflector(self._client, kind, self._observe, field_selector=fields)
                self._tasks.create_task(reflector.run())

    def _observe(self, kind: Kind, change: Change, body: Raw) -> None:
        if change is Change.LIST_STARTED:
            self._unlisted[kind] = set(self._pods if kind is POD else self._nodes)
            if kind is POD:
                self._pods_known.clear()
        elif change is Change.LIST_FINISHED:
            for key in self._unlisted.pop(kind):
                self._remove(kind, key)
            if kind is POD:
                self._pods_known.set()
        else:
            seen = msgspec.json.decode(body, type=Json)
            key = seen["metadata"]["uid" if kind is POD else "name"]
            self._unlisted.get(kind, set()).discard(key)
            if change is Change.DELETED:
                self._remove(kind, key)
            else:
                (self._put_pod if kind is POD else self._put_node)(key, seen)

    def _remove(self, kind: Kind, key: str) -> None:
        if kind is NODE:
            self._nodes[key].exists.clear()
        elif pod := self._pods.pop(key, None):
            pod.gone = True
            pod.release()

    def _put_node(self, name: str, seen: Json) -> None:
        self._nodes[name].exists.set()
        # A Ready condition that someone has set to False stays, to play a broken node.
        if not any(c["type"] == "Ready" for c in seen["status"].get("conditions", ())):
            ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
            body = {
                "metadata": {"resourceVersion": seen["metadata"]["resourceVersion"]},
                "status": {"conditions": [ready | {"lastTransitionTime": timestamp(time.time())}]},
            }
            request = api.patch(NODE.path("", name, "status"), body, api.STRATEGIC_PATCH)
            self._tasks.create_task(self._send(request))

    def _put_pod(self, uid: str, seen: Json) -> None:
        if not (pod := self._pods.get(uid)):
            pod = self._pods[uid] = _Pod(uid, seen, self._nodes[seen["spec"]["nodeName"]])
            self._tasks.create_task(self._live(pod))
        pod.latest = seen
        pod.changed.set()
        status = seen["status"]
        if status["phase"] in ("Succeeded", "Failed"):
            pod.release()
        elif status["phase"] == "Running" and pod.started is None:
            since = status.get("startTime") or seen["metadata"]["creationTimestamp"]
            pod.started = datetime.fromisoformat(since).timestamp()
            pod.node.admitted[uid] = admission.requests(seen)

    async def _live(self, pod: _Pod) -> None:
        while not pod.gone:
            pod.changed.clear()
            await pod.node.exists.wait()
            seconds = math.inf
            if pod.terminating:
                return await self._terminate(pod)
            if not pod.over and pod.started is None:
                seconds = await self._start(pod)
            elif not pod.over:
                seconds = min(await self._resize(pod), await self._end_if_due(pod))
            with suppress(TimeoutError):
                await asyncio.wait_for(pod.changed.wait(), min(seconds, 3600))
        return None

    async def _start(self, pod: _Pod) -> float:
        """Returns the seconds until the pod needs another look."""
        async with pod.node.admitting:
            await self._pods_known.wait()
            # Read afresh, since the watch of nodes may trail that of pods.
            reply = await self._send(api.get(NODE.path("", pod.latest["spec"]["nodeName"])))
            if not reply.ok or pod.over or pod.terminating:
                return 0.2
            node = msgspec.json.decode(reply.body, type=Json)
            wanted = admission.requests(pod.latest)
            rejection = admission.rejection(node, pod.node.admitted.values(), wanted)
            if not rejection:
                pod.node.admitted[pod.uid] = wanted
                if plugin := self._behaviour.device_plugin:
                    rejection = await plugin(self._client, node, pod.latest)
            if rejection:
                pod.release()
        if rejection:
            message = f"Pod was rejected: {rejection.message}"
            await self._report(
                pod, {"phase": "Failed", "reason": rejection.reason, "message": message}
            )
        elif not pod.over:
            pod.started = time.time()
            await self._report(
                pod, pod_status.running(pod.latest, next(self._addresses), pod.started)
            )
        return 0.0

    async def _resize(self, pod: _Pod) -> float:
        """Returns the seconds until the pod needs another look."""
        latest, admitted, reason = pod.latest, pod.node.admitted, ""
        wanted = admission.requests(latest)
        if wanted == admitted.get(pod.uid) and not pod.resize_pending:
            return math.inf
        async with pod.node.admitting:
            await self._pods_known.wait()
            reply = await self._send(api.get(NODE.path("", latest["spec"]["nodeName"])))
            if not reply.ok or pod.over:
                return 0.2
            node = msgspec.json.decode(reply.body, type=Json)
            others = [amounts for uid, amounts in admitted.items() if uid != pod.uid]
            if admission.rejection(node, others, wanted):
                reason = "Infeasible" if admission.rejection(node, (), wanted) else "Deferred"
            else:
                admitted[pod.uid] = wanted
        if not reason:
            await self._report(pod, pod_status.resized(latest, pod.started or 0.0))
        elif reason != pod.resize_pending:
            await self._report(pod, pod_status.resize_pending(reason, time.time()))
        pod.resize_pending = reason
        return 0.5 if reason == "Deferred" else math.inf

    async def _end_if_due(self, pod: _Pod) -> float:
        """Returns the seconds until it is due."""
        assert pod.started is not None
        end = pod_status.ending(pod.latest, self._behaviour.default_run_seconds)
        left = pod.started + end.after_seconds - time.time()
        if left <= 0 and not pod.over:
            await self._end(pod, end)
        return left

    async def _terminate(self, pod: _Pod) -> None:
        if not pod.over:
            grace = pod.latest["metadata"].get("deletionGracePeriodSeconds", 0)
            await asyncio.sleep(min(self._behaviour.terminate_seconds, grace))
        if not pod.over:
            await self._end(pod, Ending(0, pod_status.TERMINATED))
        await self._send(api.delete(pod.path(), pod.uid, gracePeriodSeconds=0))

    async def _end(self, pod: _Pod, end: Ending) -> None:
        now = time.time()
        await self._report(pod, pod_status.ended(pod.latest, end, pod.started or now, now))
        pod.release()

    async def _report(self, pod: _Pod, status: Json) -> None:
        body = {"metadata": {"uid": pod.uid}, "status": status}
        await self._send(api.patch(pod.path("status"), body, api.STRATEGIC_PATCH))

    async def _send(self, request: Request) -> Reply:
        """Outlasts a restart of the API server, which ends with a moment of 403s."""
        async with self._slots:
            while (reply := await self._client.send(request)).transient or reply.status == 403:
                await asyncio.sleep(0.5)
        # The object may have gone, changed, or been replaced by a namesake.
        if not (reply.ok or reply.status in (404, 409) or "metadata.uid" in reply.message):
            log.warning("a kubelet's request was refused", path=request.path, error=reply.message)
        return reply


@contextmanager
def in_thread(kubeconfig: Path, behaviour: Behaviour) -> Iterator[Future[None]]:
    """Runs kubelets meanwhile. If they crash, the future ends and leaving raises the error."""
    stop = threading.Event()

    async def serve() -> None:
        async with Client(credentials.load(kubeconfig)) as client, asyncio.TaskGroup() as tasks:
            kubelets = tasks.create_task(Kubelets(client, behaviour).run())
            while not stop.is_set():
                await asyncio.sleep(0.05)
            kubelets.cancel()

    with ThreadPoolExecutor(1, "kubelets") as pool:
        served = pool.submit(asyncio.run, serve())
        try:
            yield served
        finally:
            stop.set()
        served.result()
