"""Volcano's annotations for the affinity and the order of a job's tasks."""

from collections import Counter

import pytest

from gangline.formats import config, keys
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.support.build import group, node, nodes, pod
from tests.support.jobs import task, template, vcjob
from tests.support.scene import ALL_IN_SLICES, Scene, nodes_of, plan

NEAR, APART, ORDER = keys.TASK_AFFINITY, keys.TASK_ANTI_AFFINITY, keys.TASK_ORDER


def job(annotations, minimum=None, **tasks):
    """Each task is its number of pods, and what each asks for."""
    pods = [
        pod(f"{name}-{i}", group="g", task=name, **options)
        for name, (count, options) in tasks.items()
        for i in range(count)
    ]
    return [group("g", minimum or len(pods), annotations=annotations), pods]


def company(placed):
    on = {}
    for name, where in sorted(placed.items()):
        on.setdefault(where, []).append(name.split("-")[-2])
    return sorted(" ".join(tasks) for tasks in on.values())


PS, WORKERS = (2, {"cpu": 1}), (2, {"gpus": 2, "cpu": 1})


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES])
@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({}, ["ps ps", "w w"]),
        ({NEAR: "ps,w"}, ["ps ps w w"]),
        ({NEAR: " ps , w ;"}, ["ps ps w w"]),
        ({NEAR: "ps,w", APART: "ps;w"}, ["ps w", "ps w"]),
        ({APART: "w"}, ["ps ps", "w", "w"]),
    ],
)
def test_tasks_go_together_or_apart(annotations, expected, limits):
    cluster = nodes(3), node("cpu", gpus=0)
    scene = Scene(cluster, job(annotations, ps=PS, w=WORKERS), limits=limits).run()
    assert company(scene.bound) == expected


def test_the_first_pod_leaves_room_for_the_rest():
    cluster = nodes(2), pod("other", gpus=6, on="n0")
    assert len(set(nodes_of(plan(cluster, job({}, w=WORKERS))).values())) == 2
    assert set(nodes_of(plan(cluster, job({NEAR: "w"}, w=WORKERS))).values()) == {"n1"}


def test_a_wish_never_keeps_a_gang_waiting():
    placed = nodes_of(plan(nodes(2), job({APART: "w"}, w=(4, {"gpus": 1}))))
    assert Counter(placed.values()) == {"n0": 2, "n1": 2}


@pytest.mark.parametrize("order", ["a,b", "b,a", "b"])
def test_earlier_tasks_get_the_room(order):
    each = 2, {"gpus": 4}
    placed = nodes_of(plan(node("n"), job({ORDER: order}, 2, a=each, b=each)))
    assert {name[0] for name in placed} == {order[0]}


def test_a_volcano_job_passes_them_on_and_a_weight_of_0_turns_them_off():
    made = vcjob(task("w", replicas=2, template=template(gpus=1)))
    made["metadata"]["annotations"] = {APART: "w"}
    assert len(set(nodes_of(plan(nodes(2), made)).values())) == 2
    text = b"tiers: [{plugins: [{name: task-topology, arguments: {task-topology.weight: 0}}]}]"
    off = Policy(
        task_topology_weight=config.read(b"actions: allocate\n" + text, "")[0].task_topology_weight
    )
    assert len(set(nodes_of(plan(nodes(2), made, policy=off)).values())) == 1


def test_an_endless_annotation_is_refused():
    with pytest.raises(InvalidError, match="is longer than 10,000 characters"):
        Scene(job({NEAR: "a,b;" * 3000}, w=WORKERS))
