import pytest

from gangline.formats.kinds import POD, REPLICA_SET, VOLCANO_GROUP
from tests.controllers.driver import Driver
from tests.support.build import GPU, pod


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
