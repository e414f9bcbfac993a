"""A completion gives a turn only to the jobs that it could start, however many wait."""

import json

import pytest

from gangline.engine import Limits
from gangline.model.policy import Policy
from tests.support.build import GPU, gang, node, nodes, pod, queue
from tests.support.scene import Scene

MODEL = "nvidia.com/gpu.product"
NO_EVICTIONS = Policy(preempt=False, reclaim=False, reservations=0)


def distinct(count, prefix="w", **options):
    return [pod(f"{prefix}-{i:02}", cpu=f"{i + 1}m", **options) for i in range(count)]


def turns_after(scene, *ended):
    scene.decisions = 0
    return scene.delete_pods(*ended).run(5).decisions


@pytest.mark.parametrize(("freed", "started"), [(1, 1), (4, 4)])
def test_freed_room_is_offered_until_it_is_taken(freed, started):
    old = [pod("ends", gpus=freed, on="n0"), pod("stays", gpus=8 - freed, on="n0")]
    scene = Scene(nodes(1), old, distinct(40, gpus=1), policy=NO_EVICTIONS).run()
    assert turns_after(scene, "ends") == started
    assert sorted(scene.bound) == ["stays", *(f"w-{i:02}" for i in range(started))]


def test_the_queue_that_is_furthest_behind_gets_the_room():
    old = [pod(f"{name}-old", gpus=n, on="n0", queue=name) for name, n in (("a", 6), ("b", 1))]
    waiting = [distinct(20, name, gpus=1, queue=name) for name in "ab"]
    scene = Scene(nodes(1), queue("a"), queue("b"), old, policy=NO_EVICTIONS)
    scene.apply(pod("ends", gpus=1, on="n0", queue="a"), waiting).run()
    assert (turns_after(scene, "ends"), scene.running) == (1, {"a": 1, "b": 2})


@pytest.mark.parametrize(
    "waiting",
    [
        distinct(20, gpus=1, nodeSelector={MODEL: "A"}),
        [gang(f"w{i}", 2, gpus=5, cpu=i + 1) for i in range(20)],
    ],
    ids=["another model", "scattered cards"],
)
def test_room_that_a_job_cannot_use_gives_it_no_turn(waiting):
    machines = [node(name, labels={MODEL: name[0].upper()}) for name in ("a", "b0", "b1")]
    old = [pod("a", gpus=8, on="a"), pod("b", gpus=4, on="b0"), pod("ends", gpus=8, on="b1")]
    scene = Scene(machines, old, waiting, policy=NO_EVICTIONS).run()
    assert turns_after(scene, "ends") == 0
    assert turns_after(scene, "a", "b") > 0
    assert any(name.startswith("w") for name in scene.bound)


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_only_its_own_queues_completions_wake_a_job_that_is_over_a_capability(in_a_pool):
    quota = {"capability": {GPU: 2}}
    if in_a_pool:
        quota = {"annotations": {"gangline.io/pool-quotas": json.dumps({"A": quota})}}
    old = [pod(f"own-{i}", gpus=1, on="n0", queue="q") for i in range(2)]
    scene = Scene(nodes(2, labels={MODEL: "A"}), old, policy=NO_EVICTIONS)
    scene.apply(queue("q", **quota), pod("other", gpus=1, on="n1"))
    scene.apply(distinct(20, gpus=1, queue="q")).run()
    assert turns_after(scene, "other") == 0
    assert (turns_after(scene, "own-0"), scene.running) == (1, {"own": 1, "w": 1})


def test_reserved_room_and_the_next_reservation_give_no_turn_to_junior_jobs():
    old = [pod(f"old-{i}", gpus=4, on=f"n{i // 2}") for i in range(4)]
    policy = Policy(preempt=False, reclaim=False, order_by_size=False)
    scene = Scene(nodes(2), old, pod("big", gpus=8), policy=policy).run(1)
    scene.apply(distinct(30, gpus=4)).run(400)
    (reserved,) = {scene.ledger.node_of(e) for e in scene.ledger.pods.values() if e.nominated}
    first, second = (name for name, at in scene.bound.items() if at == reserved)
    assert turns_after(scene, first) <= 2
    assert turns_after(scene, second) <= 3
    assert "big" in scene.bound
    assert "room is reserved" in scene.why("w-00")


def test_a_look_for_victims_among_many_jobs_is_sliced():
    queues = [queue(name, deserved={GPU: 4}) for name in "ab"]
    old = [pod(f"old-{i}", gpus=1, on="n0", queue="a") for i in range(8)]
    scene = Scene(nodes(1), queues, old, distinct(60, gpus=5, queue="b"), limits=Limits(slice=200))
    scene.run().delete_pods("old-0").now += 5
    steps = list(iter(scene.step, None))
    assert len(steps) > 3
    assert all(each.waits for each in steps)
