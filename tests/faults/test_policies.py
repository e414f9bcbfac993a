"""A policy in Python holds through faults and failovers, and its own failures stop nobody else."""

import pytest
from msgspec.structs import replace

from tests.faults.features import Feature
from tests.faults.objects import dig
from tests.faults.simulation import PLAIN, Simulation
from tests.support.policies import custom

KEY = "example.com/region"


class Regions(Feature):
    def start(self, world):
        def same_region(pod, node):
            wanted = pod.annotations.get(KEY)
            assert wanted != "broken"
            return wanted in (None, node.annotations[KEY])

        def score(_, node):
            return 100 * (node.annotations[KEY] == "a")

        named = custom(annotations=[KEY], filter=same_region, score=score)
        world.policy = replace(world.policy, custom=(named,))

    def furnish(self, dice, nodes):
        for node in nodes:
            node["metadata"].setdefault("annotations", {})[KEY] = dice.choice("ab")
        return []

    def dress(self, dice, draft):
        if region := dice.choice(("a", "a", "b", "b", "broken", None, None)):
            draft.add({"metadata": {"annotations": {KEY: region}}})

    def forbids(self, pod, node, view):
        wanted, has = (dig(each, "metadata", "annotations", KEY) for each in (pod, node))
        return "the policy refuses it" if wanted and wanted != has else None


@pytest.mark.parametrize("seed", range(4))
def test_no_pod_is_bound_against_a_filter_and_none_waits_in_vain(seed):
    simulation = Simulation(seed, shares=PLAIN | {Regions: 1.0}).run()
    assert simulation.world.policy.custom
