"""The programs that get a backlog to bind: Gangline, and the clients that only write."""

import compileall
import json
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.stage import Stage, is_waiting
from gangline.formats.kinds import POD, RESOURCE_CLAIM
from gangline.model.api import Json
from gangline.sandbox import admission
from gangline.sandbox.api import Endpoint
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.processes import Process, free_port
from tests.support import dra

# Every contender serves this name, so that all get the very same pods.
SCHEDULER_NAME = "default-scheduler"
# The checkout or binary of each contender that needs one. `benchmarks.live` adds those it is given.
PATHS = {"gangline": Path(__file__).parents[2]}


@dataclass(frozen=True)
class Contender:
    name: str
    # Returns once the program is ready, if it says when that is.
    start: Callable[[Stage], Process]
    needs: str = "gangline"  # a key of PATHS
    # It binds at an even pace, so it can be stopped early and its rate taken from what it did.
    even: bool = False
    idles: bool = True  # when it has nothing to do
    # What is loaded for it at a given scale, instead of the scenario's manifests.
    manifests: Callable[[float], list[Json]] | None = None


def compile_checkouts():
    """An installed package has its bytecode, and a checkout may not."""
    for name in {"gangline", "released"} & set(PATHS):
        compileall.compile_dir(PATHS[name] / "src", quiet=1)


def _environment(checkout):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (checkout / "src", checkout)))}


def gangline(*arguments, name="gangline", needs="gangline", conf="", leader_elect=False, **more):
    def start(stage):
        plane, http = stage.plane, Endpoint(free_port())
        folder = Path(tempfile.mkdtemp(dir=plane.folder))
        command = [sys.executable, "-m", "gangline", "run", *arguments]
        command += [] if leader_elect else ["--no-leader-elect"]
        command += ["--kubeconfig", plane.service_account_kubeconfig(*ACCOUNT)]
        command += ["--scheduler-name", SCHEDULER_NAME]
        command += ["--listen-address", f"127.0.0.1:{http.port}"]
        command += ["--dashboard-address", f"127.0.0.1:{free_port()}"]
        if conf:
            (folder / "scheduler.conf").write_text(conf)
            command += ["--scheduler-conf", folder / "scheduler.conf"]
        history = {"GANGLINE_HISTORY": f"{folder}/history.db"}
        process = plane.processes.start(name, command, _environment(PATHS[needs]) | history)
        process.wait_until(lambda: http.answers("/readyz"), timeout=600)
        process.http = http
        return process

    return Contender(name, start, needs, **more)


def released(**options):
    return gangline(name="released", needs="released", **options)


def client(name, module, plan):
    """This is a ceiling: it only makes the writes that `plan(stage)` has worked out for it."""

    def start(stage):
        plane, path = stage.plane, stage.plane.folder / "plan.json"
        path.write_text(json.dumps(plan(stage)))
        command = [sys.executable, "-m", f"benchmarks.harness.{module}", plane.kubeconfig, path]
        return plane.processes.start(name, command, _environment(PATHS["gangline"]))

    return Contender(name, start)


def binding(namespace, name, node):
    """This returns a path, and the body to post there."""
    body = {"metadata": {"name": name}, "target": {"name": node}}
    return POD.path(namespace, name, "binding"), body


def _bindings(stage):
    return [[binding(*placement)] for placement in first_fit(stage.manifests)]


def _claim_plans(stage):
    """For pods that each name a claim for one device, where any device will do."""
    by_name = {claim["metadata"]["name"]: claim for claim in stage.list(RESOURCE_CLAIM)}
    specs = [m["spec"] for m in stage.manifests if m["kind"] == "ResourceSlice"]
    devices = ((spec, device["name"]) for spec in specs for device in spec["devices"])
    plans = []
    for pod, (spec, device) in zip(stage.list(POD), devices, strict=False):
        claim = by_name[pod["spec"]["resourceClaims"][0]["resourceClaimName"]]
        node, meta = spec["nodeName"], pod["metadata"]
        held = dra.allocated(claim, node, device, driver=spec["driver"])["status"]
        plans.append((claim, held["allocation"], meta["name"], meta["uid"], node))
    return plans


BIND_ONLY = client("bind-only", "posts_only", _bindings)
CLAIMS_ONLY = client("writes-only", "writes_only", _claim_plans)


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
