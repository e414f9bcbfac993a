"""Asks kube-scheduler and `plan` which nodes a pod may go to."""

import asyncio
import copy
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox.control_plane import DRA_GATES, KUBE_SCHEDULER
from tests.cluster.differential.case import key_of, name_of
from tests.support.scene import plan

_UID = re.compile(r"uid-of<(\d+)>")
_PIN = "probe.test/here"
_CASES_AT_ONCE = 16


def store(cluster, cases):
    """Create every case. Returns what the server holds for each manifest, by its id()."""
    stored, waiting = {}, iter(cases)

    async def call(client, request):
        reply = await client.send(request)
        assert reply.ok, f"{request.path}: {reply.body}"
        return json.loads(reply.body)

    async def create(client, manifest):
        body = json.loads(
            _UID.sub(lambda found: stored[int(found[1])]["metadata"]["uid"], json.dumps(manifest))
        )
        kind, meta = cluster.plane.api.kind_of(body), body["metadata"]
        terminating = meta.pop("deletionTimestamp", None)
        place = meta.get("namespace", ""), meta["name"]
        held = await call(client, api.post(kind.path(place[0]), body))
        if "status" in body and body["kind"] != "Node":
            status = {"status": body["status"]}
            held = await call(client, api.patch(kind.path(*place, "status"), status))
        if terminating:
            held = await call(client, api.Request("DELETE", kind.path(*place)))
        stored[id(manifest)] = held

    async def work(client):
        for case in waiting:
            left = case.manifests
            while left:
                ready = (m for m in left if all(int(i) in stored for i in _UID.findall(str(m))))
                await create(client, next(ready))
                left = [manifest for manifest in left if id(manifest) not in stored]

    async def everything():
        async with Client(credentials.load(cluster.kubeconfig)) as client:
            await asyncio.gather(*(work(client) for _ in range(_CASES_AT_ONCE)))

    asyncio.run(everything())
    return stored


def ask_kube_scheduler(cluster, cases):
    """For each probe's key: the nodes that pass every filter, and what is said of the others.

    An extender is shown those nodes and refuses them all. So nothing is ever reserved or bound,
    and one attempt gives a verdict for every node.
    """
    probes = {key_of(probe) for case in cases for probe in case.probes}
    with _extender() as (url, passed), _kube_scheduler(cluster.plane, url) as process:

        def refusals():
            process.check()
            said = {
                key_of(pod): condition["message"]
                for pod in cluster.list("pods", fields="spec.nodeName=")
                for condition in pod["status"].get("conditions", ())
                if condition["type"] == "PodScheduled"
            }
            assert not probes - said.keys(), "kube-scheduler never tried these"
            return said

        said = cluster.wait_until(refusals, timeout=60 + len(probes))
    return {key: (passed.get(key, set()), said[key]) for key in probes}


@contextmanager
def _extender():
    passed = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            passed[key_of(asked["Pod"])] = set(asked["NodeNames"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", passed
        finally:
            server.shutdown()


@contextmanager
def _kube_scheduler(plane, extender):
    """It starts after the cases are stored, so its first lists hold them all."""
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 10_000, "burst": 10_000},
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": 100,
        # Preemption and the freeing of claims would change the case.
        "profiles": [{"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
        "extenders": [{"urlPrefix": extender, "filterVerb": "filter", "nodeCacheCapable": True}],
    }
    path = plane.folder / "differential.json"
    path.write_text(json.dumps(config))
    command = [str(plane.programs / KUBE_SCHEDULER), f"--config={path}", "--secure-port=0"]
    command += [f"--feature-gates={gate}=true" for gate in DRA_GATES]
    process = plane.processes.start(KUBE_SCHEDULER, command, env={})
    try:
        yield process
    finally:
        process.kill()


def ask_plan(case, stored, probe, node):
    """Whether `plan` binds the probe when only this node will do, and if not, why.

    A resource pins it there, because a node selector would change how pods spread.
    """
    pinned, target = copy.deepcopy(stored[id(probe)]), copy.deepcopy(stored[id(node)])
    for amounts in ("requests", "limits"):
        pinned["spec"]["containers"][0]["resources"].setdefault(amounts, {})[_PIN] = "1"
    target["status"]["allocatable"][_PIN] = "1"
    left_out = {id(node), *map(id, case.probes)}
    rest = [stored[id(manifest)] for manifest in case.manifests if id(manifest) not in left_out]
    result = plan(rest, target, pinned)
    assert not result.evictions
    if result.bindings:
        assert [(b.pod, b.node) for b in result.bindings] == [(key_of(probe), name_of(node))]
        return True, ""
    (pending,) = result.pending
    return False, f"{pending.reason}: {pending.message}"
