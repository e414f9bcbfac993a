"""Kubernetes' own PodGroup, through `plan`."""

import pytest

from gangline.model.errors import InvalidError
from tests.support.build import native, node, nodes, pod, priority_class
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
