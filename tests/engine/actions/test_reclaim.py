"""Queues take their share back from those that borrowed it."""

import pytest

from gangline.model.policy import Policy
from tests.engine.actions.test_preempt import HIGH, low
from tests.support.build import GPU, gang, node, nodes, pod, priority_class, queue
from tests.support.scene import START, Scene, evicted, plan


@pytest.mark.parametrize(
    ("borrower", "victims"),
    [
        pytest.param({}, 4, id="down to its share"),
        pytest.param({"reclaimable": False}, 0, id="unless it is not reclaimable"),
        pytest.param({"guarantee": {"resource": {GPU: 6}}}, 2, id="never below its guarantee"),
    ],
)
def test_reclaim(borrower, victims):
    running = [low(f"a{i}", 1, queue="a", **HIGH) for i in range(8)]
    waiting = [pod(f"b{i}", gpus=1, queue="b") for i in range(8)]
    result = plan(node("n0"), queue("a", **borrower), queue("b"), running, waiting)
    assert len(result.evictions) == len(result.bindings) == victims


def test_reclaim_takes_the_cheapest_pods_of_any_borrower():
    large = gang("g", 2, gpus=8, on=["n0", "n1"], spec={"queue": "a"})
    small = [low(f"b{i}", 1, "n2", queue="b") for i in range(8)]
    queues = [queue(name, deserved={GPU: n}) for name, n in {"a": 8, "b": 7, "c": 9}.items()]
    result = plan(nodes(3), queues, large, small, pod("c", gpus=1, queue="c"))
    assert [name[0] for name in evicted(result)] == ["b"]


def test_room_that_is_only_reserved_does_not_make_a_queue_a_borrower():
    queues = queue("a", deserved={GPU: 8}), queue("b", deserved={GPU: 8})
    running = low("a0", 8, queue="a"), low("foreign", 4, "n1", schedulerName="other")
    scene = Scene(nodes(3), queues, running, low("b0", 4, "n2", queue="b"))
    scene.apply(pod("b1", gpus=8, queue="b", nodeSelector={"kubernetes.io/hostname": "n2"}))
    scene.apply(pod("a1", gpus=8, queue="a", nodeSelector={"kubernetes.io/hostname": "n1"}))
    assert len(scene.run().run(300).ledger.nominations) == 2
    pinned = {"kubernetes.io/hostname": "n0"}
    assert (
        scene.apply(pod("b2", gpus=4, queue="b", nodeSelector=pinned, **HIGH)).run().victims == []
    )


@pytest.mark.parametrize(
    ("ran", "stated", "policy", "waits"),
    [
        pytest.param(3000, 3600, Policy(), True, id="it is nearly done"),
        pytest.param(600, 3600, Policy(), False, id="it has only begun"),
        pytest.param(3000, None, Policy(), False, id="its end is unknown"),
        pytest.param(4000, 3600, Policy(), False, id="its end has passed"),
        pytest.param(100_000, 190_000, Policy(), False, id="its end is too far off"),
        pytest.param(3000, 3600, Policy(reservations=0), False, id="run times are not used"),
    ],
)
def test_a_reclaim_waits_for_a_borrower_if_that_loses_less_work(ran, stated, policy, waits):
    told = {"gangline.io/run-time": f"{stated}s"} if stated else {}
    borrower = low("a", 8, queue="a", annotations=told)
    scene = Scene(node("n0"), queue("a"), queue("b"), borrower, policy=policy).run(ran)
    assert scene.apply(pod("new", gpus=4, queue="b")).run().victims == ([] if waits else ["a"])
    assert ("it could reclaim" in scene.why("new")) == waits
    while not scene.victims:  # the borrower does not keep its word
        scene.run(scene.engine.next_alarm() - scene.now)
    assert scene.now <= START + max(ran, 3600 + 360)


@pytest.mark.parametrize(
    ("gpus", "ran", "left", "waits"),
    [
        pytest.param(4, 3000, 1000, 1300, id="until it is five minutes late"),
        pytest.param(2, 9000, 4400, 3000, id="until the wait has cost as much"),
        pytest.param(8, 100_000, 80_000, 12 * 3600, id="twelve hours at most"),
    ],
)
def test_a_reclaim_waits_for_a_borrower_that_may_well_end_early(gpus, ran, left, waits):
    borrower = low("a", gpus, queue="a", annotations={"gangline.io/run-time": f"{ran + left}s"})
    scene = Scene(node("n0"), queue("a", deserved={GPU: 0}), queue("b"), borrower).run(ran)
    scene.apply(pod("new", gpus=8, queue="b")).run()
    while not scene.victims:
        scene.run(scene.engine.next_alarm() - scene.now)
    assert scene.now - START - ran == pytest.approx(waits, abs=120)


def test_reclaim_does_not_go_back_and_forth():
    a = pod("a", cpu=4, queue="a")
    scene = Scene(
        node("n0", cpu=8),
        queue("a", weight=3),
        queue("b", weight=5),
        a,
        pod("b-0", cpu=1, queue="b"),
    ).run()
    scene.apply(pod("b-1", cpu=4, queue="b"))
    for _ in range(100):
        if scene.run(10).reap():
            scene.apply(a)
    assert (scene.victims, scene.running) == (["a"], {"b": 2})


def test_no_reclaim_for_a_job_whose_room_a_larger_one_of_its_queue_would_take():
    waiting = pod("large", gpus=6, queue="b", **HIGH), pod("small", gpus=4, queue="b")
    result = plan(node("n0"), queue("a"), queue("b"), low("x", 6, queue="a"), waiting)
    assert evicted(result) == []


def test_guarantees_that_load_before_any_node_reclaim_nothing():
    scene = Scene(
        queue("a", guarantee={"resource": {GPU: 16}}), low("x", 8), pod("new", gpus=8, queue="a")
    )
    assert scene.run().victims == []


@pytest.mark.parametrize("asks", [{"cpu": "1"}, {"memory": "1Gi"}, {"rdma/hca": "1"}], ids=str)
@pytest.mark.parametrize("claim", [{"queue": "b"}, {"queue": "a", "priority": 9}], ids=str)
def test_a_job_evicts_although_no_running_pod_asks_for_one_of_its_resources(claim, asks):
    queues = queue("a"), queue("b", deserved={GPU: 8})
    borrower = pod("borrower", gpus=8, queue="a", on="n0")
    owed = pod("owed", gpus=8, resources=asks, **claim)
    result = plan(node("n0", resources={"rdma/hca": "4"}), queues, borrower, owed)
    assert evicted(result) == ["borrower"]


@pytest.mark.parametrize(
    ("priority", "gpus", "claim", "victims"),
    [
        pytest.param(9, 1, {}, 0, id="one GPU waits for a large gang of higher priority"),
        pytest.param(0, 1, {}, 2, id="but not for one of its own priority"),
        pytest.param(9, 4, {}, 2, id="nor does a job of a quarter of its size"),
        pytest.param(9, 1, {"deserved": {GPU: 1}}, 2, id="nor a job within a stated quota"),
    ],
)
def test_weights_alone_do_not_end_a_far_larger_and_more_urgent_gang(priority, gpus, claim, victims):
    large = gang("g", 2, gpus=8, on=["n0", "n1"], spec={"queue": "a", "priorityClassName": "p"})
    site = nodes(2), priority_class("p", priority), queue("a"), queue("b", **claim)
    assert len(plan(site, large, pod("small", gpus=gpus, queue="b")).evictions) == victims


def test_a_job_that_could_never_fit_reclaims_once_it_can():
    """Its first try finds that it fits again. Only then does it count towards its queue's share."""
    running = [low(f"a{i}", 4, queue="a") for i in range(2)]
    waiting = pod("b", gpus=4, cpu=100, queue="b")
    scene = Scene(node("n0", cpu=8), queue("a"), queue("b"), running, waiting).run()
    assert scene.why("b").startswith("NeverFits")
    assert len(scene.run(5).apply(node("n0", cpu=128)).run().run(5).victims) == 1
