import pytest

from gangline.formats.kinds import (
    BATCH_JOB,
    POD,
    REPLICA_SET,
    STATEFUL_SET,
    VOLCANO_GROUP,
    WORKFLOW,
)
from tests.controllers.driver import Driver
from tests.support import workloads as w
from tests.support.build import GPU, pod, queue


def replica_set(minimum):
    annotations = {"scheduling.volcano.sh/group-min-member": minimum, "volcano.sh/x": "y", "z": "z"}
    meta = {"name": "web", "uid": "rs", "annotations": annotations}
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": meta}


def replica(name, **options):
    manifest = pod(name, gpus=1, **options)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "rs"}
    manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    return manifest


def groups_of(driver):
    metas = (each["metadata"] for each in driver.all(POD).values())
    return [meta.get("annotations", {}).get("scheduling.k8s.io/group-name") for meta in metas]


@pytest.mark.parametrize(("stated", "minimum"), [("3", 3), ("-1", 1), ("many", 1)])
def test_the_pods_of_one_owner_share_a_group_until_it_scales_to_zero(stated, minimum):
    driver = Driver(replica_set(stated), replica("a", queue="q"), replica("b", queue="q"))
    assert groups_of(driver) == ["podgroup-rs"] * 2
    group = driver.get(VOLCANO_GROUP, "podgroup-rs")
    assert (group["spec"]["minMember"], group["spec"]["queue"]) == (minimum, "q")
    assert group["spec"]["minResources"][GPU] == str(minimum)
    assert group["metadata"]["annotations"] == {"volcano.sh/x": "y"}
    driver.assert_settled()
    driver.edit(REPLICA_SET, "web", spec={"replicas": 0})
    assert not driver.all(VOLCANO_GROUP)
    driver.edit(REPLICA_SET, "web", spec={"replicas": 2})
    assert driver.get(VOLCANO_GROUP, "podgroup-rs")


def test_a_pod_seen_before_its_owner_waits_for_it():
    driver = Driver()
    driver.muted = {REPLICA_SET}
    driver.add(replica_set("2"), replica("a"))
    assert not driver.all(VOLCANO_GROUP)
    driver.muted = set()
    driver.settle()
    assert driver.get(VOLCANO_GROUP, "podgroup-rs")["spec"]["minMember"] == 2


def test_a_bare_pod_owns_its_group_and_gives_it_its_topology():
    driver = Driver(pod("a", annotations={"volcano.sh/network-topology-highest-tier": "2"}))
    (group,) = driver.all(VOLCANO_GROUP).values()
    assert group["metadata"]["ownerReferences"][0]["name"] == "a"
    assert group["spec"]["networkTopology"] == {"mode": "hard", "highestTierAllowed": 2}


def test_pods_of_other_schedulers_or_with_a_group_are_left_alone():
    labelled = pod("c", labels={"scheduling.x-k8s.io/pod-group": "g"})
    assert Driver(pod("a", schedulerName="other"), pod("b", group="g"), labelled).requests == []


def test_the_pods_of_operators_workloads_and_of_workflows_are_left_to_the_scheduler():
    step = w.owned(pod("step"), w.workload(WORKFLOW, "flow"))
    members = w.jobset_pods(w.jobset("a", w.replicated("w", 1)), "w")
    assert Driver(step, *members, *w.pytorch_pods(w.pytorch_job("b", 1))).requests == []


def test_during_a_rolling_update_a_group_needs_only_its_replica_sets_pods():
    owner = replica_set("4") | {"spec": {"replicas": 2}}
    owner["metadata"]["annotations"]["deployment.kubernetes.io/desired-replicas"] = "4"
    driver = Driver(owner, replica("a"))
    for replicas in (2, 4):
        driver.edit(REPLICA_SET, "web", spec={"replicas": replicas})
        spec = driver.get(VOLCANO_GROUP, "podgroup-rs")["spec"]
        assert (spec["minMember"], spec["minResources"][GPU]) == (replicas, str(replicas))
    driver.assert_settled()


def test_a_stateful_sets_group_follows_its_template():
    owner = w.workload(STATEFUL_SET, "nb")
    driver = Driver(owner, w.owned(pod("old", gpus=1, queue="a", priorityClassName="high"), owner))
    driver.add(w.owned(pod("new", cpu=1, queue="b"), owner))
    (spec,) = (each["spec"] for each in driver.all(VOLCANO_GROUP).values())
    assert (spec["queue"], spec.get("priorityClassName"), spec["minResources"].get(GPU)) == (
        "b",
        None,
        None,
    )
    driver.assert_settled()


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({"annotations": {"scheduling.volcano.sh/queue-name": "other"}}, "other"),
        ({"labels": {"kueue.x-k8s.io/queue-name": "q"}}, "q"),
        ({"labels": {"kueue.x-k8s.io/queue-name": "other"}}, None),
    ],
)
def test_a_group_takes_its_owners_queue(marks, expected):
    owner = w.workload(BATCH_JOB, "j", **marks)
    (group,) = Driver(queue("q"), owner, w.owned(pod("a"), owner)).all(VOLCANO_GROUP).values()
    assert group["spec"].get("queue") == expected


@pytest.mark.parametrize("where", ["annotations", "labels"])
def test_a_group_takes_its_owners_run_time_and_the_like(where):
    stated = {"gangline.io/run-time": "3d", "gangline.io/movable": "true"}
    owner = w.workload(BATCH_JOB, "j", **{where: stated})
    (group,) = Driver(owner, w.owned(pod("a"), owner)).all(VOLCANO_GROUP).values()
    assert group["metadata"]["annotations"] == stated
