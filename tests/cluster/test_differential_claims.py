"""Gangline and the real kube-scheduler agree on whether a pod's claims fit, and on what to write.

DIFFERENTIAL_CLAIMS sets how many cases are compared, and DIFFERENTIAL_SEED the first.
"""

import json
import os
from collections import Counter

import msgspec
import pytest

from gangline.formats.documents import Document
from gangline.formats.dra import allocation_json
from gangline.formats.extended_claims import ExtendedClaim
from gangline.model.devices import Claim
from gangline.model.policy import Policy
from gangline.offline.loading.load import load
from tests.cluster.differential import verdicts
from tests.cluster.differential.claims import Case
from tests.support.scene import START

CASES = int(os.environ.get("DIFFERENTIAL_CLAIMS", "200"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))
# kube-scheduler reads every slice for every pod, so a larger cluster is slower for each case.
AT_ONCE = 100


def ours(objects, node=None):
    """What Gangline gives the pod, which is the last object: its grants, or None if it waits."""
    kept = [o for o in objects if o["kind"] != "Node" or node in (None, o["metadata"]["name"])]
    engine = load([Document("case", "", each) for each in kept], Policy(), START).engine
    outcome = engine.decide(START)
    return outcome.placed[0].booking.grants if outcome.placed else None


def written(grant, pod):
    """The claim's allocation as Gangline would write it, and any mapping in the pod's status."""
    spec, allocation, mappings = grant.spec, grant.allocation, None
    if not grant.uid:
        made = ExtendedClaim(grant.key, json.dumps(pod).encode(), spec, allocation)
        spec, allocation = made.spec, made.allocation
        noted = json.loads(made.announce().body)["status"]["extendedResourceClaimStatus"]
        mappings = noted["requestMappings"]
    body = allocation_json(Claim(grant.key, grant.uid, spec), allocation, START)
    return msgspec.json.decode(msgspec.json.encode(body)), mappings


def comparable(allocation):
    """Share IDs are arbitrary, and kube-scheduler 1.34 leaves the tolerations out."""
    for result in allocation["devices"]["results"]:
        result.pop("tolerations", None)
        result["shareID"] = "shareID" in result
    return allocation


def picks(allocation):
    return [(r["request"], r["pool"], r["device"]) for r in allocation["devices"]["results"]]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", range(SEED, SEED + CASES, AT_ONCE))
def test_both_give_the_same_verdicts_and_write_the_same_form(cluster, first):
    admin = {"resource.kubernetes.io/admin-access": "true"}
    cluster.patch("Namespace", "default", {"metadata": {"labels": admin}})
    cases = [Case(seed) for seed in range(first, first + AT_ONCE)]
    stored = verdicts.store(cluster, cases)
    cluster.start_kube_scheduler()

    def all_tried():
        cluster.plane.check()
        pods = {each["metadata"]["name"]: each for each in cluster.list("Pod")}
        return all(each["status"].get("conditions") for each in pods.values()) and pods

    pods = cluster.wait_until(all_tried, timeout=300)
    claims = {each["metadata"]["name"]: each for each in cluster.list("ResourceClaim")}
    seen, disagreements = Counter(), []
    for case in cases:
        objects, pod = [stored[id(each)] for each in case.manifests], pods[case.name]
        node = pod["spec"].get("nodeName")
        own = (claims[each["resourceClaimName"]] for each in pod["spec"].get("resourceClaims", ()))
        if node and any(map(case.repeats_a_distinct_value, own)):
            seen["wrong"] += 1  # kube-scheduler's yes proves nothing then
            continue
        seen["yes" if node else "no"] += 1
        grants = ours(objects, node)
        if (grants is None) == bool(node) or (node and ours(objects) is None):
            disagreements.append(f"{case.name}: kube-scheduler says {pod['status']['conditions']}")
            continue
        extended = pod["status"].get("extendedResourceClaimStatus", {})
        assert bool(extended) == any(not grant.uid for grant in grants or ()), case.name
        for grant in grants or ():
            name = grant.key.partition("/")[2] if grant.uid else extended["resourceClaimName"]
            theirs = claims[name]["status"]["allocation"]
            allocation, mappings = written(grant, objects[-1])
            assert mappings == extended.get("requestMappings"), case.name
            # kube-scheduler tries pools and slices in no fixed order, so it may pick others.
            if picks(allocation) == picks(theirs):
                seen["forms"] += 1
                assert comparable(allocation) == comparable(theirs), case.name
    print(f"{seen['yes']} yes, {seen['no']} no, {seen['forms']} allocations alike in full")
    print(f"{seen['wrong']} left out, where kube-scheduler broke a distinctAttribute")
    assert not disagreements, "\n".join(disagreements)
    assert min(seen["yes"], seen["no"], seen["forms"]) >= AT_ONCE // 10
