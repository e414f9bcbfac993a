"""Claims get bound by the real volume controller, and by a stand-in for a provisioner."""

import pytest

from tests.support.build import nodes, pod
from tests.support.storage import (
    DRIVER,
    SELECTED_NODE,
    claim,
    ephemeral,
    members,
    storage_class,
    user,
    volume,
)

CLAIMS, VOLUMES = "persistentvolumeclaims", "persistentvolumes"


@pytest.fixture
def storage(cluster, scheduler):
    cluster.start_controller_manager()
    cluster.create(nodes(3), storage_class("local"), storage_class("fast", driver=DRIVER))
    scheduler()
    return cluster


def selected(cluster, name):
    found = cluster.get(CLAIMS, name)
    return found and found["metadata"].get("annotations", {}).get(SELECTED_NODE)


def provision(cluster, name, *, anywhere=False):
    """Make the volume that a claim asks for, once it has a node. Returns that node."""
    node = cluster.wait_until(lambda: selected(cluster, name))
    asked = cluster.get(CLAIMS, name)
    reference = {field: asked["metadata"][field] for field in ("namespace", "name", "uid")}
    (mode,) = asked["spec"]["accessModes"]
    on = None if anywhere else node
    cluster.create(volume(f"pv-{name}", "fast", on=on, mode=mode, claimRef=reference))
    return node


def test_the_node_replaces_the_old_reason_while_the_volume_is_made(storage):
    def said():
        status = storage.get("pods", "p")["status"]
        return status.get("nominatedNodeName"), [c["reason"] for c in status.get("conditions", ())]

    storage.create(claim("c", "fast"), user("p", "c", gpus=16))
    storage.wait_until(lambda: said() == (None, ["Unschedulable"]))
    storage.create(nodes(1, "new", gpus=16))
    storage.wait_until(lambda: said() == ("new0", ["PreparingToBind"]))
    provision(storage, "c")
    assert storage.wait_bound(1) == {"p": "new0"}


def wait_claim(cluster, name):
    cluster.wait_until(lambda: cluster.get(CLAIMS, name)["status"]["phase"] == "Bound")


def test_static_shared_and_ephemeral_claims_are_bound_before_their_pods(storage):
    storage.create(claim("a", "local"), claim("b", "local"), members("aab"))
    storage.create(volume("v1", "local", on="n1"), volume("v2", "local", on="n2"))
    placed = storage.wait_bound(3)
    assert placed["g-0"] == placed["g-1"] != placed["g-2"]
    for name, member in (("a", "g-0"), ("b", "g-2")):
        held = storage.get(VOLUMES, storage.get(CLAIMS, name)["spec"]["volumeName"])
        assert held["metadata"]["name"] == placed[member].replace("n", "v")
        assert held["metadata"]["annotations"] == {"pv.kubernetes.io/bound-by-controller": "yes"}

    storage.create(pod("p", volumes=[ephemeral("scratch", "fast")]))
    assert provision(storage, "p-scratch") == storage.wait_bound(4)["p"]

    storage.create(claim("data", "fast", mode="ReadWriteMany"))
    storage.create(user("reader", "data"))
    provision(storage, "data", anywhere=True)
    assert "reader" in storage.wait_bound(5)


def test_a_gang_waits_for_every_volume_and_gives_its_room_back_when_one_fails(storage):
    storage.create([claim(name, "fast") for name in "abc"], members("abc", gpus=8))
    first = provision(storage, "a")
    wait_claim(storage, "a")
    storage.wait_until(lambda: selected(storage, "b") and selected(storage, "c"))
    storage.create(pod("next", gpus=8), pod("marker"))
    assert list(storage.wait_bound(1)) == ["marker"]

    # This is how a provisioner says that it cannot serve the node.
    storage.patch(CLAIMS, "b", {"metadata": {"annotations": {SELECTED_NODE: None}}})
    assert sorted(storage.wait_bound(2)) == ["marker", "next"]
    assert not selected(storage, "c")

    storage.delete("pods", "next")
    wanted = {"g-0": first, "g-1": provision(storage, "b"), "g-2": provision(storage, "c")}
    assert wanted.items() <= storage.wait_bound(4).items()
