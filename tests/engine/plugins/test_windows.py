"""Who may start on nodes that a window has booked, and what the others are told."""

import pytest

from gangline.formats import wire
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from gangline.scheduler.status.reports import pod_report
from tests.support.build import budget, gang, hypernode, node, nodes, pod, queue, window
from tests.support.scene import ALL_IN_SLICES, START, Scene

HOUR = 3600
CORDON = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
MODEL = "nvidia.com/gpu.product"
either_way = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "on a copy"])


def booked(start, end, *names, name="w", **spec):
    """The times are in hours from now."""
    return window(name, START + start * HOUR, START + end * HOUR, *names, **spec)


def runs(time, **more):
    return {"annotations": {"gangline.io/run-time": time} | more}


SHIELDED = runs("1h", **{"volcano.sh/preemptable": "false"})
DEADLINE = {"activeDeadlineSeconds": HOUR}


@pytest.mark.parametrize(
    ("spec", "job", "starts"),
    [
        pytest.param({}, runs("1h"), True, id="ends before it"),
        pytest.param({}, runs("3h"), False, id="ends during it"),
        pytest.param({}, runs("9h"), False, id="ends after it"),
        pytest.param({}, {}, False, id="no known end"),
        pytest.param({}, runs("119m45s"), False, id="no time to stop"),
        pytest.param(
            {}, runs("1h") | {"terminationGracePeriodSeconds": HOUR}, False, id="slow to stop"
        ),
        pytest.param({}, SHIELDED, False, id="nobody could hold it to its time"),
        pytest.param({}, SHIELDED | DEADLINE, True, id="its kubelet will"),
        pytest.param({}, runs("1h") | {"labels": {"pdb": "yes"}}, False, id="has a budget"),
        pytest.param(
            {}, runs("1h", **{"volcano.sh/cooldown-time": "2h"}), False, id="a longer cooldown"
        ),
        pytest.param({"leadTime": "1h"}, {}, True, id="before the lead time"),
        pytest.param({"leadTime": "2h"}, {}, False, id="within the lead time"),
        pytest.param({}, {"tolerations": [CORDON]}, True, id="tolerates a cordon by name"),
        pytest.param({}, {"tolerations": [{"operator": "Exists"}]}, False, id="tolerates all"),
        pytest.param({"queue": "a"}, {"queue": "a"}, True, id="its own queue"),
        pytest.param({"queue": "org"}, {"queue": "a"}, True, id="a queue below"),
        pytest.param({"queue": "a"}, {}, False, id="another queue"),
        pytest.param({"queue": "a"}, runs("1h"), False, id="an overrun would cost the queue"),
        pytest.param({"queue": "a", "evict": True}, runs("1h"), True, id="or be evicted"),
        pytest.param({"queue": "a"}, DEADLINE, True, id="or cannot happen"),
        pytest.param({"queue": "a"}, {"queue": "limited"}, True, id="its queue's time limit"),
        pytest.param(
            {"queue": "a"}, {"tolerations": [CORDON]}, False, id="no toleration wins GPUs"
        ),
    ],
)
def test_who_may_start_two_hours_before_a_window(spec, job, starts):
    limited = queue("limited", annotations={"gangline.io/max-run-time": "1h"})
    queues = queue("org"), queue("a", parent="org"), limited
    scene = Scene(node("n"), queues, budget("b", {"pdb": "yes"}), booked(2, 4, "n", **spec))
    assert bool(scene.apply(pod("p", gpus=1, **job)).run().bound) == starts
    assert starts or scene.why("p").startswith("NodesBooked")


@pytest.mark.parametrize(
    ("spec", "left"),
    [
        ({"nodeNames": ["n0", "gone"]}, {"n1", "n2"}),
        ({"nodeSelector": {"matchLabels": {"rack": "1"}}}, {"n0", "n2"}),
        ({"nodeNames": ["n0"], "nodeSelector": {"matchLabels": {"rack": "1"}}}, {"n2"}),
        ({"allNodes": True}, set()),
    ],
)
def test_which_nodes_it_books(spec, left):
    cluster = [node(f"n{i}", labels={"rack": str(i)}) for i in range(3)]
    scene = Scene(cluster, booked(-1, 1, **spec), [pod(f"p{i}", gpus=8) for i in range(3)])
    assert set(scene.run().bound.values()) == left


def test_a_node_joins_and_leaves_a_window_by_its_labels():
    selector = {"matchLabels": {"rack": "1"}}
    scene = Scene(node("n", labels={"rack": "1"}), booked(-1, 1, nodeSelector=selector), pod("p"))
    assert not scene.run().bound
    assert scene.apply(node("n", labels={"rack": "2"})).run().bound


HARD = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
RACKS = hypernode("r0", 1, nodes=["n0", "n1"]), hypernode("r1", 1, nodes=["n2"])
BOTH = node("n0", labels={MODEL: "h"}), node("n1", labels={MODEL: "h"})


@either_way
@pytest.mark.parametrize(
    ("cluster", "job", "reason"),
    [
        pytest.param([node("n0")], gang("a", 1, gpus=8), "NodesBooked", id="its only node"),
        pytest.param(nodes(2), gang("a", 2, gpus=8), "NodesBooked", id="one of its nodes"),
        pytest.param([nodes(3), RACKS], gang("a", 2, gpus=8, spec=HARD), "NodesBooked", id="rack"),
        pytest.param(
            [BOTH, node("a", gpus=4, labels={MODEL: "a"})],
            gang("a", 2, gpus=8),
            "NodesBooked",
            id="its GPU model",
        ),
        pytest.param(
            [BOTH, node("a", labels={MODEL: "a"})],
            gang("a", 2, gpus=8),
            "NodesBooked",
            id="it would have to mix models",
        ),
        pytest.param(
            [nodes(2), pod("busy", gpus=8, on="n1")],
            gang("a", 1, gpus=8),
            "InsufficientResources",
            id="the others are busy",
        ),
    ],
)
def test_a_job_is_told_of_the_window_and_starts_at_its_end(cluster, job, reason, limits):
    manifests = cluster, booked(1, 2, "n0", reason="firmware"), job
    scene = Scene(manifests, policy=Policy(reservations=0), limits=limits).run()
    why, end = scene.why("a-0"), START + 2 * HOUR
    assert why.startswith(reason)
    assert "window w (maintenance: firmware)" in why
    assert f"until {wire.timestamp(end)}" in why
    assert "a" not in scene.run(HOUR).running
    assert "a" not in scene.run(HOUR - 60).running
    assert "a" in scene.run(end - scene.now).running


def test_a_job_that_is_too_large_anyway_does_not_blame_the_window():
    scene = Scene(nodes(2), booked(1, 2, "n0"), gang("a", 3, gpus=8)).run()
    assert scene.why("a-0").startswith("NeverFits")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("spec", "reason"),
    [({"nodeNames": ["n0", "n1"]}, "Unschedulable"), ({"allNodes": True}, "NodesBooked")],
)
def test_it_asks_for_a_node_only_if_a_new_one_would_be_open(spec, reason, size):
    scene = Scene(nodes(2), booked(1, 2, **spec), gang("a", size, gpus=8)).run()
    assert pod_report(scene.engine, scene.info("a-0"), {}).reason == reason


def test_a_job_keeps_its_place_in_line_and_lets_short_jobs_pass_meanwhile():
    fifo = queue("q", dequeueStrategy="fifo")
    scene = Scene(node("n"), fifo, booked(2, 3, "n"), pod("old", gpus=8, queue="q")).run()
    scene.run(1).apply(pod("short", gpus=8, queue="q", **runs("1h")))
    assert scene.run().bound == {"short": "n"}
    scene.delete_pods("short").run(2 * HOUR).apply(pod("new", gpus=8, queue="q"))
    assert scene.run(HOUR).bound == {"old": "n"}


def test_short_jobs_are_drawn_to_the_window_and_leave_other_nodes_to_long_ones():
    scene = Scene(nodes(2), booked(2, 3, "n1"), pod("a", gpus=8, **runs("1h")), pod("b", gpus=8))
    assert scene.run().bound == {"a": "n1", "b": "n0"}


def test_a_queue_uses_its_own_nodes_first():
    scene = Scene(nodes(2), queue("q"), booked(-1, 3, "n1", queue="q"), pod("a", gpus=1, queue="q"))
    assert scene.run().bound == {"a": "n1"}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda s: s.apply(booked(5, 6, "n")), id="the window is put off"),
        pytest.param(lambda s: s.delete(booked(1, 2, "n")), id="it is deleted"),
    ],
)
def test_a_job_behind_an_alike_one_that_still_waits_is_woken(change):
    scene = Scene(node("n"), booked(1, 2, "n"), pod("a", gpus=1), pod("b", gpus=1, **runs("3h")))
    assert not scene.run().bound
    assert "b" in change(scene).run().bound


def test_a_job_is_woken_when_its_time_becomes_trustworthy():
    budgets = [budget(name, {"app": name}) for name in "ab"]
    pods = [pod(name, labels={"app": name}, **runs("1h")) for name in "ab"]
    scene = Scene(node("n"), booked(2, 3, "n"), budgets, pods, pod("c")).run()
    assert scene.delete(budgets[1]).run().bound == {"b": "n"}
    scene.apply(queue("default", annotations={"gangline.io/default-run-time": "1h"}))
    assert scene.run().bound.keys() == {"a", "b", "c"}


def test_jobs_of_many_run_times_share_a_verdict():
    pods = [pod(f"p{i}", gpus=8, **runs(f"{i + 2}h")) for i in range(20)]
    scene = Scene(node("n"), booked(1, 2, "n"), pods).run()
    assert len(scene.engine.alike(scene.info("p0").job)) == 20


@either_way
@pytest.mark.parametrize(
    ("time", "grace", "notice", "victims"),
    [
        pytest.param("1h", 30, 0, ["low-0"], id="in time"),
        pytest.param("3h", 30, 0, ["low-1"], id="closed already"),
        pytest.param("119m", 30, 0, ["low-1"], id="closes within a minute"),
        pytest.param("1h", HOUR, 0, ["low-1"], id="closes while the victim stops"),
        pytest.param("1h", 30, HOUR, ["low-1"], id="closes during its notice"),
    ],
)
def test_nobody_is_evicted_for_room_that_a_window_would_deny(time, grace, notice, victims, limits):
    low = [
        pod("low-0", gpus=4, on="n0", terminationGracePeriodSeconds=grace),
        pod("low-1", gpus=8, on="n1"),
    ]
    policy = Policy(rules=RunRules(notice_seconds=notice))
    scene = Scene(nodes(2), booked(2, 3, "n0"), low, policy=policy, limits=limits)
    assert scene.apply(pod("high", gpus=8, priority=9, **runs(time))).run().victims == victims


def reserved(scene, name):
    return {scene.ledger.node_of(e) for e in scene.ledger.nominations.get(scene.info(name).job, ())}


@either_way
@pytest.mark.parametrize(
    ("second", "expected"),
    [
        pytest.param("30m", {"n0", "n1"}, id="starts in time"),
        pytest.param("90m", {"n1", "n2"}, id="would start too late for the booked node"),
    ],
)
def test_a_reservation_counts_from_its_expected_start(second, expected, limits):
    busy = pod("b1", gpus=8, on="n1", **runs(second)), pod("b2", gpus=8, on="n2", **runs("5h"))
    big = gang("big", 2, gpus=8, **runs("1h"))
    scene = Scene(nodes(3), booked(2, 3, "n0"), busy, big, limits=limits).run().run(400)
    assert reserved(scene, "big-0") == expected


@pytest.mark.parametrize("late", [False, True], ids=["a window comes", "its time runs out"])
def test_a_reservation_leaves_a_node_that_closes(late):
    busy = [pod(f"b{i}", gpus=8, on=f"n{i}") for i in (1, 2)]
    scene = Scene(nodes(3), busy, gang("big", 2, gpus=8, **runs("1h")))
    scene.apply([booked(2, 3, "n0")] * late).run().run(400)
    assert "n0" in reserved(scene, "big-0")
    scene.run(HOUR) if late else scene.apply(booked(1, 3, "n0")).run()
    assert reserved(scene, "big-0") == {"n1", "n2"}
