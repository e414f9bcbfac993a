"""Held room outlasts crashes and cut watches, and placeholders never reach the API server."""

import random

import pytest

from gangline.formats import kinds
from tests.engine.test_expected import spark
from tests.faults.world import World
from tests.support.build import nodes, pod


@pytest.mark.parametrize("seed", range(12))
def test_every_started_driver_gets_its_executors(seed):
    rng = random.Random(seed)
    wanted = {name: rng.randint(1, 4) for name in "abcd"}
    jobs = [spark(name, 1 + executors) for name, executors in wanted.items()]
    world = World(nodes(3, cpu=4), jobs, seed=seed).run(10)
    started = list(world.running)
    world.create([pod(f"other-{i}", cpu=1) for i in range(12)]).run(5)
    executors = [(name, i) for name in started for i in range(wanted[name])]
    rng.shuffle(executors)
    faults = world.crash, lambda: world.cut(kinds.POD, 3), lambda: world.outage(3), lambda: None
    for name, i in executors:
        rng.choice(faults)()
        world.run(rng.uniform(0, 10)).create(pod(f"{name}-{i}", cpu=1, group=name))
        world.run(rng.uniform(0, 10))
    world.run(60)
    assert started
    assert {name: world.running[name] for name in started} == {n: 1 + wanted[n] for n in started}
    assert not [path for verb in ("POST", "PATCH") for path in world.sent(verb) if "come" in path]
