"""A completion gives a turn only to the jobs that it could start, however many wait."""

import json
import random

import numpy as np
import pytest

from gangline.engine import Limits
from gangline.model.policy import Policy
from gangline.model.reasons import ClusterEvent
from tests.support.build import GPU, gang, group, node, nodes, pod, queue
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


def scattered(**options):
    """Each of the gangs must be asked about room on n0, and none fits."""
    old = [pod(f"cpu-{i}", cpu="1m", on="n0", queue="a") for i in range(10)]
    old.append(pod("old", gpus=4, on="n1", queue="a"))
    gangs = [gang(f"w{i}", 2, gpus=5, cpu=f"{i + 1}m", spec={"queue": "a"}) for i in range(40)]
    scene = Scene(nodes(2), queue("a"), queue("b"), old, gangs, policy=NO_EVICTIONS, **options)
    return scene.run(), gangs


def test_a_stream_of_completions_does_not_keep_every_job_from_its_turn():
    scene, _ = scattered(limits=Limits(slice=100))
    scene.apply(pod("new", gpus=1, queue="b"))
    for i in range(10):
        scene.delete_pods(f"cpu-{i}").step()
    assert "new" in scene.bound


def test_the_jobs_may_all_be_deleted_while_room_is_offered_to_them():
    scene, gangs = scattered(limits=Limits(slice=30))
    scene.delete_pods("cpu-0").step()
    assert "new" in scene.delete(gangs).apply(pod("new", gpus=1)).run(5).bound


def test_an_offer_follows_the_order_of_the_jobs_that_are_left():
    old = [pod(f"old-{i}", gpus=4, on="n0") for i in range(2)]
    waiting = [pod(f"w-{i}", gpus=4, cpu=cpu) for i, cpu in enumerate((1, 2, 3, 2))]
    scene = Scene(nodes(1), old, waiting, policy=NO_EVICTIONS).run()
    scene.delete_pods("old-0", "old-1").step()
    assert sorted(scene.delete_pods("w-1").run().bound) == ["w-0", "w-2"]


@pytest.mark.parametrize("seed", range(10))
def test_the_jobs_that_wait_for_room_stay_in_order_whatever_comes_goes_or_changes_places(seed):
    draw, scene = random.Random(seed), Scene(nodes(2), map(queue, "ab"), policy=NO_EVICTIONS)
    pending, names, most = scene.engine._pending, [], 0
    for i in range(150):
        if len(names) > 25 or (names and draw.random() < 0.3):
            scene.delete_pods(names.pop(draw.randrange(len(names))))
        else:
            asks = {"gpus": draw.choice((2, 4, 8)), "cpu": draw.randint(1, 2)}
            home = {"queue": draw.choice("ab"), "namespace": draw.choice("xyz")}
            scene.apply(pod(f"p{i}", **asks, **home))
            names.append(f"p{i}")
        scene.run(draw.choice((0, 1, 3600)))
        kept = pending.wants.by_line(np.ones(256, bool))
        fresh = sorted(map(pending.entry, pending.listeners.get(ClusterEvent.ROOM, ())))
        assert [entry for line in kept.values() for entry in line] == fresh
        most = max(most, len(fresh))
    assert most > 5
    assert pending.sorts > 5


@pytest.mark.parametrize("grown", ["machines", "jobs", "queues"])
def test_ten_times_the_cluster_makes_a_completion_at_most_ten_times_the_work(grown):
    def work(machines, jobs, queues):
        old = [pod(f"old-{i}", gpus=8, on=f"n{i}", queue=f"q{i % queues}") for i in range(machines)]
        asks = ({"gpus": 2 ** (i % 4), "queue": f"q{i % queues}"} for i in range(jobs))
        waiting = [pod(f"w-{i}", cpu=f"{i + 1}m", **each) for i, each in enumerate(asks)]
        homes = [queue(f"q{i}") for i in range(queues)]
        scene = Scene(nodes(machines), homes, old, waiting, policy=NO_EVICTIONS).run()
        before = scene.ledger.meter.work
        assert sum(turns_after(scene, f"old-{i}") > 0 for i in range(5)) == 5
        return scene.ledger.meter.work - before

    small = {"machines": 30, "jobs": 60, "queues": 3}
    assert work(**small | {grown: 10 * small[grown]}) <= 10 * work(**small)


def test_filling_the_nodes_of_a_large_gang_takes_work_in_step_with_their_number():
    def work(size):
        old = gang("old", size, gpus=8, on=[f"n{i}" for i in range(size)])
        waiting = [pod(f"w-{i}", gpus=8) for i in range(size)], pod("x", gpus=8, cpu=1)
        scene = Scene(nodes(size), old, *waiting, policy=NO_EVICTIONS).run()
        before = scene.delete(old).ledger.meter.work
        assert len(scene.run().bound) == size
        return scene.ledger.meter.work - before

    assert work(400) < 5 * work(100)


def test_room_that_is_held_for_a_job_does_not_hide_freed_quota_from_it():
    def member(name, **options):
        made = pod(name, gpus=4, group="g", **options)
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "g", "uid": "g"}
        made["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        return made

    policy = Policy(preempt=False, reclaim=False, reservations=0, restart_hold_seconds=600)
    old = group("g", 1, queue="q"), member("lost", on="n0"), pod("x", gpus=4, on="n1", queue="q")
    scene = Scene(nodes(2), queue("q"), old, policy=policy).run()
    scene.engine.pod_ending(lost := scene.info("lost"), lost.pod)
    scene.delete_pods("lost").run(1).apply(queue("q", capability={GPU: 4}), member("next")).run(1)
    assert scene.ledger.held
    assert scene.why("next").startswith("QueueQuota")
    assert scene.delete_pods("x").run(5).bound["next"] == "n0"
