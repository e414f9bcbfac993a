"""What is derived from the cluster is kept while it is true, and no longer."""

import cProfile
import gc
import random

import numpy as np
import pytest

from gangline.engine.ledger.nodes import Columns
from gangline.engine.plugins.interpod.domains import domains_of
from gangline.engine.plugins.node_affinity import eligibility
from gangline.engine.plugins.volumes.reach import in_zones
from gangline.engine.work import Budget
from gangline.model.policy import Policy
from gangline.model.selectors import Requirement
from tests.support.build import hypernode, node, nodes, pod
from tests.support.scene import Scene

RACKS = Policy(topology_labels=("rack",))
ZONE = "topology.kubernetes.io/zone"
PROBE = pod("probe", cpu=1000, nodeSelector={"pool": "a"})


def names_in(scene, mask):
    return sorted(scene.ledger.nodes.names[row] for row in np.flatnonzero(mask))


def racks(scene):
    domains, table = domains_of(scene.ledger.nodes, "rack", Budget()), scene.ledger.nodes
    return {name: domains.values[domains.ids[row]] for name, row in table.rows.items()}


def tree(scene):
    names = scene.ledger.nodes.names
    return [(d.name, [names[row] for row in d.rows]) for d in scene.engine.tree.root.walk()]


def eligible(scene):
    shape = scene.info("probe").pod.shape
    return names_in(scene, eligibility(scene.ledger, shape, "default", Budget()).ceiling())


def zoned(scene):
    return names_in(scene, in_zones(scene.ledger.nodes, (Requirement(ZONE, "In", ("a",)),)))


def usable(scene):
    return names_in(scene, scene.ledger.nodes.usable)


@pytest.mark.parametrize("seed", range(5))
def test_cached_values_equal_fresh_ones(seed):
    rng, scene, objects = random.Random(seed), Scene(PROBE, policy=RACKS), {}
    settings = {f"n{i}": {"labels": {}} for i in range(3)}
    for _ in range(120):
        name, action = rng.choice(list(settings)), rng.random()
        own = settings[name]
        if action < 0.7:
            key = rng.choice(["rack", "pool", "switch", "note", ZONE])
            own["labels"] = own["labels"] | {key: rng.choice("ab")}
        elif action < 0.8:
            own["unschedulable"] = not own.get("unschedulable")
        else:
            own["taints"] = rng.choice([[], [{"key": "t", "effect": "NoSchedule"}]])
        manifest = node(name, **own)
        if rng.random() < 0.1:
            match = {"labelMatch": {"matchLabels": {"switch": rng.choice("ab")}}}
            name, manifest = "h", hypernode("h", 1, members=[{"type": "Node", "selector": match}])
        objects[name] = manifest
        scene.apply(manifest)
        if rng.random() < 0.05:
            scene.delete(objects.pop(name))
        fresh = Scene(PROBE, *objects.values(), policy=RACKS)
        for derived in rng.sample([racks, tree, eligible, zoned, usable], 2):
            assert derived(scene) == derived(fresh)


@pytest.mark.parametrize(
    ("change", "masks_stay", "tree_stays"),
    [
        ({"labels": {"rack": "a", "inspected": "yes"}}, True, True),
        ({"labels": {"rack": "a"}, "annotations": {"seen": "now"}}, True, True),
        ({"labels": {"rack": "a"}, "cpu": 1}, False, True),
        ({"labels": {"rack": "a"}, "unschedulable": True}, False, True),
        ({"labels": {"rack": "b"}}, False, False),
    ],
)
def test_a_change_drops_only_what_read_it(change, masks_stay, tree_stays):
    scene = Scene(nodes(2, labels={"rack": "a"}), policy=RACKS)
    before = scene.ledger.nodes.usable, scene.engine.tree
    scene.apply(node("n0", **change))
    stays = scene.ledger.nodes.usable is before[0], scene.engine.tree is before[1]
    assert stays == (masks_stay, tree_stays)


def test_building_the_tree_counts_as_work():
    scene = Scene([node(f"n{i}", labels={"rack": f"r{i // 2}"}) for i in range(100)], policy=RACKS)
    before = scene.engine.work
    assert len(scene.engine.tree.root.children) == 50
    assert scene.engine.work - before > 10 * 50  # a domain takes over 10 µs to make


def odd(prefix, count):
    return {f"example.com/{prefix}-{i}": "1" for i in range(count)}


def test_resources_that_nothing_has_or_asks_for_are_forgotten():
    def columns():
        every = (each for each in gc.get_objects() if isinstance(each, Columns))
        return {key for each in every for key in each if "passing" in str(key)}

    has = odd("passing", 3) | {"passing.example.com/gpu": "1"}
    passing = [
        node("rare", resources=has),
        pod("holds", resources=has, on="rare"),
        pod("waits", resources=has),
        pod("stray", resources=odd("passing-stray", 3), on="n"),
    ]
    scene = Scene(node("n"), pod("low", gpus=8, on="n"), passing).run().run(400)
    assert len(columns()) == 7
    scene.delete(passing).apply(pod("urgent", gpus=8, priority=1)).run().reap()
    scene.run()
    assert not scene.ledger.free["example.com/passing-read"].any()
    assert columns() == set()


def test_unused_resource_names_do_not_slow_other_events():
    def calls(names):
        stray = pod("stray", resources=odd("r", names), on="other")
        scene = Scene(node("n"), node("other", gpus=0), stray, pod("a", gpus=8)).run()
        scene.apply(pod("b", gpus=8)).run()
        with cProfile.Profile() as profile:
            scene.delete(pod("a")).run()
        assert scene.info("b").placed
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(300) < calls(1) + 100
