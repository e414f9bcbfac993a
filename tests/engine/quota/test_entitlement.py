"""A queue gets what it is owed on a mixed cluster, whatever stands idle there."""

import pytest

from gangline.engine import Limits
from gangline.engine.background.dispatch import Dispatcher
from gangline.model.policy import Policy
from gangline.model.reasons import Reason, Refusal
from tests.support.build import GPU, gang, group, node, nodes, pod, queue
from tests.support.scene import ALL_IN_SLICES, PASSED, START, Scene, evicted, nodes_of, plan

FAST = {"nodeSelector": {"model": "fast"}}
VETO = {"volcano.sh/preemptable": "false"}
TAINT = [{"key": "dedicated", "effect": "NoSchedule"}]

IDLE = {
    "nothing": [],
    "another model": [node("idle", gpus=64, labels={"model": "slow"})],
    "a tainted node": [node("idle", gpus=64, labels={"model": "fast"}, taints=TAINT)],
    "scattered cards": [node(f"idle{i}", gpus=1, labels={"model": "fast"}) for i in range(30)],
    "cards beside another scheduler's pod": [
        node("idle", labels={"model": "fast"}),
        pod("foreign", gpus=7, on="idle", schedulerName="other"),
    ],
}
QUOTAS = {
    "deserved": ({"deserved": {GPU: 4}}, {"deserved": {GPU: 4}}),
    "deserved against weight": ({}, {"deserved": {GPU: 4}}),
    "weight against deserved": ({"deserved": {GPU: 4}}, {}),
    "weights": ({}, {}),
}


@pytest.mark.parametrize("idle", IDLE)
@pytest.mark.parametrize("quotas", QUOTAS)
def test_idle_room_that_the_jobs_cannot_use_changes_nothing(idle, quotas):
    def job(name, **more):
        return pod(name, gpus=2, cpu=1, queue=name[0], **FAST, **more)

    queues = [queue(name, **spec) for name, spec in zip("ab", QUOTAS[quotas], strict=True)]
    borrowers = [job(f"a-{i}", on="n") for i in range(4)]
    scene = Scene(node("n", labels={"model": "fast"}), IDLE[idle], queues, borrowers).run()
    scene.apply(job(f"b-{i}") for i in range(4))
    for _ in range(10):
        scene.apply(job(name) for name in scene.run(5).reap())
    assert (scene.running["a"], scene.running["b"], len(scene.victims)) == (2, 2, 2)


def test_scattered_free_cards_are_no_room_for_a_whole_node_job():
    held = [pod(f"a{i}", gpus=6, on=f"n{i}", queue="a") for i in range(4)]
    result = plan(nodes(4), queue("a"), queue("b"), held, pod("b", gpus=8, queue="b"))
    assert len(result.evictions) == len(result.bindings) == 1


def test_the_victims_queue_is_over_in_what_the_job_lacks():
    cluster = node("gpu", gpus=6, cpu=12), node("cpu", gpus=0)
    a = (
        pod("a-train", gpus=1, cpu=1, on="gpu", queue="a"),
        pod("a-etl", cpu=64, on="cpu", queue="a"),
    )
    c = [pod(f"c{i}", gpus=1, cpu=2, on="gpu", queue="c") for i in range(5)]
    waiting = pod("c-etl", cpu=64, queue="c"), pod("b", gpus=1, cpu=1, queue="b")
    assert evicted(plan(cluster, map(queue, "abc"), a, c, waiting))[0][0] == "c"


def test_work_within_its_own_quota_is_not_taken_for_another_resource():
    queues = queue("a", deserved={GPU: 8}), queue("b", deserved={"cpu": 64})
    training = pod("a", gpus=8, cpu=60, on="n", queue="a")
    assert evicted(plan(node("n"), queues, training, pod("b", cpu=8, queue="b"))) == []


def test_a_large_jobs_reservation_leaves_its_queue_the_right_to_reclaim():
    held = [pod(f"a{i}", gpus=2, on="n", queue="a") for i in range(4)]
    scene = Scene(node("n"), queue("a"), queue("b"), held, pod("big", gpus=6, queue="b"))
    assert "room is reserved" in scene.run().run(301).why("big")
    assert len(scene.apply(pod("small", gpus=1, queue="b")).run().reap()) == 1
    assert "small" in scene.run().bound


def test_a_job_that_can_never_fit_is_no_demand():
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(8)]
    scene = Scene(node("n"), map(queue, "abc"), held, pod("never", gpus=9, queue="c")).run()
    scene.apply(pod(f"b-{i}", gpus=1, queue="b") for i in range(8))
    while scene.run(5).reap():
        pass
    assert scene.running["b"] == 4
    assert (
        scene.apply(node("large", gpus=9, taints=TAINT)).run().engine.queues.deserved["c"][GPU] == 0
    )


def test_a_deleted_pod_that_could_never_fit_takes_nothing_from_its_queues_share():
    held = pod("held", gpus=8, on="n", queue="a", priority=1)
    scene = Scene(node("n"), queue("a"), held, gang("never", 2, gpus=8, spec={"queue": "a"})).run()
    assert scene.delete_pods("never-1").engine.queues.deserved["a"][GPU] == 8000


@pytest.mark.parametrize(
    ("quota", "waits"),
    [({"deserved": {GPU: 4}}, True), ({"guarantee": {"resource": {GPU: 4}}}, False)],
)
def test_a_guarantee_never_waits_for_a_borrower_to_end(quota, waits):
    borrower = pod("a", gpus=8, on="n", queue="a", annotations={"gangline.io/run-time": "1h"})
    scene = Scene(node("n"), queue("a"), borrower).run(3000)
    scene.apply(queue("b", **quota), pod("b", gpus=4, queue="b"))
    assert scene.run().victims == ([] if waits else ["a"])


def test_a_teams_quota_serves_its_children_against_other_teams():
    queues = queue("team", deserved={GPU: 4}), queue("b", parent="team"), queue("a")
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(8)]
    waiting = [pod(f"b{i}", gpus=1, queue="b") for i in range(8)]
    idle = node("idle", taints=TAINT)
    assert len(plan(node("n"), idle, queues, held, waiting).bindings) == 4


def test_a_reclaim_books_no_dearer_member_than_the_quota_allows():
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(8)]
    job = (
        gang("j", 0, minimum=1, spec={"queue": "b"}),
        [pod(f"j{n}", gpus=n, group="j") for n in (6, 2)],
    )
    result = plan(node("n"), queue("a"), queue("b", deserved={GPU: 3}), held, job)
    assert (list(nodes_of(result)), len(result.evictions)) == (["j2"], 2)


@pytest.mark.parametrize(
    "refuses",
    [
        pytest.param({"annotations": {"volcano.sh/preemptable": "false"}}, id="by annotation"),
        pytest.param({"priorityClassName": "system-node-critical"}, id="by a system class"),
    ],
)
@pytest.mark.parametrize("quota", [{"deserved": {GPU: 8}}, {"guarantee": {"resource": {GPU: 8}}}])
def test_work_that_cannot_be_evicted_does_not_borrow(refuses, quota):
    fixed = [pod(f"fixed-{i}", gpus=8, queue="a", **refuses) for i in range(2)]
    scene = Scene(nodes(3), queue("a", **quota), fixed, pod("loose", gpus=8, queue="a")).run()
    assert scene.running == {"fixed": 1, "loose": 1}
    assert "for pods that cannot be evicted" in scene.why("fixed-1")
    assert "fixed-1" in scene.delete_pods("fixed-0").run().bound


@pytest.mark.parametrize("queues", [1, 30])
def test_a_bind_divides_nothing_anew_and_idle_queues_cost_nothing(queues):
    def work(idle):
        pods = [pod(f"p{i}", gpus=1, cpu=1, queue=f"q{i % queues}") for i in range(60)]
        idle = [queue(f"idle{i}", capability={GPU: 1}) for i in range(idle)]
        scene = Scene(
            nodes(8), [queue(f"q{i}") for i in range(queues)], idle, pods, policy=Policy()
        )
        assert len(scene.run().bound) == 60
        return scene.engine.work

    assert work(0) == work(300)


@pytest.mark.parametrize(
    ("holder", "starts"),
    [
        pytest.param("a", True, id="another queue holds the quota that the first job lacks"),
        pytest.param("b", False, id="its own queue does"),
    ],
)
def test_a_job_within_quota_passes_one_that_waits_for_quota(holder, starts):
    queues = (
        queue("team", capability={GPU: 8}),
        queue("a", parent="team"),
        queue("b", parent="team", deserved={GPU: 6}),
    )
    held = pod("held", gpus=4, on="n0", queue=holder)
    scene = Scene(nodes(2), queues, held, pod("large", gpus=8, queue="b")).run().run(PASSED)
    assert ("small" in scene.apply(pod("small", gpus=2, queue="b")).run(1).bound) == starts


@pytest.mark.parametrize("claimant", [{}, {"deserved": {GPU: 2}}], ids=["weight", "deserved"])
def test_a_parent_that_states_nothing_is_owed_what_its_children_deserve(claimant):
    queues = (
        queue("org"),
        queue("a", parent="org", deserved={GPU: 6}),
        queue("other"),
        queue("b", parent="other", **claimant),
        queue("c", parent="other", reclaimable=False),
    )
    held = [pod(f"{name}{i}", gpus=2, on="n", queue=name) for i, name in enumerate("aaac")]
    assert evicted(plan(node("n"), queues, held, pod("b", gpus=2, queue="b"))) == []


def test_a_reservation_does_not_take_the_quota_that_was_cleared_for_another_job():
    queues = queue("a"), queue("b"), queue("idle", guarantee={"resource": {GPU: 8}})
    cluster = nodes(3), node("small", gpus=4)
    scene = Scene(cluster, queues, gang("a", 4, minimum=2, gpus=8, spec={"queue": "a"})).run()
    scene.apply(pod("b-0", gpus=2, queue="b")).run(400).apply(pod("b-1", gpus=4, queue="b")).run(1)
    scene.apply(pod(name, gpus=8, group="a") for name in scene.reap()).run(1)
    assert (scene.running, scene.victims) == ({"b": 2}, ["a-0", "a-1"])


@pytest.mark.parametrize("idle", ["nothing", "a tainted node"])
def test_idle_room_gives_spare_pods_no_more_right_to_preempt(idle):
    urgent = gang("urgent", 2, minimum=1, gpus=4, on=["n0"], priority=1, spec={"queue": "a"})
    held = pod("low", gpus=4, on="n0", queue="a"), pod("b-0", gpus=4, on="n1", queue="b")
    others = queue("a"), queue("b"), pod("b-1", gpus=8, queue="b", preemptionPolicy="Never")
    assert evicted(plan(node("n0"), node("n1", gpus=4), IDLE[idle], urgent, held, others)) == []


def test_a_queues_excess_is_not_spent_where_other_victims_would_do():
    queues = queue("a", deserved={GPU: 4}), queue("b"), queue("c", deserved={GPU: 8})
    spare = gang("a", 4, minimum=1, gpus=2, on=["n1", "n0", "n0", "n0"], spec={"queue": "a"})
    whole = gang("b", 2, gpus=2, on=["n0", "n1"], spec={"queue": "b"})
    waiting = gang("c", 2, gpus=4, spec={"queue": "c"})
    result = plan(node("n0"), node("n1", gpus=4), queues, spare, whole, waiting)
    assert [name[0] for name in evicted(result)] == list("aabb")


@pytest.mark.parametrize(("gpus", "victims"), [(9, 2), (8, 0)], ids=["never fits", "could fit"])
def test_a_new_leader_learns_which_jobs_are_demand_before_it_reclaims_by_weight(gpus, victims):
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(6)]
    scene = Scene(node("n"), map(queue, "abc"), held, pod("c", gpus=gpus, queue="c"))
    scene.apply(pod("b", gpus=4, queue="b")).engine.take_over(scene.now)
    first = scene.engine.decide(scene.now)
    assert first.job.name == "default/b"
    assert not first.victims
    assert len(scene.run().victims) == victims  # with no time passing
    assert len(scene.run(60).victims) == victims


@pytest.mark.parametrize("last", ["tried", "deleted", "gated"])
@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "on the copy"])
def test_a_new_leader_reclaims_as_soon_as_no_job_is_left_untried(limits, last):
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(8)]
    scene = Scene(node("n"), map(queue, "abd"), held, pod("b", gpus=4, queue="b"), limits=limits)
    gates = [{"name": "later"}] * (last == "gated")  # its turn needs no search
    scene.apply(pod("d", gpus=9, queue="d", schedulingGates=gates)).engine.take_over(scene.now)
    assert not scene.step().victims
    if last == "deleted":
        scene.delete_pods("d")
    for _ in range(5):
        scene.run(0.1)
    assert len(scene.victims) == 4
    assert scene.now < START + 1


NEVER_FITTING = {
    "a pod": ({}, [pod("c", gpus=9, queue="c")]),
    "the rest of a group that has started": (
        {},
        [group("g", 1, queue="c"), pod("g-0", cpu=1, group="g"), pod("g-1", gpus=9, group="g")],
    ),
    "equal pods": ({}, [pod(f"c{i}", gpus=9, queue="c") for i in range(4)]),
    "pods of a FIFO queue": (
        {"dequeueStrategy": "fifo"},
        [pod(f"c{i}", gpus=9 + i, queue="c") for i in range(2)],
    ),
}


@pytest.mark.parametrize("searched", [False, True], ids=["at once", "on the copy"])
@pytest.mark.parametrize(("fields", "hopeless"), NEVER_FITTING.values(), ids=NEVER_FITTING)
def test_a_new_leader_evicts_nobody_for_the_demand_of_a_job_that_can_never_fit(
    fields, hopeless, searched, monkeypatch
):
    def overrunning(self, turn, cycle, finding=None):
        overruns = searched and turn.job.queue == "c" and finding is None
        return None if overruns else attempt(self, turn, cycle, finding)

    attempt = Dispatcher._attempt
    monkeypatch.setattr(Dispatcher, "_attempt", overrunning)
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(4)]
    held += [pod(f"d{i}", gpus=1, on="n", queue="d", annotations=VETO) for i in range(4)]
    queues = queue("a", weight=3), queue("b", weight=2), queue("c", weight=3, **fields), queue("d")
    scene = Scene(node("n"), queues, held, pod("b", gpus=1, queue="b"), limits=Limits())
    scene.apply(hopeless).engine.take_over(scene.now)
    assert scene.run().run(5).victims == []


@pytest.mark.parametrize(("gpus", "victims"), [(9, []), (8, ["a0"])])
def test_a_new_leader_waits_for_a_pods_owner_before_it_counts_on_its_demand(gpus, victims):
    held = [pod(f"a{i}", gpus=1, on="n", queue="a") for i in range(4)]
    held += [pod(f"d{i}", gpus=1, on="n", queue="d", annotations=VETO) for i in range(4)]
    queues = queue("a", weight=3), queue("b", weight=2), queue("c", weight=3), queue("d")
    scene = Scene(node("n"), queues, held, pod("b", gpus=1, queue="b"))
    scene.apply(pod("c", gpus=gpus, queue="c"))
    scene.update(scene.info("c"), refusal=Refusal(Reason.GROUP_MISSING, "its Job is not known"))
    scene.engine.take_over(scene.now)
    assert scene.run().run(2).run(2).victims == []
    scene.update(scene.info("c"), refusal=None)
    assert scene.run().run(2).victims == victims


def test_equal_jobs_all_stop_being_demand_when_their_only_node_goes_and_count_when_it_returns():
    large = node("large", gpus=16), pod("old", gpus=16, on="large", queue="a")
    waiting = [pod(f"c{i}", gpus=9, queue="c") for i in range(5)]
    scene = Scene(node("n"), large, map(queue, "ac"), waiting, policy=Policy(reclaim=False)).run()
    assert scene.engine.queues.shares(GPU)["c"] > 0
    assert scene.delete(large).run(20).engine.queues.shares(GPU).get("c", 0) == 0
    assert scene.apply(large).run(20).engine.queues.shares(GPU)["c"] > 0


@pytest.mark.parametrize("holder", range(3))
def test_a_queues_last_excess_is_taken_from_the_pod_that_holds_the_port(holder):
    def serving(manifest):
        manifest["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
        return manifest

    held = [pod(f"a{i}", gpus=2, cpu=1 + i, on="n", queue="a") for i in range(3)]
    serving(held[holder])
    queues = queue("a", deserved={GPU: 4}), queue("b", deserved={GPU: 2})
    result = plan(node("n", gpus=6), queues, held, serving(pod("b", gpus=2, queue="b")))
    assert evicted(result) == [f"a{holder}"]


@pytest.mark.parametrize(("guaranteed", "starts"), [(8, True), (12, False)])
def test_pods_on_a_shrunken_node_withhold_no_room_while_no_guarantee_is_idle(guaranteed, starts):
    queues = queue("a", guarantee={"resource": {GPU: guaranteed}}), queue("b")
    held = node("old", gpus=0), pod("a", gpus=8, on="old", queue="a")
    result = plan(node("n"), queues, held, pod("b", gpus=8, queue="b"))
    assert nodes_of(result) == ({"b": "n"} if starts else {})


@pytest.mark.parametrize(("pods", "gpus"), [(1, 2), (2, 1)])
def test_a_job_must_be_within_its_share_of_the_room_that_it_can_use(pods, gpus):
    """Rounding gives queue a 2 of the 10 held GPUs and 2 of all 12, but 1 of the 11 usable."""
    queues = [queue(name, weight=weight) for name, weight in (("a", 1), ("b", 3), ("c", 3))]
    running = [pod(f"old{i}", gpus=1, queue="b" if i < 7 else "c", on="n0") for i in range(10)]
    scene = Scene(node("n0", gpus=11), node("n1", gpus=1, taints=TAINT), queues, running).run(1)
    scene.apply(pod("patient", gpus=2, queue="c", preemptionPolicy="Never"))
    scene.apply(gang("new", pods, gpus=gpus, spec={"queue": "a"})).run(10).run(100)
    assert not scene.evictions
