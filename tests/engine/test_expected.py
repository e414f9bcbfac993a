"""Room is held for the pods that a group has yet to create."""

import random

import pytest
from msgspec.structs import replace

from gangline.model.groups import ExpectedPods, Group
from gangline.model.policy import Policy
from tests.support.build import GPU, group, hypernode, node, nodes, pod, priority_class, queue
from tests.support.scene import ALL_IN_SLICES, Scene

EVERY_WAY = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])


def spark(name, cpu=3, more=None, **spec):
    minimum = {"cpu": str(cpu)} | (more or {})
    return group(name, 1, minResources=minimum, **spec), pod(f"{name}-driver", cpu=1, group=name)


@EVERY_WAY
def test_the_rest_of_min_resources_is_held_until_its_pods_take_it(limits):
    scene = Scene(node("n", cpu=3), spark("a"), spark("b"), limits=limits).run()
    assert set(scene.bound) == {"a-driver"}
    scene.apply(pod("other", cpu=1)).run(10)
    assert scene.engine.pod_count == 3
    scene.apply(pod("a-executor", cpu=2, group="a")).run(10)
    assert set(scene.bound) == {"a-driver", "a-executor"}
    assert not scene.engine.holds


def test_a_hold_ends_after_the_stated_time():
    scene = Scene(node("n", cpu=3), spark("a"), policy=Policy(hold_seconds=60)).run()
    assert "other" not in scene.apply(pod("other", cpu=2)).run(59).bound
    assert "other" in scene.run(2).bound


def test_a_hold_ends_with_the_groups_pods():
    scene = Scene(node("n", cpu=3), spark("a"), spark("b")).run()
    assert set(scene.delete_pods("a-driver").run().bound) == {"b-driver"}


def test_a_hold_counts_against_the_queue():
    jobs = spark("a", queue="q"), spark("b", queue="q")
    scene = Scene(node("n"), queue("q", capability={"cpu": 5}), jobs).run()
    assert set(scene.bound) == {"a-driver"}
    assert scene.why("b-driver").startswith("QueueQuota")


@pytest.mark.parametrize(("later", "held"), [(10, True), (301, False)])
def test_a_new_process_holds_what_the_last_one_did(later, held):
    old = Scene(node("n", cpu=3), spark("a")).run()
    new = Scene(node("n", cpu=3), pod("other", cpu=2), spark("a")[0])
    new.engine.put_pod(old.info("a-driver").pod)
    assert ("other" not in new.run(later).bound) == held


def test_gpus_are_held_on_tainted_nodes_but_not_on_cordoned_ones():
    tainted, cordoned = node("gpu"), node("cordoned")
    tainted["spec"] = {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}
    cordoned["spec"] = {"unschedulable": True}
    jobs = [spark(name, more={GPU: "8"}) for name in "ab"]
    assert set(Scene(node("cpu", gpus=0), tainted, cordoned, jobs).run().bound) == {"a-driver"}


@EVERY_WAY
def test_a_group_preempts_for_its_whole_minimum(limits):
    low = [pod(f"low-{i}", cpu=1, on="n") for i in range(4)]
    urgent = priority_class("high", 9), spark("a", priorityClassName="high")
    scene = Scene(node("n", cpu=4), low, urgent, limits=limits).run()
    assert len(scene.reap()) == 3
    assert scene.run(5).running == {"low": 1, "a": 1}


@EVERY_WAY
def test_held_room_is_preempted_with_its_gang_and_only_real_pods_are_evicted(limits):
    scene = Scene(node("cpu", gpus=0), node("gpu"), spark("a", more={GPU: "8"}), limits=limits)
    scene.run().apply(pod("urgent", gpus=8, priority=9)).run()
    assert scene.reap() == ["a-driver"]
    assert set(scene.run(5).bound) == {"urgent"}


@pytest.mark.parametrize("seed", range(10))
def test_executors_always_find_the_room_that_was_held(seed):
    rng = random.Random(seed)
    wanted = {name: rng.randint(1, 5) for name in "abcd"}
    scene = Scene(nodes(3, cpu=4), [spark(name, 1 + n) for name, n in wanted.items()]).run()
    started = list(scene.running)
    scene.apply([pod(f"other-{i}", cpu=1) for i in range(12)]).run()
    executors = [(name, i) for name in started for i in range(wanted[name])]
    rng.shuffle(executors)
    for name, i in executors:
        assert f"{name}-{i}" in scene.apply(pod(f"{name}-{i}", cpu=1, group=name)).run(1).bound
    assert started
    assert not scene.engine.holds


@EVERY_WAY
def test_expected_pods_keep_their_room_in_the_gangs_domain(limits):
    racks = [
        hypernode("small", 1, nodes=["n0", "n1"]),
        hypernode("large", 1, nodes=["n2", "n3", "n4"]),
    ]
    scene = Scene(nodes(5), racks, limits=limits)
    for name in "ab":
        scene.apply(group(name, 3, networkTopology={"mode": "hard", "highestTierAllowed": 1}))
        scene.apply(pod(f"{name}-leader", gpus=8, group=name))
        leader, stated = (
            scene.info(f"{name}-leader").pod,
            scene.ledger.all(Group)[f"default/{name}"],
        )
        workers = ExpectedPods(leader.shape, 2, labels={"role": "worker"})
        scene.engine.put(replace(stated, expected=(workers,)), stated.key)
    scene.run().apply([pod(f"other-{i}", gpus=8) for i in range(4)]).run()
    assert scene.running == {"a": 1, "other": 2}
    for i in range(2):
        scene.apply(pod(f"a-{i}", gpus=8, group="a", labels={"role": "worker"})).run(1)
        assert scene.running["a"] == 2 + i
    assert {on for name, on in scene.bound.items() if name[0] == "a"} == {"n2", "n3", "n4"}
    assert not scene.engine.holds


@pytest.mark.parametrize(
    ("hard", "admitted"),
    [({"limits.cpu": "16"}, 2), ({"limits.cpu": "15"}, 1), ({"pods": "7"}, 1), ({"pods": "3"}, 0)],
)
def test_whole_gangs_are_admitted_against_quotas_on_pods_and_limits(hard, admitted):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "spec": {"hard": hard}}
    quota |= {"metadata": {"name": "q", "namespace": "default"}, "status": {"hard": hard}}
    limits = {"gangline.io/min-limits": '{"cpu": "8"}'}
    groups = [group(name, 4, annotations=limits, minResources={"cpu": "4"}) for name in "ab"]
    scene = Scene(node("n"), quota, groups).run()
    assert sum(job.admitted for job in scene.ledger.jobs.values()) == admitted


@pytest.mark.parametrize("at_once", [True, False], ids=["pods at once", "one by one"])
@pytest.mark.parametrize(("cpu", "running"), [(2, {}), (3, {"a": 3})])
def test_pods_that_exist_start_only_if_those_that_make_up_the_minimum_fit(at_once, cpu, running):
    scene = Scene(node("n", cpu=cpu - 1), spark("a"))
    for i in range(5):
        (scene if at_once else scene.run()).apply(pod(f"a-{i}", cpu=1, group="a"))
    assert scene.apply(node("n", cpu=cpu)).run().running == running


def test_an_admitted_group_whose_pods_never_come_holds_its_queue_only_for_a_time():
    def wanting(name):
        return group(name, 1, minResources={GPU: 8})

    capped = queue("default", capability={GPU: 8})
    scene = Scene(node("n0"), capped, wanting("idle"), policy=Policy(reservations=0)).run()
    later = scene.apply(wanting("later")).run(299).ledger.jobs["default/later"]
    assert (later.admitted, scene.engine.next_alarm()) == (False, scene.now + 1)
    scene.run(1)
    assert later.admitted


@pytest.mark.parametrize(
    ("gpus", "words"), [(8, "minResources; for "), (16, "minResources, but even when empty")]
)
def test_a_refusal_does_not_count_held_room_as_pods(gpus, words):
    scene = Scene(node("n0"), pod("old", gpus=1, on="n0"))
    scene.apply(group("g", 1, minResources={GPU: gpus}), pod("driver", cpu=1, group="g")).run()
    assert f"the gang needs room for all of its {words}" in scene.why("driver")
