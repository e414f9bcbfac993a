import random

import pytest

from gangline.engine.quota.fair_share import ShareRequest, divide
from gangline.model.policy import Policy
from tests.support.build import GPU, gang, group, node, nodes, pod, priority_class, queue
from tests.support.scene import PASSED, Scene, nodes_of, plan, reasons_of


def jobs(name, count, **wants):
    return [pod(f"{name}-{i}", queue=name, **(wants or {"gpus": 1})) for i in range(count)]


def settle(scene):
    while scene.run(5).reap():
        pass
    return scene


def gpus(count):
    return {GPU: count}


def admitted(scene):
    return sorted(job.name.partition("/")[2] for job in scene.ledger.jobs.values() if job.admitted)


def test_weights_share_what_is_asked_for():
    """Volcano's worked example for `proportion`. Lending changes nothing, as all is in use."""
    queues = queue("a"), queue("b", weight=2), queue("c", capability={"cpu": 30})
    work = jobs("a", 100, cpu=1), jobs("b", 20, cpu=1), jobs("c", 100, cpu=1)
    assert Scene(node("n", cpu=100), queues, work).run().running == {"a": 50, "b": 20, "c": 30}


def test_an_idle_guarantee_is_withheld():
    idle = queue("idle", guarantee={"resource": {"cpu": 20}})
    scene = Scene(node("n", cpu=100), queue("a"), idle, jobs("a", 100, cpu=1)).run()
    assert scene.running == {"a": 80}
    assert "guaranteed to others" in scene.why("a-99")


@pytest.mark.parametrize("terminates_first", [False, True])
def test_the_room_of_another_schedulers_pod_is_shared_once_it_has_gone(terminates_first):
    idle = queue("idle", guarantee={"resource": gpus(6)})
    foreign = pod("foreign", gpus=1, on="n0", schedulerName="other")
    scene = Scene(nodes(1), queue("a"), idle, foreign, jobs("a", 1, gpus=2)).run()
    if terminates_first:
        scene.update(scene.info("foreign"), terminating=True)
        scene.engine.reconsider()
    assert "only 1 nvidia.com/gpu more" in scene.run(5).why("a-0")
    assert scene.delete(foreign).run().running == {"a": 1}


@pytest.mark.parametrize("owner", [{"queue": "b"}, {"schedulerName": "other"}])
def test_pods_on_a_deleted_node_take_nothing_from_what_a_guarantee_leaves(owner):
    queues = queue("a"), queue("b"), queue("idle", guarantee={"resource": gpus(2)})
    scene = Scene(nodes(2), queues, pod("stranded", gpus=4, on="n1", **owner)).run()
    scene.delete(node("n1")).apply(jobs("a", 8)).run()
    assert (scene.running["a"], scene.victims) == (6, [])


def test_an_idle_guarantee_is_withheld_from_all_others_together():
    queues = queue("a"), queue("b"), queue("idle", guarantee={"resource": gpus(4)})
    assert Scene(nodes(2), queues, jobs("a", 16), jobs("b", 16)).run().running == {"a": 6, "b": 6}


def test_deserved_is_reclaimed_from_a_borrower():
    """Volcano's worked example for `capacity`, which lends as we do."""
    a = queue("a", deserved=gpus(10), guarantee={"resource": gpus(4)})
    b = queue("b", deserved=gpus(6), capability=gpus(14))
    scene = Scene(nodes(2), a, b, jobs("b", 14)).run()
    assert scene.running == {"b": 12}
    assert settle(scene.apply(jobs("a", 11))).running == {"a": 10, "b": 6}
    assert len(scene.evictions) == 6


@pytest.mark.parametrize("deserved", [0, 2])
def test_a_queue_reclaims_no_more_than_it_deserves(deserved):
    queues = queue("a", deserved=gpus(4)), queue("b", deserved=gpus(deserved))
    scene = Scene(nodes(2), queues, jobs("a", 16)).run()
    assert len(settle(scene.apply(jobs("b", 16))).evictions) == deserved


def test_a_queue_gets_what_it_deserves_although_one_borrower_is_not_reclaimable():
    queues = [queue(name, deserved=gpus(4), reclaimable=name != "a") for name in "abc"]
    scene = Scene(nodes(2), queues, jobs("a", 8), jobs("b", 8)).run()
    assert settle(scene.apply(jobs("c", 4))).running == {"a": 8, "b": 4, "c": 4}


def test_jobs_of_a_queue_take_turns_by_dominant_share():
    """Volcano's worked example for `drf`. With one queue there is nothing to lend."""
    scene = Scene(node("n", cpu=9, memory="18Gi"), gang("x", 9, minimum=1, cpu=1, memory="4Gi"))
    scene.now += 1
    scene.apply(gang("y", 9, minimum=1, cpu=3, memory="1Gi"))
    assert scene.run().running == {"x": 3, "y": 2}


def test_a_share_that_its_queue_cannot_use_is_lent():
    """Volcano would stop a at its half, although b's only job can never run."""
    scene = Scene(node("n"), queue("a"), queue("b"), jobs("a", 8), jobs("b", 1, gpus=9))
    assert scene.run().running == {"a": 8}


def test_whole_gpus_are_not_lost_to_rounding():
    scene = Scene(node("n"), [(queue(name), jobs(name, 8)) for name in "abc"]).run()
    assert sorted(scene.running.values()) == [2, 3, 3]
    assert not settle(scene).evictions


def test_unusable_nodes_are_not_capacity():
    cluster = node("n"), node("off", unschedulable=True)
    scene = Scene(cluster, queue("a"), queue("b"), jobs("a", 8)).run()
    assert settle(scene.apply(jobs("b", 8))).running == {"a": 4, "b": 4}


def test_a_queues_priority_outranks_its_share():
    scene = Scene(
        node("n"),
        queue("a"),
        queue("b", priority=1),
        jobs("a", 8),
        jobs("b", 8),
        policy=Policy(reclaim=False),
    )
    assert scene.run().running == {"b": 8}


def test_a_parent_caps_its_children_and_they_share_its_part():
    queues = (
        queue("team", capability=gpus(6)),
        queue("a", parent="team"),
        queue("b", parent="team", weight=2),
    )
    scene = Scene(nodes(2), queues, queue("c"), jobs("a", 9), jobs("b", 9), jobs("c", 16)).run()
    assert scene.running == {"a": 2, "b": 4, "c": 10}
    assert f"queue team has 0 of its 6 {GPU} left; this gang needs 1" in scene.why("a-8")


@pytest.mark.parametrize(
    ("queues", "reason"),
    [
        pytest.param([], "QueueMissing", id="missing"),
        pytest.param([queue("q", parent="gone")], "QueueBroken", id="its parent is missing"),
        pytest.param(
            [queue("q", parent="r"), queue("r", parent="q")], "QueueBroken", id="in a loop"
        ),
        pytest.param([queue("q"), queue("leaf", parent="q")], "QueueBroken", id="not a leaf"),
        pytest.param([queue("q") | {"status": {"state": "Closed"}}], "QueueClosed", id="closed"),
        pytest.param(
            [queue("q", parent="r"), queue("r") | {"status": {"state": "Closing"}}],
            "QueueClosed",
            id="under a closed one",
        ),
        pytest.param([queue("q", capability=gpus(0))], "QueueQuota", id="with no GPUs"),
    ],
)
def test_a_queue_stops_only_its_own_jobs(queues, reason):
    result = plan(node("n"), queues, jobs("q", 1), pod("other", gpus=1))
    assert reasons_of(result) == {"q-0": reason}
    assert nodes_of(result) == {"other": "n"}


def test_a_queue_that_is_mended_runs_its_jobs():
    scene = Scene(node("n"), jobs("q", 2)).run()
    assert scene.apply(queue("q", capability=gpus(1))).run().running == {"q": 1}
    assert scene.apply(queue("q")).run().running == {"q": 2}


def test_a_queue_keeps_to_its_node_groups():
    label = "volcano.sh/nodegroup-name"
    cluster = [node(name, labels={label: name}) for name in ("fast", "slow", "other")]
    affinity = {
        "nodeGroupAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": ["slow"],
            "preferredDuringSchedulingIgnoredDuringExecution": ["fast"],
        }
    }
    result = plan(
        cluster, queue("team", affinity=affinity), queue("q", parent="team"), jobs("q", 3, gpus=8)
    )
    assert nodes_of(result) == {"q-0": "slow", "q-1": "fast"}


@pytest.mark.parametrize(("strategy", "passes"), [("traverse", True), ("fifo", False)])
def test_fifo_holds_later_jobs_behind_one_that_waits(strategy, passes):
    scene = Scene(node("n"), queue("q", dequeueStrategy=strategy), pod("old", gpus=4, on="n"))
    for name, size in (("never", 9), ("big", 8), ("small", 1)):
        scene.apply(pod(name, gpus=size, queue="q")).run(1)
    assert ("small" in scene.bound) == passes
    assert "small" in scene.delete_pods("big").run().bound


def test_a_gang_that_waits_long_for_quota_holds_its_turn():
    scene = Scene(nodes(4), queue("q", capability=gpus(8)), jobs("q", 8)).run()
    scene.apply(gang("big", 2, gpus=4, spec={"queue": "q"})).run().run(24 * 3600)
    for i in range(8):
        scene.apply(pod(f"late-{i}", gpus=1, queue="q")).delete_pods(f"q-{i}").run(1)
    assert scene.running == {"big": 2}


def wanting(name, count, **spec):
    return group(name, 1, queue="q", minResources=gpus(count), **spec)


def test_groups_are_admitted_while_their_minimums_fit_the_queue():
    scene = Scene(
        nodes(4), queue("q", capability=gpus(8)), wanting("a", 6), wanting("b", 6), wanting("c", 2)
    )
    assert admitted(scene.run()) == ["a", "c"]
    assert admitted(scene.delete(wanting("a", 6)).run()) == ["b", "c"]


def test_a_full_queue_admits_what_could_preempt():
    scene = Scene(
        node("n"), queue("q", capability=gpus(8)), priority_class("high", 9), jobs("q", 8)
    ).run()
    scene.apply(wanting("plain", 4), wanting("urgent", 4, priorityClassName="high")).run()
    assert admitted(scene) == ["urgent"]


def test_an_overcommitted_cluster_admits_what_could_preempt_or_is_overdue():
    full = node("n"), queue("q"), priority_class("high", 9), jobs("q", 8)
    scene = Scene(*full, policy=Policy(overcommit=1.2)).run()
    scene.apply(wanting("plain", 4), wanting("urgent", 4, priorityClassName="high")).run()
    assert admitted(scene.apply(wanting("vast", 16)).run()) == ["urgent"]
    assert admitted(scene.run(301)) == ["plain", "urgent", "vast"]


@pytest.mark.parametrize("reclaimable", [True, False])
def test_a_parent_that_a_sibling_has_filled_admits_what_could_reclaim(reclaimable):
    team = queue("team", capability=gpus(8)), queue("b", parent="team")
    sibling = queue("a", parent="team", reclaimable=reclaimable), jobs("a", 8)
    scene = Scene(nodes(2), team, sibling).run()
    scene.apply(group("g", 1, queue="b", minResources=gpus(4))).run()
    assert admitted(scene) == ["g"] * reclaimable


def test_admission_respects_the_namespaces_quota():
    def quota(used):
        meta = {"name": "gpus", "namespace": "default"}
        spec, status = {"hard": {f"requests.{GPU}": 8}}, {"used": {f"requests.{GPU}": used}}
        return {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": meta,
            "spec": spec,
            "status": status,
        }

    scene = Scene(node("n"), queue("q"), quota(6), wanting("a", 4)).run()
    assert admitted(scene) == []
    assert admitted(scene.apply(quota(4)).run()) == ["a"]


def test_shares_use_all_there_is_and_respect_every_bound():
    rng = random.Random(0)
    for _ in range(500):
        claims = []
        for _ in range(rng.randint(1, 5)):
            guarantee = rng.choice([0, 0, rng.randint(0, 4)]) * 1000
            deserved = rng.choice([None, None, rng.randint(0, 12) * 1000])
            claims.append(
                ShareRequest(
                    guarantee, deserved, guarantee + rng.randint(0, 20) * 1000, rng.randint(1, 4)
                )
            )
        amount = sum(claim.guarantee for claim in claims) + rng.randint(0, 30) * 1000
        shares = divide(amount, claims, unit=1000)
        tops = [claim.want for claim in claims]
        if sum(tops) > amount:
            tops = [
                c.want if c.deserved is None else max(min(c.want, c.deserved), c.guarantee)
                for c in claims
            ]
        assert sum(shares) == min(amount, sum(tops))
        for share, top, claim in zip(shares, tops, claims, strict=True):
            assert claim.guarantee <= share <= top
            assert share % 1000 == 0


def test_fifo_holds_when_its_first_job_is_one_of_several_alike():
    scene = Scene(node("n"), queue("q", dequeueStrategy="fifo"), pod("old", gpus=4, on="n"))
    scene.apply(jobs("q", 2, gpus=8)).run(1).run(1).apply(pod("small", gpus=1, queue="q")).run()
    assert "small" not in scene.apply(pod("q-0", gpus=8, queue="q", labels={"a": "b"})).run().bound


def test_work_that_needs_none_of_the_quota_passes_a_gang_that_waits_for_it():
    scene = Scene(nodes(2), queue("q", capability=gpus(8)), jobs("q", 1)).run()
    scene.apply(pod("big", gpus=8, queue="q")).run().run(PASSED)
    scene.apply(pod("cpu", cpu=1, queue="q"), pod("gpu", gpus=1, queue="q")).run()
    assert scene.running == {"q": 1, "cpu": 1}
    assert scene.why("gpu").endswith("default/big is ahead of it in queue q, and waits for quota")
