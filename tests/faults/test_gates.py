"""Whatever fails, gates open for no more pods than the queue has room for, and all pods run."""

import random

import pytest

from gangline.formats import kinds
from tests.engine.pending.test_gates import GATED, IN_LAB, LAB
from tests.faults.objects import name_of
from tests.faults.world import World
from tests.support.build import gang, nodes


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
