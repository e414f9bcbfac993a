"""Decisions that are too dear for one turn. These tests count work, and never look at a clock."""

import pytest
from msgspec.structs import replace

from gangline.engine import Limits
from gangline.engine.actions import attempt
from gangline.engine.actions.attempt import Attempt
from gangline.engine.plugins.interface import Checker
from gangline.engine.work import MILLISECOND, SECOND
from gangline.model.policy import Policy
from tests.support import hard_jobs
from tests.support.build import GPU, budget, gang, group, node, nodes, pod, priority_class, queue
from tests.support.interpod import HOST, app, near, term
from tests.support.scene import ALL_IN_SLICES, BY_AGE, PASSED, Scene

URGENT = {"spec": {"priorityClassName": "high"}}
HIGH = priority_class("high", 10)


def full(count, **options):
    return [pod(f"old-{i}", gpus=8, on=f"n{i}", **options) for i in range(count)]


def searching(scene):
    """Steps until the search has its copy and is under way."""
    began = []
    with pytest.MonkeyPatch.context() as patch:
        run = Attempt.run
        patch.setattr(Attempt, "run", lambda attempt: began.append(attempt.ledger) or run(attempt))
        while all(ledger is scene.ledger for ledger in began):
            scene.step()
    assert scene.engine.searching
    return scene


def costs(scene, until=lambda: False):
    """The work of each step, until nothing is left to do."""
    found = []
    while not until():
        before = scene.engine.work
        if not (scene.step() or scene.engine.searching):
            break
        found.append(scene.engine.work - before)
    return found


@pytest.mark.parametrize("seed", [34, 41, 54, 26, 17], ids=lambda seed: hard_jobs.job(seed).kind)
def test_a_hard_job_starts_and_no_step_passes_its_budget(seed):
    hard = hard_jobs.job(seed)
    limits = Limits(turn=5 * MILLISECOND, slice=5 * MILLISECOND)
    policy = Policy(topology_labels=hard_jobs.TIERS)
    scene = Scene(hard_jobs.cluster(hard.nodes), hard.manifests, policy=policy, limits=limits)
    steps = costs(scene, until=lambda: scene.victims)
    *searched, confirmed = [work for work in steps if work > MILLISECOND]
    assert len(searched) > 1
    assert max(searched) <= 3 * limits.turn + limits.per_pod * hard.pods
    assert confirmed <= Limits().turn
    assert scene.why(f"{hard.name}-0").startswith("WaitingForVictims")


def test_replicas_that_each_want_a_rack_reserve_a_full_cluster_in_short_steps():
    racks = [node(f"n{i}", labels={"rack": f"r{i // 16}"}) for i in range(320)]
    ends = [{"gangline.io/run-time": f"{3600 + i * 7919 % 80000}s"} for i in range(320)]
    old = [pod(f"old-{i}", gpus=8, on=f"n{i}", annotations=ends[i]) for i in range(320)]
    replicas = [app(f"r{i // 8}") | near(term(f"r{i // 8}", "rack")) for i in range(160)]
    big = [pod(f"big-{i}", group="big", gpus=8, **replicas[i]) for i in range(160)]
    scene = Scene(racks, old, group("big", 160), big, limits=Limits()).run()
    scene.now += 301
    assert max(costs(scene.apply(pod("bystander")))) < 250 * MILLISECOND
    assert "room is reserved on 160 nodes" in scene.why("big-0")
    assert "bystander" in scene.bound


def test_another_job_starts_while_a_search_goes_on():
    limits = replace(ALL_IN_SLICES, turn=2 * MILLISECOND, brief=2 * MILLISECOND)
    scene = Scene(nodes(40), full(40), HIGH, limits=limits).run()
    searching(scene.apply(gang("g", 30, gpus=8, **URGENT))).apply(pod("bystander"))
    while "bystander" not in scene.bound:
        scene.step()
    assert not scene.victims
    assert scene.why("g-0").startswith("PlacementNotFound: the search for a placement goes on")
    assert len(scene.run().victims) == 30


@pytest.mark.parametrize(
    ("change", "victims"),
    [
        pytest.param(lambda s: s, ["old-2"], id="nothing changes"),
        pytest.param(lambda s: s.apply(node("new")), [], id="a node comes"),
        pytest.param(lambda s: s.delete_pods("old-0"), [], id="a pod ends elsewhere"),
        pytest.param(lambda s: s.delete(pod("g-0")), [], id="the job is deleted"),
        pytest.param(lambda s: s.apply(node("n2", unschedulable=True)), ["old-1"], id="cordon"),
        pytest.param(
            lambda s: s.update(s.info("old-2"), evictable=False),
            ["old-2"],
            id="a bound pod gains no protection",
        ),
        pytest.param(
            lambda s: s.apply(budget("b", {"i": "2"}, maxUnavailable=0)), ["old-1"], id="a budget"
        ),
        pytest.param(
            lambda s: s.apply(queue("default", capability={"nvidia.com/gpu": 4})), [], id="a cap"
        ),
    ],
)
def test_a_finding_is_checked_against_the_cluster_as_it_is_now(change, victims):
    old = [pod(f"old-{i}", gpus=8, on=f"n{i}", priority=-i, labels={"i": str(i)}) for i in range(3)]
    scene = Scene(nodes(3), old, HIGH, limits=replace(ALL_IN_SLICES, slice=50)).run()
    change(searching(scene.apply(gang("g", 1, gpus=8, **URGENT))))
    assert scene.run().run(5).victims == victims


def found(scene):
    """Steps until the search has ended, but what it found is still to be confirmed."""
    while not scene.engine._searches._findings:
        scene.step()
    return scene


@pytest.mark.parametrize("gpus", [8, 16], ids=["no room", "never fits"])
def test_room_that_comes_just_after_a_fruitless_search_is_not_missed(gpus):
    scene = Scene(nodes(1), full(1), limits=ALL_IN_SLICES).run()
    found(scene.apply(pod("p", gpus=gpus))).apply(node("new", gpus=16))
    assert scene.run().run(5).bound.get("p") == "new"


def test_a_gang_that_is_dear_to_place_takes_room_freed_during_its_search(monkeypatch):
    monkeypatch.setattr(attempt, "_GLANCE", 0)  # so that a small gang will do
    scene = Scene(nodes(40), full(40), HIGH, limits=ALL_IN_SLICES).run()
    searching(scene.apply(gang("g", 4, gpus=8, **URGENT))).apply(nodes(4, "new"))
    assert (scene.run().run(5).victims, scene.running["g"]) == ([], 4)


def test_a_spare_pod_takes_room_freed_after_its_search():
    policy = Policy(elastic_pods_evict=True)
    elastic = gang("g", 2, minimum=1, gpus=8, on=["n1"], **URGENT)
    scene = Scene(nodes(2), full(1), HIGH, elastic, policy=policy, limits=ALL_IN_SLICES)
    found(scene).apply(node("new"))
    assert (scene.run().run(5).victims, scene.running["g"]) == ([], 2)


def test_a_gang_whose_minimum_falls_during_its_search_evicts_for_the_new_minimum():
    policy = Policy(elastic_pods_evict=False)
    scene = Scene(nodes(4), full(4), HIGH, policy=policy, limits=ALL_IN_SLICES).run()
    found(scene.apply(gang("g", 4, gpus=8, **URGENT)))
    assert len(scene.apply(group("g", 1, **URGENT["spec"])).run().run(5).victims) == 1


def test_a_victim_that_is_no_longer_spare_does_not_take_its_gang_along():
    big = gang("big", 6, minimum=5, gpus=8, on=[f"n{i}" for i in range(1, 7)])
    scene = Scene(nodes(7), full(1), big, HIGH, limits=ALL_IN_SLICES).run()
    found(scene.apply(gang("g", 1, gpus=8, **URGENT))).apply(group("big", 6))
    assert scene.run().run(5).victims == ["old-0"]


def test_a_search_can_read_the_waiting_jobs_more_than_once(monkeypatch):
    seen, run = [], Attempt.run

    def reading(attempt):
        if attempt.ledger is not scene.ledger and attempt.job.name == "default/second":
            seen.extend([job.name for job in attempt.turn.waiting] for _ in range(2))
        return run(attempt)

    scene = Scene(nodes(1), full(1), pod("first", gpus=8), limits=ALL_IN_SLICES).run()
    monkeypatch.setattr(Attempt, "run", reading)
    scene.apply(pod("second", gpus=4)).run()
    assert ["default/first" in names for names in seen] == [True, True]


def test_a_search_that_runs_out_is_tried_again_later_with_more():
    limits = replace(ALL_IN_SLICES, search=2 * MILLISECOND)
    scene = Scene(nodes(40), full(40), HIGH, limits=limits).run()
    scene.apply(gang("g", 30, gpus=8, **URGENT)).run()
    assert scene.why("g-0") == "PlacementNotFound: no placement was found in the time allowed"
    assert scene.engine.next_alarm() >= scene.now + 10 * limits.search / SECOND - 0.001
    for _ in range(4):
        scene.run(2)
    assert len(scene.victims) == 30


def test_retries_are_spaced_by_what_they_cost():
    limits = Limits(brief=0, per_pod=0)
    scene = Scene(nodes(4), full(4), limits=limits).run()
    before = scene.engine.work
    scene.apply(gang("g", 2, gpus=8)).run()
    pause = 10 * (scene.engine.work - before) / SECOND
    assert "g-0" not in scene.delete_pods("old-0", "old-1").run(pause / 2).bound
    assert "g-0" in scene.run(pause).bound


def test_reserved_room_is_taken_at_once_even_while_the_job_backs_off():
    scene = Scene(nodes(2), full(2), gang("g", 2, gpus=8), limits=Limits(brief=0, per_pod=0))
    assert "room is reserved" in scene.run().run(301).why("g-0")
    assert scene.delete_pods("old-0", "old-1").run().running == {"g": 2}


@pytest.mark.parametrize("cost", [50 * MILLISECOND, 500 * MILLISECOND], ids=["dear", "too dear"])
@pytest.mark.parametrize("hogs", [1, 2])
def test_a_namespace_gets_its_part_of_the_time_however_many_hard_jobs_it_has(cost, hogs):
    class Dear(Checker):
        def check(self, cycle, info):
            for _ in range(cost // MILLISECOND * info.pod.namespace.startswith("hog")):
                cycle.budget.spend(MILLISECOND)

    hard = [pod(f"h{i}", gpus=9, cpu=i + 1, namespace=f"hog{i % hogs}") for i in range(120)]
    scene = Scene(nodes(1), hard, pod("late", namespace="other"), limits=Limits(), plugins=[Dear])
    began = scene.now
    while "late" not in scene.bound:
        scene.step()
    assert scene.engine.work < 1.3 * SECOND
    seconds = scene.run().engine.work / SECOND
    assert seconds > 120 * cost / SECOND
    assert seconds / (scene.now - began + 1) <= 1.1 * hogs / (hogs + 1)


@pytest.mark.parametrize("alone", [False, True])
def test_many_cheap_refusals_give_way_to_another_namespace_and_to_nothing_else(alone):
    class Slow(Checker):
        def check(self, cycle, info):
            cycle.budget.spend(1400)

    futile = [pod(f"h{i}", gpus=9, cpu=i + 1, namespace="hog") for i in range(700)]
    scene = Scene(nodes(1), futile, policy=BY_AGE, limits=Limits(), plugins=[Slow])
    scene.now = began = scene.now + 1
    scene.apply(pod("late", namespace="hog" if alone else "other"))
    while "late" not in scene.bound:
        scene.step()
    assert (scene.engine.work > 0.6 * SECOND, scene.now) == (alone, began)
    assert len(scene.run().engine.parked) == 700
    assert not scene.engine._pending.in_line


def test_an_idle_copy_is_freed():
    scene = Scene(nodes(1), pod("a"), limits=ALL_IN_SLICES).run()
    copy = scene.engine._searches._copy.ledger
    assert copy.pods
    scene.run(121).run().run()
    assert not copy.pods
    assert scene.engine._searches._copy is None


def test_a_bug_in_a_search_sets_only_its_job_aside(monkeypatch):
    scene, run = Scene(nodes(1), pod("bad"), pod("good", gpus=1), limits=ALL_IN_SLICES), Attempt.run
    monkeypatch.setattr(Attempt, "run", lambda a: 1 / 0 if a.job.name == "default/bad" else run(a))
    with pytest.raises(ZeroDivisionError):
        scene.run()
    assert scene.run().bound == {"good": "n0"}
    assert scene.why("bad").startswith("InternalError")


def test_no_pod_is_removed_for_an_affinity_that_no_eviction_can_meet():
    old = [pod(f"old-{i}", gpus=1, on=f"n{i // 8}") for i in range(800)]
    scene = Scene(nodes(100), old).run()
    scene.apply(pod("follower", gpus=1, priority=10, **near(term("absent", HOST))))
    assigned, assign = [], scene.ledger.assign
    scene.ledger.assign = lambda info, booking: assigned.append(info) or assign(info, booking)
    before = scene.engine.work
    assert scene.run().engine.work - before < 3 * MILLISECOND
    assert "reserved" not in scene.run(400).why("follower")
    assert assigned == []


def test_a_search_counts_the_demand_of_a_job_that_can_fit_again():
    held = [pod(f"a-{i}", gpus=1, on="n0", queue="a") for i in range(8)]
    scene = Scene(nodes(1), map(queue, "abc"), held, limits=ALL_IN_SLICES)
    patient = pod("c", gpus=8, queue="c", nodeSelector={"zone": "x"}, preemptionPolicy="Never")
    scene.apply(patient).run().apply(pod("large", gpus=8, queue="b")).run().run(5)
    scene.apply(node("n0", labels={"zone": "x"})).run(5).run(5)
    scene.apply(pod("b", gpus=4, queue="b")).run(5)
    assert scene.run(5).victims == []
    assert scene.engine.next_retry() > scene.now + 5


def test_a_plan_is_confirmed_in_the_order_in_which_the_queue_could_give_its_pods():
    queues = queue("a", deserved={GPU: 8}), queue("b", deserved={GPU: 8})
    held = gang("g", 2, gpus=6, on=["n0", "n1"], spec={"queue": "a"})
    held += [pod("small", gpus=2, on="n0", queue="a")]
    scene = Scene(nodes(2), queues, held, limits=ALL_IN_SLICES)
    scene.apply(pod("kept", gpus=2, on="n1", schedulerName="other"), pod("b", gpus=8, queue="b"))
    assert scene.run().victims == ["g-0", "g-1", "small"]


def test_a_job_does_not_pass_an_overdue_one_because_both_were_being_searched_for():
    held = pod("held", gpus=2, on="n0", queue="a")
    scene = Scene(nodes(1), queue("a", capability={GPU: 4}), held, limits=ALL_IN_SLICES)
    scene.apply(pod("first", gpus=4, queue="a")).now += PASSED
    scene.apply(pod("second", gpus=2, queue="a")).run().run(5)
    assert scene.why("second").startswith("QueueOrder")
