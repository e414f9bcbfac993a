"""A cluster that is filled once, and put back to that state for every run."""

import os
import re
import shutil
import time
from collections import defaultdict
from hashlib import sha256
from pathlib import Path

import msgspec
import psutil

from benchmarks.harness import realistic
from benchmarks.harness.filling import encoded, fill
from gangline.formats.kinds import POD
from gangline.manifests import crds, rbac
from gangline.model import api
from gangline.sandbox import admission
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.control_plane import API_SERVER, ETCD, ControlPlane

_IDLE_CORES = 0.15
_LOOK_SECONDS, _SETTLE_SECONDS = 0.5, 300
_TINY_READ = api.post("/v3/kv/range", {"key": encoded("-"), "serializable": True})
# The server answers this from an index of its cache, in a few milliseconds.
_ONE_UNBOUND = "fieldSelector=spec.nodeName=&limit=1&resourceVersionMatch=NotOlderThan"


class BadRunError(Exception):
    """A run whose figures would mean nothing."""


def control_plane():
    # A run is checked against past revisions, which compaction would drop.
    flags = {API_SERVER: ["--etcd-compaction-interval=0"], ETCD: [f"--quota-backend-bytes={2**33}"]}
    return ControlPlane(flags=flags)


class Stage:
    """Stages can take turns on one control plane. The filled data stays in the folder `keep`."""

    def __init__(self, plane, manifests, keep=None):
        self.plane = plane
        self.manifests = manifests
        self.waiting = {key(m) for m in manifests if is_waiting(m)}
        name = _digest([manifests, Path(realistic.__file__).read_text()])
        self._saved = (keep or plane.folder) / name

    def load(self):
        """Data that was kept is used again, with today's definitions and roles."""
        definitions = [*crds(), *rbac(ACCOUNT[0])]
        stamp = self._saved / f"definitions-{_digest(definitions)}"
        if stamp.exists():
            return self
        kept = self._saved.exists()
        self._start_from(self._saved if kept else None)
        self.plane.install(definitions)
        if kept:
            for each in definitions:
                meta, kind = each["metadata"], self.plane.api.kind_of(each)
                path = kind.path(meta.get("namespace", ""), meta["name"])
                self.plane.api.call(api.patch(path, each))
        else:
            fill(self.plane, self.manifests, lambda: self.plane.kill(API_SERVER))
        self._save()
        stamp.touch()
        return self

    def after(self, name, work):
        """This returns a stage that begins where `work(stage)` leaves the cluster."""
        later = Stage(self.plane, self.manifests)
        later._saved = self._saved.with_name(f"{self._saved.name}-{name}")
        if not later._saved.exists():
            self.reset()
            work(self)
            later._save()
            for stamp in self._saved.glob("definitions-*"):
                (later._saved / stamp.name).touch()
        return later.load()

    def reset(self):
        self._start_from(self._saved)
        self.settle()

    def stop(self):
        for program in reversed(list(self.plane.running)):
            self.plane.kill(program)

    def _start_from(self, saved):
        self.stop()
        shutil.rmtree(self.plane.etcd_data)
        if saved:
            shutil.copytree(saved / "member", self.plane.etcd_data / "member")
            os.sync()  # or writing the copy back would stall etcd in the middle of a run
        self.plane.start(ETCD)
        self.plane.start(API_SERVER)

    def _save(self):
        """Half a copy must not pass for kept data."""
        self.stop()
        draft = self._saved.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(self.plane.etcd_data, draft)
        shutil.rmtree(self._saved, ignore_errors=True)
        draft.rename(self._saved)

    def settle(self, *others):
        """Wait until the servers, and these other processes, have gone quiet."""
        processes = {*self.plane.running.values(), *others}
        for _ in range(round(_SETTLE_SECONDS / _LOOK_SECONDS)):
            before = sum(map(cpu_seconds, processes))
            time.sleep(_LOOK_SECONDS)
            if sum(map(cpu_seconds, processes)) - before < _IDLE_CORES * _LOOK_SECONDS:
                return
        raise BadRunError(f"the cluster was still busy after {_SETTLE_SECONDS} s")

    def revision(self):
        return etcd_revision(self.plane.etcd)

    def servers_cpu_seconds(self):
        return sum(cpu_seconds(self.plane.running[name]) for name in (ETCD, API_SERVER))

    def written(self, resource, since=0):
        """This returns the revisions of a resource's objects that have changed since then."""
        query = {"key": encoded(f"/registry/{resource}/"), "min_mod_revision": since + 1}
        query |= {"range_end": encoded(f"/registry/{resource}0"), "keys_only": True}
        found = self.plane.etcd.call(api.post("/v3/kv/range", query)).get("kvs", ())
        return [int(each["mod_revision"]) for each in found]

    def list(self, kind, query=""):
        return self.plane.api.call(api.get(f"{kind.path()}?{query}"))["items"]

    def bound_pods(self, query=""):
        return self.list(POD, f"fieldSelector=spec.nodeName!=&{query}")

    def has_unbound_pods(self):
        return bool(self.list(POD, f"{_ONE_UNBOUND}&resourceVersion=1"))

    def check_room(self, bound):
        check_room([each for each in self.manifests if each["kind"] == "Node"], bound)


def _digest(value):
    return sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:16]


def check_room(nodes, bound):
    """Raise if a kubelet would reject one of these pods."""
    by_name = {node["metadata"]["name"]: node for node in nodes}
    admitted = defaultdict(list)
    for pod in bound:
        if pod.get("status", {}).get("phase") == "Succeeded":
            continue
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


def is_waiting(manifest):
    return manifest["kind"] == "Pod" and not manifest["spec"].get("nodeName")


def cpu_seconds(process):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in _pids(process))


def peak_mebibytes(process):
    # Not getrusage, whose peak for a child starts at its parent's.
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in _pids(process))
    return sum(int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) for status in statuses) / 1024


def _pids(process):
    return [each.popen.pid for each in getattr(process, "parts", [process])]
