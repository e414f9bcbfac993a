import math

import pytest

from gangline.model.policy import Policy
from tests.support.build import GPU, gang, node, nodes, pod, queue
from tests.support.scene import BY_AGE, PASSED, START, Scene, plan


def timed(name, seconds, gpus=1, **options):
    return pod(name, gpus=gpus, annotations={"gangline.io/run-time": f"{seconds}s"}, **options)


@pytest.mark.parametrize(("policy", "starts"), [(BY_AGE, True), (Policy(reservations=0), False)])
def test_a_stream_of_small_pods_does_not_starve_a_large_one(policy, starts):
    scene = Scene(node("n"), policy=policy)
    for minute in range(27):
        if minute == 10:
            scene.apply(pod("big", gpus=8))
        if minute % 2:
            scene.apply(pod(f"small-{minute}", gpus=1))
        done = [name for name in scene.bound if scene.now - scene.info(name).started >= 600]
        scene.delete_pods(*done).run().now += 60
    assert ("big" in scene.bound) == starts


def test_a_job_that_can_never_fit_reserves_nothing():
    scene = Scene(node("n", memory="64Gi"), pod("huge", memory="70Gi")).run().run(3600)
    assert scene.apply(pod("small", memory="512Mi")).run().bound == {"small": "n"}
    assert "no node can ever hold" in scene.why("huge")


def test_nothing_is_reserved_behind_a_service():
    owner = [{"kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}]
    service = pod("web", gpus=1, on="n")
    service["metadata"]["ownerReferences"] = owner
    scene = Scene(node("n"), service, pod("big", gpus=8)).run().run(3600)
    assert "small" in scene.apply(pod("small", gpus=1)).run().bound


def reserved():
    """Half of one node is busy for 55 more minutes, and the whole is reserved."""
    old = timed("old", PASSED + 3300, 4, on="n")
    return Scene(node("n"), old, pod("big", gpus=8)).run().run(PASSED)


@pytest.mark.parametrize(
    ("newcomer", "gets_in"),
    [
        pytest.param(timed("new", 3300), True, id="it ends in time"),
        pytest.param(pod("new", gpus=1, activeDeadlineSeconds=60), True, id="by its deadline"),
        pytest.param(timed("new", 3301), False, id="it would end late"),
        pytest.param(pod("new", gpus=1), False, id="nobody knows when it ends"),
        pytest.param(pod("new", gpus=1, priority=1), True, id="it outranks the holder"),
    ],
)
def test_backfill(newcomer, gets_in):
    assert ("new" in reserved().apply(newcomer).run().bound) == gets_in


def test_a_backfilled_job_that_overruns_is_evicted():
    scene = reserved().apply(timed("late", 600)).run()
    assert scene.run(3000).victims == []
    scene.delete_pods("old").run(300).run(60)
    assert scene.reap() == ["late"]
    assert scene.run().bound == {"big": "n"}


def test_an_overrun_does_not_expose_a_queue_that_is_not_reclaimable():
    scene = reserved().apply(queue("q", reclaimable=False, deserved={GPU: 0}))
    scene.engine.configure(Policy(half_life_seconds=0))  # or the new queue would have its turn
    assert "late" not in scene.apply(timed("late", 600, queue="q")).run().bound
    assert (
        "due" in scene.apply(pod("due", gpus=1, queue="q", activeDeadlineSeconds=600)).run().bound
    )
    assert scene.run(3000).delete_pods("old").run(300).run(60).victims == []


def test_an_overrun_does_not_expose_a_pod_to_a_lower_priority():
    scene = reserved().apply(timed("late", 600)).run()
    scene.delete_pods("big").apply(pod("lowly", gpus=8, priority=-1)).run()
    assert scene.run(3000).delete_pods("old").run(300).run(60).victims == []


def test_no_start_is_expected_of_a_pod_that_is_long_past_its_time():
    scene = Scene(node("n"), timed("old", 60, on="n"), pod("big", gpus=8)).run().run(3600)
    assert scene.info("big").job.reservation.start == math.inf


@pytest.mark.parametrize(
    ("second", "reserves"),
    [
        pytest.param(gang("second", 1, gpus=8), False, id="its like"),
        pytest.param(gang("second", 2, gpus=8), True, id="one of twice the size"),
        pytest.param(
            gang("second", 1, gpus=8, nodeSelector={"kubernetes.io/hostname": "n2"}),
            True,
            id="one that needs other nodes",
        ),
    ],
)
def test_a_reservation_keeps_only_its_rivals_from_making_one(second, reserves):
    running = [timed(f"old{i}", 3600 + i, on=f"n{i}") for i in range(3)]
    scene = Scene(nodes(3), running, pod("first", gpus=8)).run().run(300)
    assert bool(scene.apply(second).run().run(300).info("second-0").job.reservation) == reserves


def test_a_gang_that_needs_reserved_nodes_reserves_before_later_jobs_do():
    running = [timed(f"old{i}", 3600, 8, on=f"n{i}") for i in range(2)]
    scene = Scene(nodes(2), running, policy=BY_AGE)
    for job in (pod("first", gpus=8), gang("whole", 2, gpus=8), pod("last", gpus=8)):
        scene.apply(job).run().run(300)
    assert scene.delete_pods("first").run().info("whole-0").job.reservation


def contested(*queues, early="a", late="b"):
    """A gang waits for quota, and a later one reserves the only node meanwhile."""
    capped = queue(early, capability={GPU: 8})
    scene = Scene(node("n"), queue(late), capped, timed("old", 3600, 4, on="n", queue=early))
    scene.engine.configure(Policy(half_life_seconds=0))
    scene.apply(pod("early", gpus=8, queue=early)).run().run(300)
    scene.apply(pod("late", gpus=8, queue=late)).run().run(300)
    assert scene.info("late").job.reservation
    return scene.apply(queue(early), *queues).run(1)


@pytest.mark.parametrize(
    ("deserved", "first"),
    [
        pytest.param({"a": 4, "b": 4}, "early", id="both are beyond their shares"),
        pytest.param({"a": 0, "b": 8}, "late", id="only the later is within its share"),
    ],
)
def test_reserved_room_goes_to_the_gang_that_has_waited_longest(deserved, first):
    queues = [queue(name, deserved={GPU: n}, reclaimable=False) for name, n in deserved.items()]
    scene = contested(*queues).run(60).apply(pod("nudge")).run().delete_pods("nudge").run(3000)
    assert list(scene.delete_pods("old").run().bound) == [first]


def test_a_stream_of_large_gangs_does_not_starve_a_smaller_one():
    def large(i):
        told = {"gangline.io/run-time": "600s"}
        return gang(f"large{i}", 2, gpus=8, spec={"queue": "b"}, annotations=told)

    queues = queue("a", deserved={GPU: 0}), queue("b", deserved={GPU: 0}, priority=1)
    scene = Scene(nodes(2), queues, large(0), large(1), policy=BY_AGE).run().run(1)
    scene.apply(pod("small", gpus=8, queue="a")).run().run(1).apply(large(2), large(3)).run(598)
    scene.delete(large(0)).run().run(600).delete(large(1)).run()
    assert scene.running == {"small": 1}


def test_the_nodes_that_free_soonest_are_reserved():
    running = [
        timed(f"old{i}", seconds, 4, on=f"n{i}") for i, seconds in enumerate((9000, 1000, 2000))
    ]
    scene = Scene(nodes(3), running, gang("big", 2, gpus=8)).run().run(300)
    assert scene.info("big-0").job.reservation.start == START + 2000
    assert scene.apply(pod("new", gpus=4)).run().bound["new"] == "n0"


def test_a_reservation_moves_when_more_urgent_work_takes_its_room():
    running = timed("old0", 1000, 4, on="n0"), timed("old1", 2000, 6, on="n1")
    scene = Scene(nodes(2), running, pod("big", gpus=8)).run().run(300)
    assert scene.info("big").job.reservation.start == START + 1000
    assert scene.apply(timed("urgent", 9000, 4, priority=1)).run().bound["urgent"] == "n0"
    assert scene.run(60).info("big").job.reservation.start == START + 2000


def test_a_plan_shows_the_expected_start():
    waited = pod("big", gpus=8)
    waited["metadata"]["creationTimestamp"] = "2025-12-31T00:00:00Z"
    (pending,) = plan(node("n"), timed("old", 3600, 4, on="n"), waited).pending
    assert pending.message.endswith("expected to start by 2026-01-01T01:00:00Z")


def test_a_reservation_goes_with_its_job():
    scene = reserved().apply(pod("new", gpus=1)).run()
    assert "new" in scene.delete_pods("big").run().bound


def test_a_gang_reserves_once_the_service_in_its_way_has_gone():
    owner = [{"kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}]
    service = pod("web", gpus=1, on="n")
    service["metadata"]["ownerReferences"] = owner
    scene = Scene(node("n"), service, pod("old", gpus=1, on="n"), pod("big", gpus=8))
    scene.run().run(PASSED).delete_pods("web").run(2)
    assert "small" not in scene.apply(pod("small", gpus=1)).run().bound


@pytest.mark.parametrize("reclaim", [True, False])
def test_reserved_room_passes_to_the_older_gang_when_the_holder_outgrows_its_share(reclaim):
    queues = queue("a", capability={GPU: 8}, deserved={GPU: 0}), queue("b", reclaimable=False)
    old = pod("old", gpus=4, on="n", queue="a", annotations={"volcano.sh/preemptable": "false"})
    scene = Scene(node("n"), queues, old, policy=Policy(reclaim=reclaim))
    scene.apply(pod("early", gpus=8, queue="a")).run().run(300)
    scene.apply(pod("late", gpus=8, queue="b")).run().run(300)
    scene.apply(queue("a", deserved={GPU: 0}), queue("c", deserved={GPU: 4})).run(100)
    assert not scene.info("early").job.reservation
    scene.apply(pod("other", gpus=8, queue="c")).run(2)
    assert scene.info("early").job.reservation


def test_a_job_takes_idle_reserved_room_once_it_is_within_its_share():
    queues = queue("a", deserved={GPU: 4}), queue("b", deserved={GPU: 8})
    running = pod("old", gpus=4, on="n0", queue="a"), pod("own", gpus=2, on="n0", queue="b")
    scene = Scene(nodes(2), queues, running, policy=Policy(reclaim=False, half_life_seconds=0))
    scene.apply(gang("big", 2, gpus=8, spec={"queue": "a"})).run().run(PASSED)
    assert "new" not in scene.apply(pod("new", gpus=8, queue="b")).run().bound
    assert "new" in scene.delete_pods("own").run(2).bound


def test_a_job_keeps_the_room_that_it_cleared_when_a_reservation_there_comes_within_its_share():
    queues = queue("a", deserved={GPU: 0}), queue("b", deserved={GPU: 8})
    scene = Scene(nodes(1), queues, queue("c", deserved={GPU: 0}))
    scene.apply(pod("old", gpus=8, on="n0", queue="a"), pod("holder", gpus=8, queue="c"))
    assert "reserved" in scene.run().run(301).why("holder")
    assert scene.apply(pod("owed", gpus=8, queue="b")).run().victims == ["old"]
    scene.apply(queue("b", deserved={GPU: 4}), queue("c", deserved={GPU: 4})).reap()
    assert scene.run().run(5).bound == {"owed": "n0"}
