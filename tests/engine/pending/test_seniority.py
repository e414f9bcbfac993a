import random

import pytest
from msgspec.structs import replace

from gangline.formats import keys
from gangline.model.policy import Policy
from tests.support.build import GPU, budget, gang, group, node, nodes, pod, queue
from tests.support.scene import ALL_IN_SLICES, BY_AGE, PASSED, START, Scene

HOUR, DAY = 3600, 86400
NO_PAST = Policy(half_life_seconds=0)
VETO = {"volcano.sh/preemptable": "false"}


def timed(name, run_time, gpus=8, annotations=None, **options):
    stated = {keys.RUN_TIME: run_time} | (annotations or {})
    return pod(name, gpus=gpus, annotations=stated, **options)


def contest(older, newer, *more, policy=None):
    """Two jobs have waited for the only node, the older for ten minutes. The node frees."""
    scene = Scene(node("n"), more, pod("busy", gpus=8, on="n"), older, policy=policy)
    return scene.run().run(600).apply(newer).run().delete_pods("busy").run()


def line(scene):
    places = scene.engine.places
    return [job.name for job in sorted(places, key=places.get)]


@pytest.mark.parametrize(
    ("older", "newer", "first"),
    [
        pytest.param(pod("a", gpus=8), pod("b", gpus=1), "b", id="the smaller"),
        pytest.param(pod("a", gpus=8), pod("b", gpus=7), "a", id="of nearly one size, the older"),
        pytest.param(timed("a", "9h"), timed("b", "1h"), "b", id="the shorter"),
        pytest.param(timed("a", "1h"), timed("b", "9h", 1), "a", id="the one with less GPU time"),
        pytest.param(pod("a", gpus=8), timed("b", "6d"), "b", id="one that states its time"),
        pytest.param(timed("a", "30d"), pod("b", gpus=8), "a", id="which never hurts"),
        pytest.param(pod("a", gpus=8, priority=1), pod("b", gpus=1), "a", id="priority wins"),
        pytest.param(
            gang("a", 1, gpus=8),
            [group("b", 2), *(pod(f"b-{n}", gpus=n, group="b") for n in (0, 1, 7))],
            "a",
            id="a tiny pod does not shrink a gang",
        ),
        pytest.param(
            [
                group("a", 1, annotations={"volcano.sh/sla-waiting-time": "8m"}),
                pod("a-0", gpus=8, group="a"),
            ],
            pod("b", gpus=1),
            "a",
            id="its own waiting time wins",
        ),
    ],
)
def test_who_goes_first(older, newer, first):
    assert list(contest(older, newer).running) == [first]


@pytest.mark.parametrize(
    ("more", "policy"), [([queue("default", dequeueStrategy="fifo")], None), ([], BY_AGE)]
)
def test_age_decides_where_an_admin_says_so(more, policy):
    scene = contest(pod("a", gpus=8), timed("b", "1m", 1), more, policy=policy)
    assert list(scene.running) == ["a"]


@pytest.mark.parametrize(
    ("cluster", "pods", "seconds"),
    [(32, 1, 7 * DAY), (32, 2, 4 * DAY), (32, 4, DAY), (32, 8, 6 * HOUR), (2, 1, 6 * HOUR)],
)
def test_a_job_is_passed_until_a_time_that_its_size_sets(cluster, pods, seconds):
    busy = [pod(f"busy-{i}", gpus=8, on=f"n{i}") for i in range(cluster)]
    scene = Scene(nodes(cluster), busy, gang("big", pods, gpus=8)).run()
    scene.delete_pods("busy-0").apply(pod("stays", gpus=1, on="n0")).run(seconds - 1)
    assert "early" in scene.apply(pod("early", gpus=4)).run().bound
    scene.delete_pods("early").run(1).run(60)
    assert "late" not in scene.apply(timed("late", "1m", 4)).run().bound


@pytest.mark.parametrize("run_time", [None, "10m"])
def test_an_endless_stream_of_small_jobs_does_not_starve_a_gang(run_time):
    scene = Scene(nodes(2), pod("small-0", gpus=1, on="n0"), gang("big", 2, gpus=8)).run()
    for serial in range(1, 40):
        name = f"small-{serial}"
        scene.apply(timed(name, run_time, 1) if run_time else pod(name, gpus=1)).run()
        scene.delete_pods(f"small-{serial - 1}").run().run(600)
        if "big" in scene.running:
            break
    assert PASSED <= scene.info("big-0").started - START <= PASSED + 1200


def test_a_job_of_one_node_does_not_pass_an_older_gang():
    scene = Scene(nodes(2), pod("busy", gpus=8, on="n0"), gang("big", 2, gpus=8)).run().run(300)
    assert "node" not in scene.apply(pod("node", gpus=8)).run().bound


def test_a_lower_priority_never_passes_a_reservation():
    scene = Scene(node("n"), pod("busy", gpus=1, on="n", priority=1), pod("a", gpus=8, priority=1))
    assert "b" not in scene.run().run(300).apply(timed("b", "1m", 1)).run().bound


@pytest.mark.parametrize(("deserved", "passes"), [((8, 0), False), ((0, 0), True), ((8, 1), True)])
def test_a_borrower_does_not_pass_a_job_within_its_quota(deserved, passes):
    queues = [queue(name, deserved={GPU: n}) for name, n in zip("ab", deserved, strict=True)]
    running = (
        pod("x", gpus=1, on="n0", annotations=VETO),
        pod("y", gpus=8, on="n1", annotations=VETO),
    )
    scene = Scene(nodes(2), queues, running, pod("large", gpus=8, queue="a")).run().run(300)
    assert ("small" in scene.apply(pod("small", gpus=1, queue="b")).run().bound) == passes


def test_spare_pods_do_not_pass_a_waiting_job():
    scene = Scene(node("n"), gang("elastic", 1, gpus=1)).run().run(1)
    scene.apply(pod("large", gpus=8)).run().run(300)
    assert "more" not in scene.apply(pod("more", gpus=1, group="elastic")).run().bound


def test_a_shorter_job_passes_a_reservation_that_holds_up_its_like():
    scene = Scene(node("n"), pod("busy", gpus=1, on="n"), timed("large", "1h")).run().run(300)
    assert "long" not in scene.apply(timed("long", "9h", 1)).run().bound
    assert "short" in scene.apply(timed("short", "7h", 1)).run().bound


# Stated run times


def test_a_job_that_went_ahead_by_its_run_time_is_held_to_it():
    scene = contest(timed("honest", "9h"), timed("liar", "1h"))
    began = scene.now
    scene.update(scene.info("liar"), run_seconds=DAY, backfilled_until=0, evictable=False)
    while not scene.victims:
        scene.run(scene.engine.next_alarm() - scene.now)
    assert HOUR + 300 < scene.now - began <= HOUR + 302
    assert scene.reap() == ["liar"]
    assert list(scene.run().bound) == ["honest"]


def first_eviction(scene):
    """This returns how long from now it comes, and its victims."""
    began = scene.now
    while not scene.victims and scene.engine.next_alarm() < began + DAY:
        scene.run(scene.engine.next_alarm() - scene.now)
    return pytest.approx(scene.now - began, abs=3), scene.reap()


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize("gpus", [8, 4], ids=["as quota frees", "in what is left of it"])
def test_a_job_that_waits_for_quota_holds_a_liar_to_its_time(gpus, limits):
    capped = queue("default", capability={GPU: 8}), queue("other")
    running = pod("busy", gpus=4, on="n0"), pod("bystander", gpus=4, on="n1", queue="other")
    scene = Scene(nodes(3), capped, running, timed("honest", "9h"), limits=limits).run().run(600)
    scene.apply(timed("liar", "1h", gpus)).run().delete_pods("busy").run()
    assert first_eviction(scene) == (HOUR + 300, ["liar"])
    assert sorted(scene.run().bound) == ["bystander", "honest"]


def test_a_job_that_waits_for_quota_evicts_a_liar_once_that_is_enough():
    capped, liar = queue("default", capability={GPU: 8}), timed("liar", "1m", 4, on="n0")
    liar["metadata"]["annotations"][keys.BACKFILLED_UNTIL] = str(int(START))
    scene = Scene(nodes(2), capped, liar, pod("busy", gpus=4, on="n0"), pod("next", gpus=8))
    assert scene.run().run(PASSED).run(PASSED).victims == []
    assert scene.delete_pods("busy").run().run(5).victims == ["liar"]


def test_a_job_that_waits_for_quota_evicts_nothing_when_jobs_go_by_age():
    capped, busy = queue("default", capability={GPU: 8}), timed("busy", "1m", on="n0")
    busy["metadata"]["annotations"][keys.BACKFILLED_UNTIL] = str(int(START))
    for policy, victims in ((BY_AGE, []), (None, ["busy"])):
        scene = Scene(nodes(2), capped, busy, pod("next", gpus=8), policy=policy)
        assert first_eviction(scene.run())[1] == victims


def test_a_liar_that_held_a_reservation_against_another_queue_is_held_to_its_time():
    busy, honest = pod("busy", gpus=8, on="n", annotations=VETO), timed("honest", "9h", queue="a")
    scene = Scene(node("n"), queue("a"), queue("b"), busy, honest, policy=NO_PAST).run().run(600)
    scene.apply(timed("liar", "1h", queue="b")).run().run(400).delete_pods("busy").run()
    assert first_eviction(scene) == (HOUR + 300, ["liar"])


def test_the_spare_pods_of_a_liar_are_held_to_their_time():
    liar = group("g", 1), [timed(f"g-{i}", "1h", 1, group="g") for i in range(8)]
    scene = Scene(node("n"), pod("busy", gpus=8, on="n"), timed("honest", "9h")).run().run(100)
    scene.apply(liar).run().delete_pods("busy").run()
    assert first_eviction(scene)[0] == HOUR + 300
    assert list(scene.run().bound) == ["honest"]


@pytest.mark.parametrize(("models", "held"), [("H", False), ("HHH", False), ("HHA", True)])
def test_only_a_job_that_could_use_the_same_nodes_is_passed(models, held):
    cluster = [(node(m, labels={"model": m}), pod(f"busy-{m}", gpus=8, on=m)) for m in "AH"]
    others = [
        timed(f"other-{i}", f"{2 + i}h", nodeSelector={"model": model}, cpu=1 + i)
        for i, model in enumerate(models)
    ]
    scene = Scene(cluster, others, timed("short", "1h", nodeSelector={"model": "A"})).run()
    scene.delete_pods("busy-A").run()
    assert bool(scene.info("short").pod.terms.backfilled_until) == held


@pytest.mark.parametrize(
    "others",
    [[], [timed("other", "1m", 9)], [pod("other", gpus=8, priority=-1)]],
    ids=["nobody waits", "the other can never fit", "it is ahead by priority"],
)
def test_a_run_time_that_bought_nothing_is_not_enforced(others):
    scene = contest(others, timed("slow", "1h")).apply(pod("later", gpus=8))
    assert scene.run().run(DAY).run(600).run(600).victims == []
    assert list(scene.bound) == ["slow"]


@pytest.mark.parametrize("deadline", [0, HOUR])
@pytest.mark.parametrize(
    ("annotations", "more", "policy"),
    [
        pytest.param(VETO, [], None, id="a veto"),
        pytest.param({"volcano.sh/cooldown-time": "2h"}, [], None, id="a cooldown"),
        pytest.param({}, [budget("b", {"app": "x"}, minAvailable=1)], None, id="a budget"),
        pytest.param({}, [], Policy(preempt=False, reclaim=False), id="nothing is evicted"),
        pytest.param({}, [], Policy(evict_whole_gangs=False), id="no job is evicted whole"),
        pytest.param({}, [], Policy(reservations=0), id="nothing is reserved"),
    ],
)
def test_only_a_run_time_that_can_be_enforced_counts(annotations, more, policy, deadline):
    newer = timed("b", "1h", 8, annotations, labels={"app": "x"}, activeDeadlineSeconds=deadline)
    scene = contest(timed("a", "9h"), newer, more, policy=policy)
    assert list(scene.bound) == ["b" if deadline else "a"]
    assert not (deadline and scene.info("b").pod.terms.backfilled_until)


def test_a_budget_that_is_added_while_a_job_waits_costs_it_its_place():
    waiting = timed("a", "9h"), timed("b", "1h", labels={"app": "x"})
    scene = Scene(node("n"), pod("busy", gpus=8, on="n"), waiting).run()
    assert line(scene) == ["default/b", "default/a"]
    scene.apply(budget("b", {"app": "x"}, minAvailable=1)).run()
    assert line(scene) == ["default/a", "default/b"]


def test_an_evicted_liar_is_not_believed_again():
    liar = gang("liar", 1, gpus=8, annotations={keys.RUN_TIME: "1h"})
    scene = contest([timed("first", "9h"), timed("second", "9h")], liar).run(60).run(HOUR + 300)
    assert scene.reap() == ["liar-0"]
    scene.apply(liar).run().delete_pods("first").run()
    assert list(scene.bound) == ["second"]


def test_an_overrun_does_not_expose_a_queue_s_own_quota_to_a_borrower():
    queues = queue("default", deserved={GPU: 8}), queue("other", deserved={GPU: 0})
    scene = contest(timed("honest", "9h"), timed("liar", "1h"), queues).delete_pods("honest")
    scene.apply(pod("borrower", gpus=8, queue="other"))
    assert scene.run().run(DAY).run(600).victims == []


# Failover and cost


@pytest.mark.parametrize("seed", range(5))
def test_a_new_leader_has_the_same_order(seed):
    dice = random.Random(seed)
    cluster = nodes(4), [pod(f"busy{i}", gpus=8, on=f"n{i}", annotations=VETO) for i in range(4)]
    scene = Scene(cluster)
    for serial in range(30):
        stated = dice.choice(({}, {keys.RUN_TIME: f"{dice.randint(1, 50)}h"}))
        size, gpus = dice.choice(((1, 1), (1, 4), (1, 8), (2, 8), (4, 8), (5, 8)))
        scene.apply(gang(f"j{serial}", size, gpus=gpus, annotations=stated)).run()
        scene.run(dice.choice((1, 900, 3 * HOUR)))
    fresh = Scene(cluster[0])
    for job in scene.ledger.jobs.values():
        if job.group:
            fresh.engine.put(job.group, job.key)
        for info in job.pods.values():
            fresh.engine.put_pod(replace(info.pod))
    fresh.now = scene.now
    assert line(fresh.run()) == line(scene)
    assert {job.seniority.passable for job in scene.engine.places} == {True, False}


@pytest.mark.parametrize("stated", [False, True])
def test_an_event_tries_few_of_the_jobs_that_wait(stated):
    def job(name, minutes, gpus):
        return timed(name, f"{minutes}m", gpus) if stated else pod(name, gpus=gpus)

    running = [timed(f"busy-{i}", f"{60 + i}m", 4, on=f"n{i // 2}") for i in range(32)]
    waiting = [job(f"w-{i}", 30 + i, (4, 8)[i % 2]) for i in range(400)]
    scene = Scene(nodes(16), running, waiting).run().run(300)
    scene.decisions = 0
    for i in range(20):
        scene.apply(job(f"new-{i}", 25 - i, 8)).delete_pods(f"busy-{i}").run().run(61)
    assert scene.decisions < 20 * 15
