"""Which gangs would ask an autoscaler for nodes, as `plan` tells it."""

import pytest

from gangline.model.policy import Policy
from gangline.model.provisioning import Provisioning
from tests.support.build import GPU, gang, group, hypernode, node, nodes, pod, queue
from tests.support.scene import plan

POLICY = Policy(provisioning=Provisioning("class", requests_per_queue=2))
CAPPED, IN_Q = queue("q", capability={GPU: "24"}), {"queue": "q"}
BUSY = node("n"), pod("busy", gpus=8, on="n")
CONSUMES = {"autoscaling.x-k8s.io/consume-provisioning-request": "theirs"}
DEPRECATED = {"cluster-autoscaler.kubernetes.io/consume-provisioning-request": "theirs"}


def two(name="g", **options):
    return gang(name, 2, gpus=8, **options)


def in_a_rack(mode):
    spec = {"networkTopology": {"mode": mode, "highestTierAllowed": 1}}
    return [*nodes(1), hypernode("rack", 1, nodes=["n0"]), *two(spec=spec)]


def unlike(size):
    return [group("g", size), *(pod(f"g-{i}", group="g", cpu=i + 1) for i in range(size))]


def asks(manifests, policy=POLICY):
    pending = plan(*manifests, policy=policy).pending
    assert pending
    return {each.job.partition("/")[2] for each in pending if "would ask for" in each.message}


CASES = {
    "no nodes at all": (two(), "g"),
    "busy nodes": ([*BUSY, *two()], "g"),
    "a node group with no nodes yet": ([node("n"), *two(nodeSelector={"a": "b"})], "g"),
    "a preferred topology": (in_a_rack("soft"), "g"),
    "32 kinds of pod": (unlike(32), "g"),
    "33 kinds of pod": (unlike(33), ""),
    "a required topology": (in_a_rack("hard"), ""),
    "a lone pod": ([pod("p", gpus=8)], ""),
    "gates": (two(schedulingGates=[{"name": "wait"}]), ""),
    "members to come": (two(minimum=3), ""),
    "spare pods": ([*nodes(2), *gang("g", 4, minimum=2, gpus=8)], ""),
    "a missing queue": (two(spec=IN_Q), ""),
    "somebody else's request": (two(annotations=CONSUMES), ""),
    "the same, by the deprecated key": (two(annotations=DEPRECATED), ""),
    "more than its quota": ([CAPPED, *gang("g", 4, gpus=8, spec=IN_Q)], ""),
    "quota for one of two": ([CAPPED, *two("a", spec=IN_Q), *two("b", spec=IN_Q)], "a"),
    "more gangs than a queue may ask for": ([*two("a"), *two("b"), *two("c")], "ab"),
}


@pytest.mark.parametrize(("manifests", "expected"), CASES.values(), ids=CASES)
def test_a_gang_asks_only_if_nodes_would_let_it_start(manifests, expected):
    assert asks(manifests) == set(expected)


def test_nobody_asks_by_default():
    assert asks(two(), Policy()) == set()


def test_a_gang_of_too_many_kinds_says_so():
    message = plan(*unlike(33), policy=POLICY).pending[0].message
    assert "it has 33 kinds of pod, and the limit is 32" in message
