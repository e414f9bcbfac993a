"""Whatever fails, gates open for no more pods than the queue has room for, and all pods run."""

import random

import pytest

from gangline.formats import kinds
from tests.engine.pending.test_gates import GATED, IN_LAB, LAB
from tests.faults.actors import owned_by
from tests.faults.objects import name_of
from tests.faults.world import World
from tests.support.build import gang, nodes, pod


@pytest.mark.parametrize("seed", range(6))
def test_gangs_pass_one_after_another(seed):
    rng = random.Random(seed)
    gangs = {name: gang(name, 2, gpus=4, spec=IN_LAB, **GATED) for name in "abcd"}
    world = World(nodes(4), LAB, list(gangs.values()), seed=seed)
    faults = world.crash, lambda: world.cut(kinds.POD, 3), lambda: world.outage(3)
    world.run(0)
    world.on_request.append(lambda *_: rng.random() < 0.08 and world.after(0, rng.choice(faults)))
    while gangs:
        world.run(300, until=lambda: 2 in world.running.values()).run(20)
        [name] = world.running
        pods = world.all(kinds.POD)
        assert {name_of(p)[0] for p in pods if not p["spec"].get("schedulingGates")} == {name}
        world.delete(gangs.pop(name))


def test_room_that_is_held_for_a_successor_does_not_keep_its_gate_shut():
    members = gang("g", 2, gpus=4, spec=IN_LAB, **GATED)
    for member in members[1:]:
        member["metadata"] |= owned_by("Job", "g")["metadata"]
    world = World(nodes(2), LAB, members).run(10)
    world.create(pod("rival", gpus=4, **IN_LAB, **GATED)).run(5)
    world.workloads.delays["g"] = 20
    world.delete(members[1:]).run(10)
    assert world.core.ledger.held
    assert world.run(20).running == {"g": 2}
    assert world.pod("rival")["spec"]["schedulingGates"]
