"""The queue allocation gate opens when the queue has room for the gang."""

import pytest

from gangline.formats.keys import QUEUE_GATE
from tests.engine.placement.test_pools import cluster, team
from tests.offline.explain.test_answer import explain
from tests.support.build import GPU, gang, node, nodes, pod, priority_class, queue
from tests.support.scene import BY_AGE, Scene, evicted, nodes_of, plan, reasons_of

PASSED = {"annotations": {QUEUE_GATE: "true"}}
GATED = PASSED | {"schedulingGates": [{"name": QUEUE_GATE}]}
LAB = queue("lab", capability={GPU: "8"})
IN_LAB = {"queue": "lab"}
NOWHERE = {"nodeSelector": {"pool": "yet-to-be-added"}}


def behind(scene):
    return sorted(e.pod.name for e in scene.ledger.pods.values() if e.pod.gates)


@pytest.mark.parametrize(
    ("manifests", "still_gated"),
    [
        pytest.param([pod("a", gpus=99, **GATED)], [], id="a queue with no limit"),
        pytest.param(
            [pod(name, gpus=4, **IN_LAB, **GATED, **NOWHERE) for name in "abc"],
            ["c"],
            id="pods that wait for nodes use up the quota",
        ),
        pytest.param(
            [pod("a", gpus=8, **IN_LAB, **PASSED, **NOWHERE), pod("b", gpus=1, **IN_LAB, **GATED)],
            ["b"],
            id="also for a new leader",
        ),
        pytest.param(
            [pod("a", gpus=8, **IN_LAB, **NOWHERE), pod("b", gpus=1, **IN_LAB, **GATED)],
            [],
            id="but not if they never had the gate",
        ),
        pytest.param(
            [pod("r", gpus=4, on="n0", **IN_LAB), gang("g", 2, gpus=4, spec=IN_LAB, **GATED)],
            ["g-0", "g-1"],
            id="a gang passes whole",
        ),
        pytest.param(
            gang("g", 3, minimum=1, gpus=4, spec=IN_LAB, **GATED),
            ["g-2"],
            id="spare pods pass one by one",
        ),
        pytest.param(
            gang("g", 2, minimum=3, spec=IN_LAB, **GATED), ["g-0", "g-1"], id="an incomplete gang"
        ),
        pytest.param(
            [pod("a", schedulingGates=[{"name": "other"}, {"name": QUEUE_GATE}], **PASSED)],
            ["a"],
            id="another gate",
        ),
        pytest.param([pod("a", queue="missing", **GATED)], ["a"], id="a missing queue"),
        pytest.param([pod("a", schedulerName="other", **GATED)], ["a"], id="another scheduler"),
    ],
)
def test_who_passes(manifests, still_gated):
    assert behind(Scene(nodes(4), LAB, manifests).run()) == still_gated


def test_quota_in_pools_counts():
    quota = team("a", H100={"capability": 8}, A100={"capability": 8})
    on_either = {"nodeSelector": {}, "resources": {"example.com/absent": "1"}}
    pods = [pod(name, gpus=8, queue="a", **GATED, **on_either) for name in "pqr"]
    assert behind(Scene(cluster(H100=2, A100=2), quota, pods).run()) == ["r"]


@pytest.mark.parametrize("options", [{}, NOWHERE], ids=["running", "waiting"])
def test_the_next_passes_when_a_pod_goes(options):
    scene = Scene(nodes(2), LAB, pod("a", gpus=8, **IN_LAB, **GATED, **options)).run()
    scene.apply([pod(f"b{i:02}", gpus=8, **IN_LAB, **GATED) for i in range(50)]).run(1)
    assert scene.why("b49").startswith("QueueQuota: held by the queue allocation gate until queue")
    before = scene.decisions
    assert list(scene.delete_pods("a").run(1).bound) == ["b00"]
    assert len(behind(scene)) == 49
    assert scene.decisions - before < 6


def test_an_overdue_gang_holds_its_turn_and_does_not_wait_for_those_behind_it():
    running = pod("r", gpus=4, on="n0", **IN_LAB)
    large = gang("g", 2, gpus=4, spec=IN_LAB, **GATED)
    scene = Scene(nodes(2), LAB, running, large, policy=BY_AGE).run()
    scene.run(1).apply(pod("early", gpus=1, **IN_LAB, **GATED, **NOWHERE)).run()
    scene.run(600).apply(pod("late", gpus=1, **IN_LAB, **GATED)).run()
    assert behind(scene) == ["g-0", "g-1", "late"]
    assert scene.why("late").startswith("QueueOrder")
    assert scene.delete_pods("r").run(1).running == {"g": 2}


def test_a_gated_pod_may_preempt_and_reclaim():
    urgent = pod("urgent", gpus=8, priorityClassName="high", **IN_LAB, **GATED)
    low = pod("low", gpus=8, on="n0", **IN_LAB)
    assert evicted(plan(nodes(2), LAB, priority_class("high", 9), low, urgent)) == ["low"]
    tree = [LAB, queue("a", parent="lab", deserved={GPU: "8"}), queue("b", parent="lab")]
    pods = [pod("lent", gpus=8, on="n0", queue="b"), pod("owed", gpus=8, queue="a", **GATED)]
    assert evicted(plan(node("n0"), tree, pods)) == ["lent"]


def test_plan_and_explain_see_through_the_gate():
    manifests = nodes(2), LAB, [pod(name, gpus=8, **IN_LAB, **GATED) for name in "ab"]
    result = plan(*manifests)
    assert (list(nodes_of(result)), reasons_of(result)) == (["a"], {"b": "QueueQuota"})
    answer = explain("b", *manifests)
    assert "queue allocation gate" in answer.message
    assert "QueueQuota" in [c.change for each in answer.suggestions for c in each.changes], answer
