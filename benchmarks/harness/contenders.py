"""The programs that get a backlog to bind."""

import json
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gangline.formats.kinds import POD, RESOURCE_CLAIM
from gangline.model import api
from gangline.model.api import Json
from gangline.sandbox import admission
from gangline.sandbox.api import Endpoint
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.control_plane import KUBE_SCHEDULER, ControlPlane
from gangline.sandbox.processes import Process, free_port
from tests.support import dra

# Every contender serves this name, so that all get the very same pods.
SCHEDULER_NAME = "default-scheduler"

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join((str(_ROOT / "src"), str(_ROOT)))}


@dataclass(frozen=True)
class Contender:
    name: str
    # Gets the manifests that were loaded, and returns once the program is ready.
    start: Callable[[ControlPlane, list[Json]], Process]
    # For a slow peer: measure only what it binds within so many seconds of being ready.
    stop_after_seconds: float | None = None
    # What is loaded for it at a given scale, instead of the scenario's manifests.
    manifests: Callable[[float], list[Json]] | None = None


def gangline(*arguments, name="gangline", leader_elect=False, manifests=None):
    def start(plane, _):
        http = Endpoint(free_port())
        command = [sys.executable, "-m", "gangline", "run", *arguments]
        command += [] if leader_elect else ["--no-leader-elect"]
        command += ["--kubeconfig", plane.service_account_kubeconfig(*ACCOUNT)]
        command += ["--scheduler-name", SCHEDULER_NAME]
        command += ["--listen-address", f"127.0.0.1:{http.port}"]
        history = {"GANGLINE_HISTORY": f"{tempfile.mkdtemp(dir=plane.folder)}/history.db"}
        process = plane.processes.start(name, command, _ENVIRONMENT | history)
        process.wait_until(lambda: http.answers("/readyz"))
        process.http = http
        return process

    return Contender(name, start, manifests=manifests)


def kube_scheduler(stop_after_seconds=None):
    return Contender(
        KUBE_SCHEDULER, lambda plane, _: plane.start(KUBE_SCHEDULER), stop_after_seconds
    )


def bind_only():
    def start(plane, manifests):
        placements = plane.folder / "placements.json"
        placements.write_text(json.dumps(list(first_fit(manifests))))
        module = "benchmarks.harness.bind_only"
        command = [sys.executable, "-m", module, plane.kubeconfig, placements]
        return plane.processes.start("bind-only", command, _ENVIRONMENT)

    return Contender("bind-only", start)


def writes_only():
    """For pods that each name a claim for one device, where any device will do."""

    def start(plane, manifests):
        pods, claims = (plane.api.call(api.get(k.path()))["items"] for k in (POD, RESOURCE_CLAIM))
        by_name = {claim["metadata"]["name"]: claim for claim in claims}
        specs = [m["spec"] for m in manifests if m["kind"] == "ResourceSlice"]
        devices = ((spec, device["name"]) for spec in specs for device in spec["devices"])
        plans = []
        for pod, (spec, device) in zip(pods, devices, strict=False):
            claim = by_name[pod["spec"]["resourceClaims"][0]["resourceClaimName"]]
            node, meta = spec["nodeName"], pod["metadata"]
            held = dra.allocated(claim, node, device, driver=spec["driver"])["status"]
            plans.append((claim, held["allocation"], meta["name"], meta["uid"], node))
        path = plane.folder / "plans.json"
        path.write_text(json.dumps(plans))
        command = [sys.executable, "-m", "benchmarks.harness.writes_only", plane.kubeconfig, path]
        return plane.processes.start("writes-only", command, _ENVIRONMENT)

    return Contender("writes-only", start)


def first_fit(manifests):
    """A (namespace, name, node) for each unbound pod, by resources alone."""
    nodes = deque(m for m in manifests if m["kind"] == "Node")
    pods = [m for m in manifests if m["kind"] == "Pod"]
    admitted = {node["metadata"]["name"]: [] for node in nodes}
    for pod in pods:
        if node := pod["spec"].get("nodeName"):
            admitted[node].append(admission.requests(pod))
    for pod in filter(is_waiting, pods):
        meta, wanted = pod["metadata"], admission.requests(pod)
        for _ in range(len(nodes)):
            node = nodes[0]["metadata"]["name"]
            if not admission.rejection(nodes[0], admitted[node], wanted):
                break
            nodes.rotate(-1)
        else:
            raise ValueError(f"no node has room for {meta['name']}")
        admitted[node].append(wanted)
        yield meta["namespace"], meta["name"], node


def is_waiting(manifest):
    return manifest["kind"] == "Pod" and not manifest["spec"].get("nodeName")
