"""What the engine makes of an extender's answers and of the nodes' loads."""

import pytest

from gangline.model.extender import Answers, Extender, Verdict
from gangline.model.node_load import LoadRules, NodeLoads
from gangline.model.policy import Policy
from tests.support.build import GPU, gang, node, nodes, pod
from tests.support.scene import ALL_IN_SLICES, Scene

both_ledgers = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["live", "copy"])
EXTENDED = Policy(extender=Extender(url="", predicate="p", resources=frozenset({GPU})))
MEASURED = Policy(node_load=LoadRules())


def only(*names):
    return Verdict(frozenset(names), others="refused by the extender (no)")


def answer(scene, name, verdict):
    info = scene.info(name)
    scene.engine.put(Answers({(info.pod.shape, info.pod.task): verdict}), info.job.key)
    scene.engine.wake(info.job)
    return scene.run(1)


def measure(scene, **cpu):
    nothing = {"cpu": {}, "memory": {}, "pods": {}}
    loads = NodeLoads({"cpu": cpu, "memory": dict.fromkeys(cpu, 0.0)}, nothing)
    scene.engine.put(loads, "")
    scene.engine.put(scene.ledger.policy.node_load.overloaded(loads), "")
    return scene


@both_ledgers
def test_only_the_pods_that_an_extender_manages_wait_for_it(limits):
    pods = pod("a", gpus=1), pod("b", gpus=1), pod("plain", cpu=1)
    scene = Scene(nodes(3), pods, policy=EXTENDED, limits=limits).run()
    assert list(scene.bound) == ["plain"]
    assert scene.why("a") == "WaitingForExtender: the extender has yet to answer"
    assert list(scene.engine.unanswered) == [scene.info(name).job.key for name in "ab"]
    assert answer(scene, "a", only()).why("a").endswith("3 nodes refused by the extender (no)")
    assert answer(scene, "b", only("n2")).bound["b"] == "n2"  # alike, but with its own verdict
    assert answer(scene, "a", Verdict(scores=(("n1", 500.0),))).bound["a"] == "n1"


@both_ledgers
def test_nothing_is_evicted_before_an_answer_or_against_it_and_cleared_room_is_kept(limits):
    running = pod("cheap", gpus=8, on="n0"), pod("dear", gpus=8, on="n1", priority=5)
    urgent = pod("urgent", gpus=8, priority=10)
    scene = Scene(nodes(2), running, urgent, policy=EXTENDED, limits=limits).run()
    assert scene.victims == []
    assert answer(scene, "urgent", only("n1")).victims == ["dear"]
    scene.engine.remove(Answers, scene.info("urgent").job.key)  # as after a failover
    scene.reap()
    assert scene.run(5).info("urgent").nominated
    assert answer(scene, "urgent", only("n0", "n1")).bound["urgent"] == "n1"


def test_an_extender_is_asked_only_about_nodes_that_could_hold_the_pod():
    tainted = node("tainted", taints=[{"key": "k", "effect": "NoSchedule"}])
    cluster = node("full"), pod("old", gpus=8, on="full"), node("small", gpus=1), tainted
    scene = Scene(cluster, pod("a", gpus=2), policy=EXTENDED)
    answer(scene, "a", only())
    assert scene.engine.nodes_for(scene.info("a"), scene.now) == ["full"]


@both_ledgers
def test_an_overloaded_node_takes_no_pod_and_loses_none_until_it_cools(limits):
    scene = Scene(nodes(2), pod("low", gpus=8, on="n0"), policy=MEASURED, limits=limits)
    measure(scene, n0=0.9, n1=0.81).apply(pod("a", gpus=8, priority=9)).run()
    assert "NodesOverloaded: " in scene.why("a")
    assert "1 node with a CPU load above 80%" in scene.why("a")
    tries = scene.decisions
    assert measure(scene, n0=0.95, n1=0.85).run(1).decisions == tries
    assert measure(scene, n0=0.9, n1=0.8).run(5).bound == {"low": "n0", "a": "n1"}


def test_a_preemptor_keeps_the_node_that_it_has_cleared():
    running = pod("x", gpus=8, on="n0"), pod("y", gpus=8, on="n1", priority=1)
    scene = Scene(nodes(2), running, pod("a", gpus=8, priority=9), policy=MEASURED).run()
    scene.update(scene.info("a"), nominated="n0")
    measure(scene, n0=0.99).reap()
    assert (scene.run(5).victims, scene.bound["a"]) == (["x"], "n0")


def test_a_gang_that_restarts_returns_to_the_nodes_that_it_loaded_itself():
    owner = {"ownerReferences": [{"kind": "Job", "name": "j", "uid": "u", "controller": True}]}
    scene = Scene(nodes(2), policy=MEASURED)
    members = gang("g", 2, gpus=8)
    for member in members[1:]:
        member["metadata"] |= owner
    lost = scene.apply(members).run().info("g-1")
    measure(scene, n0=0.99, n1=0.99).engine.pod_ending(lost, lost.pod)
    scene.delete_pods("g-1").run(1).apply(members[2])
    assert "g-1" in scene.run(1).bound


def test_pods_go_to_idle_nodes_but_not_all_to_the_idlest():
    scene = Scene(nodes(4, gpus=0), policy=MEASURED)
    measure(scene, n0=0.7, n1=0.1, n2=0.15)  # nothing is known of n3
    placed = list(scene.apply(gang("a", 4, cpu=8)).run().bound.values())
    assert (len(placed), set(placed)) == (4, {"n1", "n2"})
