"""The modelled cluster's own actors, with a real scheduler and no faults."""

from gangline.formats import kinds
from tests.faults.actors import RUNS_FOR, owned_by
from tests.faults.objects import phase_of, uid_of
from tests.faults.patches import merge
from tests.faults.world import World
from tests.support.build import budget, gang, nodes, pod, priority_class


def test_a_gang_is_bound_runs_and_makes_way_for_the_next():
    first = gang("a", 2, gpus=8, annotations={RUNS_FOR: "60"})
    world = World(nodes(2), first, gang("b", 2, gpus=8)).run(5)
    assert world.bound == {"a-0": "n0", "a-1": "n1"}
    assert world.get(kinds.VOLCANO_GROUP, "a")["status"]["phase"] == "Running"
    assert world.why("b-0").startswith("InsufficientResources")
    assert world.run(60).running == {"b": 2}
    assert phase_of(world.pod("a-0")) == "Succeeded"


def test_an_evicted_pod_is_recreated_and_waits():
    world = World(nodes(1), priority_class("high", 10), merge(pod("low", gpus=8), owned_by("Job")))
    before = uid_of(world.run(5).pod("low"))
    world.create(pod("high", gpus=8, priorityClassName="high")).run(10)
    assert world.bound == {"high": "n0"}
    assert uid_of(world.pod("low")) != before


def test_a_budget_shields_its_pods():
    low = pod("low", gpus=8, labels={"app": "low"})
    world = World(nodes(1), low, budget("low", {"app": "low"}, minAvailable=1)).run(5)
    assert world.create(pod("high", gpus=8, priority=10)).run(60).bound == {"low": "n0"}
