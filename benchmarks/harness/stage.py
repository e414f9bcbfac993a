"""A control plane that is loaded once, and put back to that state for every run."""

import asyncio
import base64
import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import psutil

from benchmarks.harness.contenders import is_waiting
from gangline.formats.kinds import NODE, POD
from gangline.manifests import crds, rbac
from gangline.model import api
from gangline.sandbox import admission, bulk
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.control_plane import API_SERVER, ETCD, ControlPlane

_DEFINITION = "CustomResourceDefinition"
_IDLE_CORES = 0.15
_SETTLE_SECONDS = 120
_TINY_READ = api.post(
    "/v3/kv/range", {"key": base64.b64encode(b"-").decode(), "serializable": True}
)


class BadRunError(Exception):
    """A run whose figures would mean nothing."""


class Stage:
    def __init__(self, plane, manifests):
        self.plane = plane
        self.manifests = manifests
        self.waiting = {key(m) for m in manifests if is_waiting(m)}
        self._saved = plane.folder / "loaded"

    def load(self):
        self.plane.install([*crds(), *rbac(ACCOUNT[0])])
        self.create()
        self.stop()
        shutil.copytree(self.plane.etcd_data, self._saved)

    def create(self):
        """Manifests may refer to each other by made-up UIDs, which become the server's."""
        uids = {}
        for _, turn in groupby(sorted(self.manifests, key=_turn), _turn):
            batch = [_with_uids(manifest, uids) for manifest in turn]
            if batch[0]["kind"] == _DEFINITION:
                self.plane.install(batch)
                continue
            asyncio.run(bulk.send_all(self.plane.kubeconfig, list(map(self._creation, batch))))
            owners = [m for m in batch if m["kind"] != "Pod" and "uid" in m["metadata"]]
            for owner in owners:
                meta, kind = owner["metadata"], self.plane.api.kind_of(owner)
                path = kind.path(meta.get("namespace", "default"), meta["name"])
                uids[meta["uid"]] = self.plane.api.call(api.get(path))["metadata"]["uid"]

    def reset(self):
        self.stop()
        shutil.rmtree(self.plane.etcd_data)
        shutil.copytree(self._saved, self.plane.etcd_data)
        os.sync()  # or writing the copy back would stall etcd in the middle of a run
        self.plane.start(ETCD)
        self.plane.start(API_SERVER)
        self.settle()

    def stop(self):
        for program in reversed(list(self.plane.running)):
            self.plane.kill(program)

    def settle(self, *others):
        """Wait until the servers, and these other processes, have gone quiet."""
        processes = {*self.plane.running.values(), *others}
        for _ in range(_SETTLE_SECONDS):
            before = sum(map(cpu_seconds, processes))
            time.sleep(1)
            if sum(map(cpu_seconds, processes)) - before < _IDLE_CORES:
                return
        raise BadRunError(f"the cluster was still busy after {_SETTLE_SECONDS} s")

    def revision(self):
        return etcd_revision(self.plane.etcd)

    def list(self, kind, query=""):
        return self.plane.api.call(api.get(f"{kind.path()}?{query}"))["items"]

    def bound_pods(self, query=""):
        return self.list(POD, f"fieldSelector=spec.nodeName!=&{query}")

    def _creation(self, manifest):
        namespace = manifest["metadata"].get("namespace", "default")
        return api.post(self.plane.api.kind_of(manifest).path(namespace), manifest)

    def check_room(self, bound):
        check_room(self.list(NODE), bound)


def _turn(manifest):
    """Owners come before what they own. Admission looks up a pod's namespace and classes."""
    kind = manifest["kind"]
    return kind != _DEFINITION, kind == "Pod", "ownerReferences" in manifest["metadata"]


def _with_uids(manifest, uids):
    meta = dict(manifest["metadata"])
    if references := meta.get("ownerReferences"):
        meta["ownerReferences"] = [r | {"uid": uids.get(r["uid"], r["uid"])} for r in references]
        meta["labels"] = {k: uids.get(v, v) for k, v in meta.get("labels", {}).items()}
    return manifest | {"metadata": meta}


@contextmanager
def staged(manifests, gates):
    # A run is checked against past revisions, which compaction would drop.
    flags = {API_SERVER: ["--etcd-compaction-interval=0"]}
    with ControlPlane(gates=gates, flags=flags) as plane:
        stage = Stage(plane, manifests)
        stage.load()
        yield stage


def check_room(nodes, bound):
    """Raise if a kubelet would reject one of these pods."""
    by_name = {node["metadata"]["name"]: node for node in nodes}
    admitted = defaultdict(list)
    for pod in bound:
        name, wanted = pod["spec"]["nodeName"], admission.requests(pod)
        if name not in by_name:
            raise BadRunError(f"{key(pod)} is bound to {name}, which does not exist")
        if rejection := admission.rejection(by_name[name], admitted[name], wanted):
            raise BadRunError(f"{key(pod)} overbooks {name}: {rejection.message}")
        admitted[name].append(wanted)


def etcd_revision(etcd):
    return int(etcd.call(_TINY_READ)["header"]["revision"])


def key(manifest):
    return f"{manifest['metadata']['namespace']}/{manifest['metadata']['name']}"


def cpu_seconds(process):
    times = psutil.Process(process.popen.pid).cpu_times()
    return times.user + times.system


def peak_mebibytes(process):
    # Not getrusage, whose peak for a child starts at its parent's.
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024
