"""DRA devices stay held for a job that restarts, whether its pods or their claims go first."""

import pytest

from gangline.formats import kinds
from tests.faults.actors import owned
from tests.faults.world import World
from tests.support import dra
from tests.support.build import group, node, pod

NAMES = ("g-0", "g-1")


@pytest.mark.parametrize("before", ["nothing", "crash", "standby"])
@pytest.mark.parametrize(
    "order",
    [
        "terminate pods claims crash",
        "terminate claims pods crash",
        "terminate crash claims pods",
        "terminate pods crash claims",
        "pods claims crash",
    ],
)
def test_a_rival_gets_no_held_device(before, order):
    members = owned([pod(name, group="g", **dra.using(name)) for name in NAMES])
    site = node("n", gpus=0), dra.device_class(), dra.device_slice("n", 2)
    world = World(site, group("g", 2), members, claims := list(map(dra.claim, NAMES))).run(5)
    for name, claim in zip(NAMES, claims, strict=True):
        uid = world.pod(name)["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
        world.patch(claim, {"metadata": {"ownerReferences": [owner]}})
    world.create(dra.claim("rival"), pod("rival", **dra.using("rival"))).run(5)
    assert set(world.bound) == set(NAMES)
    world.workloads.ended.add("owner")
    {"nothing": list, "crash": world.crash, "standby": world.add_replica}[before]()
    world.run(5)

    def free_claims():
        for claim in claims:
            world.patch(claim, {"metadata": {"finalizers": None}, "status": None}).delete(claim)

    steps = {
        "terminate": lambda: world.delete(members, grace=60),
        "pods": lambda: world.delete(members),
        "claims": free_claims,
        "crash": world.crash,
    }
    for step in order.split():
        steps[step]()
        world.run(1)
    assert len(world.all(kinds.RESOURCE_CLAIM)) == 1
    assert world.run(30).bound == {}
    assert set(world.run(120).bound) == {"rival"}
