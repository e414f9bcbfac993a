"""Movable pods, and the policy that moves them."""

from gangline.model.policy import Policy
from gangline.model.runs import Defragmentation, RunRules
from tests.support import build

MOVABLE = "gangline.io/movable"


def defragmenting(rules=None, **limits):
    rules = RunRules(defragment=True, **(rules or {}))
    return Policy(rules=rules, defragmentation=Defragmentation(**limits))


def movable(manifest, owner=None, kind="Job"):
    """The pod is marked, and has a controller that is named after it."""
    meta = manifest["metadata"]
    owner = owner or meta["name"].partition("-")[0]
    api_version = "batch/v1" if kind == "Job" else "apps/v1"
    reference = {"apiVersion": api_version, "kind": kind, "name": owner, "uid": owner}
    meta = meta | {"ownerReferences": [reference | {"controller": True}]}
    meta["annotations"] = {MOVABLE: "true"} | meta.get("annotations", {})
    return manifest | {"metadata": meta}


def small(name, on, gpus=1, **options):
    return movable(build.pod(name, gpus=gpus, on=on, **options))


def movable_gang(name, on, **options):
    group, *pods = build.gang(name, len(on), on=on, **options)
    return [group, *map(movable, pods)]
