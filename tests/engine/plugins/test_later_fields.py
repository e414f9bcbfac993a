"""Fields of pods, nodes and volumes that came after Kubernetes 1.34."""

import pytest

from tests.support.build import container, node, pod
from tests.support.scene import Scene, nodes_of, plan
from tests.support.storage import (
    DRIVER,
    bound,
    claim,
    csi_node,
    metered_driver,
    storage_class,
    user,
)

RESTARTS = [{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [88]}}]


def declaring(name, *features):
    made = node(name)
    made["status"]["declaredFeatures"] = list(features)
    return made


@pytest.mark.parametrize(
    ("feature", "spec"),
    [
        (
            "RestartAllContainersOnContainerExits",
            {"containers": [container(restartPolicyRules=RESTARTS)]},
        ),
        (
            "RestartAllContainersOnContainerExits",
            {"initContainers": [container("i", restartPolicyRules=RESTARTS)]},
        ),
        ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}),
        (
            "VolumeBindMountOptions",
            {"containers": [container(volumeMounts=[{"bindMountOptions": ["noexec"]}])]},
        ),
    ],
)
def test_a_pod_waits_for_a_node_that_declares_what_it_needs(feature, spec):
    scene = Scene(
        node("a"), declaring("b", "Other"), pod("p", **spec), pod("plain", hostNetwork=True)
    )
    assert f"2 nodes not declaring {feature}" in scene.run().why("p")
    assert scene.apply(declaring("b", feature)).run(1).bound == {"p": "b", "plain": "a"}


def memory(size):
    return {"memory": f"{size}Gi"}


def sizes(in_force, granted):
    return {"resources": {"requests": memory(in_force)}, "allocatedResources": memory(granted)}


def costs(**entry):
    return {"nodeAllocatableResourceClaimStatuses": [{"containers": ["a", "b"], **entry}]}


INFEASIBLE = {
    "conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]
}
OF_CONTAINER = {"containerStatuses": [{"name": "main", **sizes(1, 1)}]}


@pytest.mark.parametrize(
    ("spec", "status", "taken"),
    [
        ({"resources": {"requests": memory(2)}}, sizes(14, 2), 14),
        ({"resources": {"requests": memory(2)}}, sizes(2, 9), 9),
        ({"resources": {"requests": memory(9)}, "overhead": memory(1)}, sizes(2, 2), 10),
        ({"resources": {"requests": memory(90)}}, sizes(4, 4) | INFEASIBLE, 4),
        ({}, sizes(5, 6), 6),
        ({}, OF_CONTAINER | {"resize": "Infeasible"}, 1),
        ({}, costs(resources=memory(3)), 5),
        ({}, costs(mapping=[{"name": "memory", "quantity": "4Gi"}]), 6),
        ({}, costs(overhead=[{"name": "memory", "perPod": "1Gi", "perContainer": "2Gi"}]), 7),
        ({"resources": {"requests": memory(8)}}, costs(resources=memory(3)), 8),
    ],
)
def test_a_running_pod_takes_what_its_status_says(spec, status, taken):
    running = pod("r", memory="2Gi", on="n") | {"status": {"phase": "Running"} | status}
    running["spec"] |= spec
    for wanted, placed in ((16 - taken, {"p": "n"}), (17 - taken, {})):
        result = plan(node("n", memory="16Gi"), running, pod("p", memory=f"{wanted}Gi"))
        assert nodes_of(result) == placed


@pytest.mark.parametrize(
    ("operator", "value", "fits"),
    [
        ("Gt", "11", True),
        ("Gt", "10", False),
        ("Lt", "-9", True),
        ("Lt", "10", False),
        ("Gt", "011", False),
        ("Gt", "9" * 19, False),
        ("Gt", "high", False),
    ],
)
def test_a_toleration_compares_only_plain_integers(operator, value, fits):
    tainted = node("n", taints=[{"key": "sla", "value": value, "effect": "NoSchedule"}])
    wanted = pod("p", tolerations=[{"key": "sla", "operator": operator, "value": "10"}])
    assert bool(Scene(tainted, wanted).run().bound) == fits


@pytest.mark.parametrize("storage", [bound("c"), claim("c", "fast")], ids=["bound", "unbound"])
@pytest.mark.parametrize(
    "remedy", [csi_node("b"), metered_driver() | {"spec": {}}], ids=["installed", "waived"]
)
def test_a_driver_can_keep_pods_off_the_nodes_that_lack_it(storage, remedy):
    driver = metered_driver() | {"spec": {"preventPodSchedulingIfMissing": True}}
    cluster = (
        node("a"),
        node("b"),
        csi_node("a", driver="other"),
        storage_class("fast", driver=DRIVER),
    )
    scene = Scene(cluster, driver, storage, user("p", "c")).run()
    assert f"2 nodes without the CSI driver {DRIVER}" in scene.why("p")
    assert scene.apply(remedy).run(1).bound == {"p": "b" if remedy["kind"] == "CSINode" else "a"}


def test_a_volumes_new_node_affinity_counts():
    scene = Scene(node("a"), bound("c", on="gone"), user("p", "c")).run()
    assert not scene.bound
    assert scene.apply(bound("c", on="a")).run(1).bound == {"p": "a"}
