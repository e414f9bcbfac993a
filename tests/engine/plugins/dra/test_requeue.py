"""A parked pod is tried again only for a change that concerns it."""

import pytest

from gangline.engine.plugins.dra.plugin import DraPlugin
from tests.support.build import gang, node, pod
from tests.support.dra import allocated, ask, claim, device, device_class, device_slice, using
from tests.support.scene import BY_AGE, Scene

NIC = "nic.example.com"
HELD = allocated(claim("held"), "n0", "gpu-0")
HELD_NIC = allocated(claim("held-nic", ask(of="nic")), "n0", "gpu-0", driver=NIC)
SPARE = device_slice("n0", [device("spare")], pool="spare", of=2)
TAINT = {"key": "sick", "effect": "NoSchedule"}
RULE = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceTaintRule",
    "metadata": {"name": "rule"},
    "spec": {"deviceSelector": {"pool": "sick"}, "taint": TAINT},
}


def labelled(manifest):
    meta = manifest["metadata"] | {"labels": {"a": "b"}, "resourceVersion": "7"}
    return manifest | {"metadata": meta}


def parked():
    """One pod for each thing that can be waited for."""
    return Scene(
        node("n0", gpus=0),
        device_class(),
        device_class("nic", f"device.driver == '{NIC}'"),
        device_slice("n0", 1),
        device_slice("n0", 2, driver=NIC),
        [SPARE, device_slice("n0", 1, pool="sick"), RULE, HELD, HELD_NIC, claim("unrelated")],
        pod("claimless", **using("absent")),
        [claim("tpu", ask(of="tpu")), pod("classless", **using("tpu"))],
        [claim("gpu"), pod("deviceless", **using("gpu"))],
        [claim("team"), gang("sharers", 2, **using("team"))],
        pod("unbacked", resources={"example.com/fpga": "1"}),
        pod("huge", cpu=1000),
        policy=BY_AGE,  # or a change to the size of so small a cluster would put all in line anew
    ).run()


def tried(scene):
    decisions = iter(lambda: scene.engine.decide(scene.now), None)
    return sorted(decision.job.name.partition("/")[2] for decision in decisions)


BOTH = ["deviceless", "sharers"]
CHANGES = {
    "an awaited claim appears": ([claim("absent")], [], ["claimless"]),
    "an own claim is allocated": ([allocated(claim("gpu"), "n0", "x")], [], ["deviceless"]),
    "an own claim is deleted": ([], [claim("gpu")], ["deviceless"]),
    "an own claim changes only in metadata": ([labelled(claim("gpu"))], [], []),
    "a shared claim is allocated": ([allocated(claim("team"), "n0", "x")], [], ["sharers"]),
    "another pod starts": ([pod("other", cpu=1)], [], ["other"]),
    "an unrelated claim appears": ([claim("new")], [], []),
    "an unrelated claim is deleted": ([], [claim("unrelated")], []),
    "an unrelated claim is allocated": (
        [allocated(claim("unrelated"), "n0", "gpu-1", driver=NIC)],
        [],
        [],
    ),
    "an allocated claim changes only in metadata": ([labelled(HELD)], [], []),
    "a claim loses its device": ([claim("held")], [], BOTH),
    "an allocated claim is deleted": ([], [HELD], BOTH),
    "a device of another class is freed": ([], [HELD_NIC], []),
    "an awaited class appears": ([device_class("tpu")], [], ["classless"]),
    "an own class changes": ([device_class("gpu", "true")], [], BOTH),
    "an own class is deleted": ([], [device_class()], BOTH),
    "a class changes only in metadata": ([labelled(device_class())], [], []),
    "an unrelated class appears": ([device_class("other")], [], []),
    "a class takes on a resource": (
        [device_class("fpga", extendedResourceName="example.com/fpga")],
        [],
        ["unbacked"],
    ),
    "a slice grows": ([device_slice("n0", 2)], [], BOTH),
    "a slice completes a pool": (
        [device_slice("n0", [], pool="spare", name="rest", of=2)],
        [],
        BOTH,
    ),
    "a slice is deleted": ([], [SPARE], BOTH),
    "a slice changes only in metadata": ([labelled(SPARE)], [], []),
    "a slice of another class grows": ([device_slice("n0", 3, driver=NIC)], [], []),
    "a taint rule is deleted": ([], [RULE], BOTH),
}


@pytest.mark.parametrize(("applied", "deleted", "woken"), CHANGES.values(), ids=CHANGES)
def test_who_wakes_when(applied, deleted, woken):
    scene = parked()
    assert not scene.bound
    assert tried(scene.apply(applied).delete(deleted)) == woken


def test_a_gang_too_large_for_the_devices_starts_when_more_come():
    members = gang("g", 2)
    for i, member in enumerate(members[1:]):
        member["spec"] |= using(f"c{i}")
    scene = Scene(node("n0"), device_class(), device_slice("n0", 1), members)
    assert scene.apply(claim("c0"), claim("c1")).run().why("g-0").startswith("NeverFits")
    assert len(scene.apply(device_slice("n0", 2)).run().bound) == 2


@pytest.mark.parametrize("order", [1, -1], ids=["slice last", "node last"])
def test_an_extended_resource_is_met_when_a_node_and_its_slice_have_come(order):
    backing = device_class(extendedResourceName="example.com/gpu")
    scene = Scene(node("old"), backing, pod("p", resources={"example.com/gpu": "1"})).run()
    first, last = [node("n0"), device_slice("n0")][::order]
    assert not scene.apply(first).run().bound
    assert scene.apply(last).run().bound == {"p": "n0"}


def test_a_network_device_that_was_never_written_wakes_those_who_wait_on_other_nodes():
    network = device_slice(None, 1, pool="net", allNodes=True)
    scene = Scene(
        node("small", cpu=1), node("big"), device_class(), network, claim("a"), claim("b")
    )
    scene.apply(pod("a", nodeSelector={"kubernetes.io/hostname": "small"}, **using("a")))
    scene.apply(pod("b", cpu=2, **using("b")))
    assert tried(scene) == ["a", "b"]
    assert scene.delete_pods("a").run().bound == {"b": "big"}


def test_no_node_is_searched_for_a_thousand_pods_whose_claims_are_missing(monkeypatch):
    searched = []
    check = DraPlugin.check
    monkeypatch.setattr(
        DraPlugin, "check", lambda p, c, e: searched.append(e.pod.name) or check(p, c, e)
    )
    pods = [pod(f"p{i}", **using(f"c{i}")) for i in range(1000)]
    scene = Scene(node("n0"), device_class(), device_slice("n0"), pods).run()
    for i in range(1000):
        other = claim("unrelated")
        assert not tried(scene.apply(allocated(other, "n0", "gpu-0") if i % 2 else other))
    assert tried(scene.apply(claim("c7", ask(of="late")))) == ["p7"]
    assert not searched
    assert list(scene.apply(device_class("late")).run().bound) == searched == ["p7"]
