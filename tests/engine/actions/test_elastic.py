"""Pods beyond a gang's minimum, as preemptors and as victims."""

import pytest

from gangline.model.groups import Group
from gangline.model.policy import Policy
from tests.support.build import GPU, gang, group, node, nodes, pod, priority_class, queue
from tests.support.scene import ALL_IN_SLICES, Scene, evicted, nodes_of, plan

HIGH = priority_class("high", 10)


def running(name, count, **options):
    return [pod(f"{name}-{i}", gpus=1, on="n0", **options) for i in range(count)]


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize(
    ("own", "policy", "gets"),
    [
        pytest.param({"guarantee": {"resource": {GPU: 5}}}, Policy(), 5, id="to its guarantee"),
        pytest.param({"deserved": {GPU: 3}}, Policy(), 3, id="to what it deserves"),
        pytest.param({}, Policy(), 4, id="to its share by weight"),
        pytest.param({}, Policy(elastic_pods_evict=False), 1, id="unless that is turned off"),
    ],
)
def test_spare_pods_reclaim(own, policy, gets, limits):
    borrowers = running("a", 8, queue="a")
    elastic = gang("b", 8, minimum=1, gpus=1, spec={"queue": "b"})
    scene = Scene(
        node("n0"), queue("a"), queue("b", **own), borrowers, policy=policy, limits=limits
    )
    scene.run().apply(elastic)
    while gone := scene.run(5).reap():
        scene.apply(pod(name, gpus=1, queue="a") for name in gone)
    assert scene.running == {"a": 8 - gets, "b": gets}
    assert len(scene.victims) == gets


def test_spare_pods_preempt_lower_priorities():
    elastic = gang("b", 3, minimum=1, gpus=2, spec={"priorityClassName": "high"})
    result = plan(node("n0"), HIGH, running("a", 8), elastic)
    assert (len(result.bindings), len(result.evictions)) == (3, 6)


def test_spare_pods_do_not_preempt_beyond_their_queues_share():
    queues = queue("a", deserved={GPU: 4}), queue("b", deserved={GPU: 4}, reclaimable=False)
    elastic = gang("e", 8, minimum=1, gpus=1, spec={"priorityClassName": "high", "queue": "b"})
    waiting = pod("a", gpus=4, queue="a")
    result = plan(node("n0"), HIGH, queues, running("b", 8, queue="b"), elastic, waiting)
    assert len(result.bindings) == 4


def test_two_elastic_jobs_do_not_take_turns_at_evicting_each_other():
    def job(name):
        return gang(name, 8, minimum=1, gpus=1, spec={"queue": name})

    scene = Scene(node("n0"), queue("a"), queue("b"), job("a")).run().apply(job("b"))
    for _ in range(20):
        scene.apply(pod(name, gpus=1, group=name[0]) for name in scene.run(5).reap())
    assert (scene.running, len(scene.victims)) == ({"a": 4, "b": 4}, 4)


def test_a_batch_keeps_its_room_while_its_victims_go_one_by_one():
    queues = queue("a"), queue("b", deserved={GPU: 4})
    elastic = gang("b", 4, minimum=1, gpus=1, on=["n0"], spec={"queue": "b"})
    scene = Scene(node("n0"), queues, running("a", 7, queue="a"), elastic).run()
    for name in scene.victims:
        scene.delete_pods(name).apply(pod(name, gpus=1, queue="a")).run(2)
    assert (scene.running, len(scene.victims)) == ({"a": 4, "b": 4}, 3)


def test_a_group_that_may_start_in_part_starts_the_members_that_fit_its_quota():
    members = [pod(f"j-{n}", gpus=n, group="j") for n in (5, 2, 1)]
    capped = queue("default", capability={GPU: 3})
    assert sorted(nodes_of(plan(node("n0"), capped, group("j", 2), members))) == ["j-1", "j-2"]


@pytest.mark.parametrize("size", [2, 100])
def test_spare_pods_go_before_whole_jobs(size):
    def job(name, first):
        on = [f"n{first + i}" for i in range(size)]
        return gang(name, size, minimum=size // 2, gpus=8, on=on)

    urgent = gang("u", size, gpus=8, spec={"priorityClassName": "high"})
    gone = evicted(plan(nodes(2 * size), HIGH, job("a", 0), job("b", size), urgent))
    assert [name[0] for name in gone] == ["a"] * (size // 2) + ["b"] * (size // 2)


def owned(manifest, owner):
    reference = {"apiVersion": "v1", "kind": "Pod", "name": owner, "uid": owner, "controller": True}
    manifest["metadata"]["ownerReferences"] = [reference]
    return manifest


@pytest.mark.parametrize(
    ("driver", "grouped", "owns"),
    [
        pytest.param({}, True, True, id="an owner in its group"),
        pytest.param({}, False, True, id="an owner of lone pods"),
        pytest.param({"labels": {"spark-role": "driver"}}, True, False, id="a driver"),
        pytest.param({"task": "master"}, True, False, id="a master"),
        pytest.param({"priority": 5}, True, False, id="a higher priority"),
    ],
)
@pytest.mark.parametrize(
    ("cpus", "victims"), [(5, ["e-1", "e-2"]), (13, ["driver", "e-0", "e-1", "e-2"])]
)
def test_a_pod_whose_loss_ends_the_rest_goes_last_and_with_them(
    driver, grouped, owns, cpus, victims
):
    options = {"on": "n0", "group": "app" if grouped else None}
    first = pod("driver", cpu=1, **options, **driver)
    first["metadata"]["uid"] = "driver"
    executors = [pod(f"e-{i}", cpu=4, **options) for i in range(3)]
    executors = [owned(each, "driver") for each in executors] if owns else executors
    urgent = pod("urgent", cpu=cpus, priority=10)
    assert evicted(plan(node("n0", cpu=13), group("app", 1), first, executors, urgent)) == victims


@pytest.mark.parametrize(
    ("problem", "victims"), [("", ["low-1"]), ("spec: malformed", ["low-0", "low-1"])]
)
def test_a_gang_whose_minimum_cannot_be_read_has_no_spare_pods(problem, victims):
    scene = Scene(node("n0"), gang("low", 2, minimum=1, gpus=4)).run()
    scene.engine.put(Group(key="default/low", problem=problem), "default/low")
    assert scene.apply(pod("urgent", gpus=4, priority=10)).run(1).victims == victims


@pytest.mark.parametrize(("deserved", "running"), [(8, 2), (4, 1)])
def test_a_spare_pod_takes_room_reserved_for_a_borrower_only_within_quota(deserved, running):
    queues = queue("a", deserved={GPU: deserved}), queue("b", deserved={GPU: 0})
    elastic = gang("g", 1, gpus=4, on=["n0"], spec={"queue": "a"})
    scene = Scene(nodes(1), queues, elastic, pod("large", gpus=8, queue="b")).run().run(301)
    assert "reserved" in scene.why("large")
    assert scene.apply(pod("g-1", gpus=4, group="g")).run().running == {"g": running}
