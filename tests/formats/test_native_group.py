"""Kubernetes' own PodGroup, through `plan`."""

import pytest

from gangline.model.errors import InvalidError
from tests.support.build import GPU, native, node, nodes, pod, priority_class, queue
from tests.support.scene import evicted, nodes_of, plan, reasons_of

RACKS = [node(f"n{i}", labels={"rack": rack}) for i, rack in enumerate("abcc")]
ONE_RACK = {"schedulingConstraints": {"topology": [{"key": "rack"}]}}
HIGH = priority_class("high", 100)


@pytest.mark.parametrize("version", ["v1beta1", "v1alpha3", "v1alpha2"])
@pytest.mark.parametrize(
    ("room", "size", "minimum", "bound"),
    [
        pytest.param(4, 4, 4, 4, id="a gang that fits binds whole"),
        pytest.param(3, 4, 4, 0, id="a gang that is a node short binds nothing"),
        pytest.param(4, 3, 4, 0, id="a gang that is a pod short binds nothing"),
        pytest.param(3, 4, 2, 3, id="pods above the minimum go as they fit"),
        pytest.param(1, 2, None, 1, id="a basic group's pods go as they fit"),
    ],
)
def test_policies(version, room, size, minimum, bound):
    result = plan(nodes(room), native("g", size, minimum, spec={"version": version}))
    assert (len(result.bindings), result.notes) == (bound, [])


@pytest.mark.parametrize(
    ("cluster", "group", "placed"),
    [
        (RACKS, native("g", 2, 2, spec=ONE_RACK), ["n2", "n3"]),
        (RACKS, native("g", 3, 3, spec=ONE_RACK), []),
        (RACKS, native("g", 2, 2, spec=ONE_RACK, on=["n0"]), []),
        (RACKS, native("g", 4, None, spec=ONE_RACK, on=["n2"]), ["n3"]),
        (nodes(2), native("g", 2, 2, spec=ONE_RACK), []),
        ([RACKS[0], node("bare", gpus=16)], native("g", 2, 2, spec=ONE_RACK), []),
        ([RACKS[0], node("bare")], native("g", 1, 1, spec=ONE_RACK), ["n0"]),
    ],
)
def test_all_pods_go_to_one_value_of_the_topology_label(cluster, group, placed):
    assert sorted(nodes_of(plan(cluster, group)).values()) == placed


@pytest.mark.parametrize(
    ("spec", "victims"),
    [
        ({}, 1),
        ({"disruptionMode": {"single": {}}}, 1),
        ({"disruptionMode": {"all": {}}}, 3),
        ({"disruptionMode": "Pod", "version": "v1alpha2"}, 1),
        ({"disruptionMode": "PodGroup", "version": "v1alpha2"}, 3),
        ({"priorityClassName": "high"}, 0),
        ({"priority": 100}, 0),
    ],
)
def test_preemption_follows_the_disruption_mode_and_the_groups_priority(spec, victims):
    running = native("g", 3, 2, on=["n0", "n1", "n2"], spec=spec)
    result = plan(nodes(3), HIGH, running, pod("urgent", gpus=8, priorityClassName="high"))
    assert len(evicted(result)) == victims


@pytest.mark.parametrize(("policy", "victims"), [("PreemptLowerPriority", ["low"]), ("Never", [])])
def test_a_group_may_refuse_to_preempt(policy, victims):
    group = native("g", 1, 1, spec={"priorityClassName": "high", "preemptionPolicy": policy})
    assert evicted(plan(nodes(1), HIGH, pod("low", gpus=8, on="n0"), group)) == victims


@pytest.mark.parametrize(
    "field",
    [
        {"parentCompositePodGroupName": "parent"},
        {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}]},
        {"fromALaterRelease": {}},
    ],
)
def test_what_is_not_supported_is_refused_by_name(field):
    (waiting,) = plan(nodes(1), native("g", 1, 1, spec=field)).pending
    assert waiting.reason == "Unsupported"
    assert f"spec.{next(iter(field))} is not supported" in waiting.message


def test_a_pod_waits_for_its_group():
    assert reasons_of(plan(nodes(1), native("g", 1, 1)[1:])) == {"g-0": "GroupMissing"}


@pytest.mark.parametrize(
    ("minimum", "spec", "field"),
    [
        (0, {}, "minCount"),
        (1, {"schedulingPolicy": {}}, "spec.schedulingPolicy"),
        (None, {"disruptionMode": {"all": {}}}, "spec.disruptionMode"),
        (1, {"schedulingConstraints": {"topology": [{"key": "a"}, {"key": "b"}]}}, "topology"),
    ],
)
def test_a_bad_group_names_its_field(minimum, spec, field):
    with pytest.raises(InvalidError, match=field):
        plan(nodes(1), native("g", 1, minimum, spec=spec))


def job(scheduling, **template):
    pods = {"spec": pod("", gpus=8)["spec"]} | template
    spec = {"parallelism": 3, "completions": 3, "scheduling": scheduling, "template": pods}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec}


def gang(**fields):
    return {"schedulingPolicy": {"gang": fields}}


@pytest.mark.parametrize("mode", ["Indexed", "NonIndexed"])
@pytest.mark.parametrize(
    ("cluster", "scheduling", "bound"),
    [
        (nodes(2), gang(minCount=3), 0),
        (nodes(2), gang(), 0),
        (nodes(3), gang(), 3),
        (nodes(2), gang(minCount=2), 2),
        (nodes(1), {}, 1),
        (RACKS, gang() | ONE_RACK, 0),
        (RACKS, gang(minCount=2) | ONE_RACK, 2),
        (nodes(3), gang() | {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}]}, 0),
        pytest.param([nodes(2), native("j", 0, 1)], gang(), 0, id="another group has its name"),
    ],
)
def test_a_jobs_scheduling_becomes_its_group(mode, cluster, scheduling, bound):
    manifest = job(scheduling)
    manifest["spec"]["completionMode"] = mode
    result = plan(cluster, manifest)
    assert (len(result.bindings), len(result.pending)) == (bound, 3 - bound)


def test_a_job_keeps_the_group_that_it_has():
    (group,) = native("made", 0, 2)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "controller": True}
    group["metadata"]["ownerReferences"] = [owner]
    assert len(plan(nodes(2), group, job(gang())).bindings) == 2


def test_a_jobs_minimum_may_not_exceed_its_parallelism():
    with pytest.raises(InvalidError, match=r"Job .*minCount: 4 is more than"):
        plan(nodes(4), job(gang(minCount=4)))


@pytest.mark.parametrize(("of_group", "bound"), [(None, 1), ("default", 2)])
def test_a_group_that_names_no_queue_takes_that_of_its_pods(of_group, bound):
    group, *pods = native("g", 2, None, queue="small", spec={"priorityClassName": "high"})
    if of_group:
        group["metadata"]["annotations"] = {"scheduling.volcano.sh/queue-name": of_group}
    small = queue("small", capability={GPU: "8"})
    assert len(plan(nodes(2), HIGH, small, group, pods).bindings) == bound
