"""Puts a scenario's manifests into a control plane, as fat as real objects.

Creating 140,000 running pods would take the API server a quarter of an hour. So where pods differ
only in their names, it stores one, and its bytes are copied in etcd with the names changed.
"""

import asyncio
import base64
import json
import time
import uuid
from collections import defaultdict
from itertools import groupby, islice

from benchmarks.harness.realistic import fat, running_status
from gangline.formats.kinds import POD
from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.sandbox.errors import RefusedError

_DEFINITION = "CustomResourceDefinition"
_GROUP = "scheduling.k8s.io/group-name"
_FEWEST_COPIES = 20
_SHORTEST_NAME = 5  # a shorter stand-in might be found elsewhere in the bytes
_IN_FLIGHT, _TRIES = 8, 10
_PUTS = 100  # in one transaction


def fill(plane, manifests, before_copying=lambda: None):
    """Manifests may refer to each other by made-up UIDs, which become the server's."""
    uids, originals = {}, []
    for (_, is_pod, _), turn in groupby(sorted(manifests, key=_turn), _turn):
        batch = [_with_uids(manifest, uids) for manifest in turn]
        if batch[0]["kind"] == _DEFINITION:
            plane.install(batch)
        elif is_pod:
            originals += _create_pods(plane, batch)
        else:
            _create(plane, batch)
            for owner in (each for each in batch if "uid" in each["metadata"]):
                meta, kind = owner["metadata"], plane.api.kind_of(owner)
                path = kind.path(meta.get("namespace", "default"), meta["name"])
                uids[meta["uid"]] = plane.api.call(api.get(path))["metadata"]["uid"]
    before_copying()
    puts = (_copy(*stored, pod) for *stored, pods in originals for pod in pods)
    while some := list(islice(puts, _PUTS)):
        plane.etcd.call(api.post("/v3/kv/txn", {"success": some}))


def encoded(text):
    """etcd's JSON carries keys and values in base64."""
    return base64.b64encode(text.encode()).decode()


def _create(plane, manifests):
    creations, starts = [], []
    for manifest in map(fat, manifests):
        meta, kind = manifest["metadata"], plane.api.kind_of(manifest)
        creations.append(api.post(kind.path(meta.get("namespace", "default")), manifest))
        if manifest["kind"] == "Pod" and manifest["spec"].get("nodeName"):
            path = POD.path(meta["namespace"], meta["name"], "status")
            starts.append(api.patch(path, {"status": running_status(manifest, time.time())}))
        elif manifest["kind"] == "Queue":  # Volcano's controller would open it
            path = kind.path("", meta["name"], "status")
            starts.append(api.patch(path, {"status": {"state": "Open"}}))
    for requests in (creations, starts):
        asyncio.run(_send_all(plane.kubeconfig, iter(requests)))


async def _send_all(kubeconfig, requests):
    """Filling is not timed, so it may happen on a busy machine, and repeats what times out."""

    async def work():
        for request in requests:
            for attempt in range(_TRIES):
                if (reply := await client.send(request)).ok or (attempt and reply.status == 409):
                    break
                if not reply.transient or attempt == _TRIES - 1:
                    raise RefusedError(request, reply)

    async with Client(credentials.load(kubeconfig)) as client:
        await asyncio.gather(*(work() for _ in range(_IN_FLIGHT)))


def _create_pods(plane, pods):
    """This creates the rare ones. For the rest it returns stored bytes, their UID and the pods."""
    alike, rare, originals = defaultdict(list), [], []
    for pod in pods:
        text = json.dumps(pod)
        for stand_in, name in _names(pod).items():
            text = text.replace(f'"{name}"', f'"{stand_in}"')
        alike[text].append(pod)
    for text, each in alike.items():
        if len(each) < _FEWEST_COPIES:
            rare += each
            continue
        _create(plane, [original := json.loads(text)])
        path = POD.path(original["metadata"]["namespace"], original["metadata"]["name"])
        uid = plane.api.call(api.get(path))["metadata"]["uid"]
        (stored,) = plane.etcd.call(api.post("/v3/kv/range", {"key": _key(original)}))["kvs"]
        plane.api.call(api.delete(path, uid, gracePeriodSeconds=0))
        originals.append((base64.b64decode(stored["value"]), uid, each))
    _create(plane, rare)
    return originals


def _names(pod):
    """A stand-in is as long as its name, because protobuf stores each string's length."""
    meta = pod["metadata"]
    names = meta["name"], pod["spec"].get("nodeName"), meta.get("annotations", {}).get(_GROUP)
    return {
        letter * len(name): name
        for letter, name in zip("qzj", names, strict=True)
        if name and len(name) >= _SHORTEST_NAME
    }


def _copy(stored, uid, pod):
    for old, new in (_names(pod) | {uid: str(uuid.uuid4())}).items():
        stored = stored.replace(old.encode(), new.encode())
    return {"request_put": {"key": _key(pod), "value": base64.b64encode(stored).decode()}}


def _key(pod):
    return encoded(f"/registry/pods/{pod['metadata']['namespace']}/{pod['metadata']['name']}")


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
