"""Claims on a real API server, with the real claim controller."""

import pytest
import yaml

from gangline.sandbox.control_plane import DRA_GATES
from tests.support.build import container, gang, group, nodes, pod, priority_class
from tests.support.dra import (
    DRIVER,
    allocated,
    claim,
    device,
    device_class,
    device_slice,
    template,
    using,
)
from tests.support.upstream import UPSTREAM, needs_upstream

BACKED = "example.com/gpu"


def machines(count=1, devices=8):
    slices = [device_slice(f"n{i}", devices) for i in range(count)]
    return [nodes(count, gpus=0), slices, device_class(extendedResourceName=BACKED)]


def status(cluster, name):
    return cluster.get("ResourceClaim", name)["status"]


def holdings(cluster):
    """The devices of each allocated claim."""
    return {
        each["metadata"]["name"]: [(r["pool"], r["device"]) for r in found["devices"]["results"]]
        for each in cluster.list("ResourceClaim")
        if (found := each["status"].get("allocation"))
    }


def why(cluster, name):
    conditions = cluster.get("Pod", name)["status"].get("conditions", [])
    return " ".join(each.get("message", "") for each in conditions)


def test_a_burst_gives_each_device_once_and_the_claim_controller_frees_them(cluster, scheduler):
    cluster.start_controller_manager()
    scheduler()
    cluster.create(machines(3), template("one"))
    cluster.create([pod(f"p{i}", **using(templates=["one"])) for i in range(30)])
    first = cluster.wait_bound(24)
    held = holdings(cluster)
    assert len({each for (each,) in held.values()}) == len(held) == 24
    assert all(pool == first[name.partition("-")[0]] for name, [(pool, _)] in held.items())

    ended = sorted(first)[:6]
    for name in ended[:3]:
        cluster.delete("Pod", name)
    for name in ended[3:]:
        cluster.patch("Pod", name, {"status": {"phase": "Succeeded"}}, subresource="status")
    cluster.wait_bound(27)
    held = holdings(cluster)
    assert len({each for (each,) in held.values()}) == len(held) == 24
    assert not {name.partition("-")[0] for name in held}.intersection(ended)


def test_a_gang_shares_one_allocation_and_preemption_frees_it(cluster, scheduler):
    cluster.start_controller_manager()
    cluster.create(machines(devices=1), claim("shared"), gang("low", 2, **using("shared")))
    running = scheduler()
    assert cluster.wait_bound(2) == {"low-0": "n0", "low-1": "n0"}
    assert [each["name"] for each in status(cluster, "shared")["reservedFor"]] == ["low-0", "low-1"]
    assert "cannot bind" not in running.log()

    cluster.create(priority_class("high", 10), claim("own"))
    cluster.create(pod("high", priorityClassName="high", **using("own")))
    for name in ("low-0", "low-1"):
        cluster.wait_until(lambda n=name: "deletionTimestamp" in cluster.get("Pod", n)["metadata"])
    assert holdings(cluster) == {"shared": [("n0", "gpu-0")]}
    for name in ("low-0", "low-1"):
        cluster.delete("Pod", name)
    assert cluster.wait_bound(1) == {"high": "n0"}
    assert holdings(cluster) == {"own": [("n0", "gpu-0")]}


def test_a_waiting_pod_gives_back_what_a_crash_left_it(cluster, scheduler):
    members = [pod(name, group="g", **using(name)) for name in "ab"]
    created = cluster.create(machines(devices=1), group("g", 2), claim("b"), members)
    left = allocated(claim("a"), "n0", "gpu-0", pods=[("a", created[-2]["metadata"]["uid"])])
    cluster.create(left, claim("c"), pod("c", **using("c")))
    cluster.patch("ResourceClaim", "a", {"status": left["status"]}, subresource="status")
    scheduler()
    assert cluster.wait_bound(1) == {"c": "n0"}
    assert holdings(cluster) == {"c": [("n0", "gpu-0")]}
    assert status(cluster, "a") == {}


def test_extended_resources_get_a_claim_in_the_form_that_the_kubelet_reads(cluster, scheduler):
    first = container("first", resources={BACKED: "1"})
    user = pod("p", cpu=1, resources={BACKED: "2"}, initContainers=[first])
    user["spec"]["containers"].append(container("second", resources={BACKED: "1"}))
    cluster.create(machines(devices=3), user)
    scheduler()
    cluster.wait_bound(1)
    noted = cluster.get("Pod", "p")["status"]["extendedResourceClaimStatus"]
    assert {each["containerName"]: each["requestName"] for each in noted["requestMappings"]} == {
        "first": "container-1-request-1",
        "main": "container-1-request-1",
        "second": "container-2-request-0",
    }
    made = cluster.get("ResourceClaim", noted["resourceClaimName"])
    assert made["metadata"]["annotations"] == {
        "resource.kubernetes.io/extended-resource-claim": "true"
    }
    assert [
        each["request"][:11] for each in made["status"]["allocation"]["devices"]["results"]
    ] == [
        "container-1",
        "container-1",
        "container-2",
    ]
    cluster.create(claim("c"), pod("late", **using("c")))
    cluster.wait_until(lambda: "without 1 device of class gpu free" in why(cluster, "late"))


def test_a_finished_pod_gives_back_the_devices_of_its_extended_resources(cluster, scheduler):
    def finish(name, phase):
        cluster.patch("Pod", name, {"status": {"phase": phase}}, subresource="status")

    def users():
        return [name.partition("-")[0] for name in holdings(cluster)]

    cluster.create(machines(devices=1), [pod(name, resources={BACKED: "1"}) for name in "abc"])
    leader = scheduler()
    cluster.wait_bound(1)
    finish("a", "Succeeded")
    cluster.wait_until(lambda: cluster.get("Pod", "b")["spec"].get("nodeName"))
    assert users() == ["b"]
    leader.kill()
    finish("b", "Failed")
    scheduler()
    cluster.wait_until(lambda: users() == ["c"])


def test_a_second_allocator_is_reported(cluster, scheduler):
    cluster.create(machines(), claim("ours"), claim("theirs"), pod("p", **using("ours")))
    scheduler()
    cluster.wait_bound(1)
    twice = allocated(claim("theirs"), "n0", "gpu-0")["status"]
    cluster.patch("ResourceClaim", "theirs", {"status": twice}, subresource="status")
    (event,) = cluster.wait_until(lambda: cluster.list("Event", fields="reason=SecondAllocator"))
    assert f"{DRIVER}/n0" in event["message"]


def test_a_taint_rule_keeps_a_device_back_until_it_goes(cluster, scheduler):
    spec = {"deviceSelector": {"pool": "n0"}, "taint": {"key": "sick", "effect": "NoSchedule"}}
    rule = {"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "spec": spec}
    cluster.create(
        machines(), rule | {"metadata": {"name": "r"}}, claim("c"), pod("p", **using("c"))
    )
    scheduler()
    cluster.wait_until(lambda: "untainted" in why(cluster, "p"))
    cluster.delete("DeviceTaintRule", "r")
    cluster.wait_bound(1)


def report(cluster, name, condition):
    (result,) = cluster.wait_until(lambda: status(cluster, name).get("allocation"))["devices"][
        "results"
    ]
    true = {"type": condition, "status": "True", "reason": "Test", "message": ""}
    true["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    entry = {key: result[key] for key in ("driver", "pool", "device")} | {"conditions": [true]}
    cluster.patch("ResourceClaim", name, {"status": {"devices": [entry]}}, subresource="status")


@pytest.fixture
def gated(private_cluster):
    return private_cluster(gates=DRA_GATES | {"DRADeviceBindingConditions": True})


def test_a_gang_binds_only_when_all_its_devices_are_ready(gated, scheduler):
    conditions = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    slow = [device(f"d{i}", **conditions) for i in range(2)]
    members = [[claim(name), pod(name, group="g", **using(name))] for name in "ab"]
    gated.create(machines(devices=slow), group("g", 2), members)
    running = scheduler(on=gated)
    report(gated, "a", "Attached")
    report(gated, "b", "Broken")
    gated.wait_until(lambda: "report Broken" in running.log())
    # Both were given back, so both have to be reported again.
    assert not any(status(gated, name).get("devices") for name in "ab")
    assert not gated.bound()
    report(gated, "a", "Attached")
    report(gated, "b", "Attached")
    gated.wait_bound(2)


def example_hardware():
    """One node with all that the examples ask for."""
    nvidia, size = "gpu.nvidia.com", {"memory": "80Gi", "compute": 100}
    plain = [device(f"gpu-{i}", {"model": "LATEST-GPU-MODEL"}, capacity=size) for i in range(12)]
    shared = device("shared", {"model": "OLD"}, capacity=size, allowMultipleAllocations=True)
    whole = [
        device(f"gpu-{i}", {"type": "gpu", "productName": "NVIDIA A100", "index": index})
        for i, index in enumerate([1, 3, 5, 7, 0, 2, 4, 6] + [0] * 4)
    ]
    profiles = ["1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb", "1g.12gb"]
    migs = [
        device(f"mig-{gpu}-{i}", {"type": "mig", "profile": profile, "parentUUID": f"GPU-{gpu}"})
        for i, profile in enumerate(profiles)
        for gpu in range(4)
    ]
    of_type = f"device.driver == '{nvidia}' && device.attributes['{nvidia}'].type == "
    return [
        nodes(1, gpus=0),
        device_slice("n0", [*plain, shared, shared | {"name": "shared-too"}]),
        device_slice("n0", whole + migs, driver=nvidia),
        device_class(DRIVER),
        device_class(nvidia, of_type + "'gpu'"),
        device_class("mig.nvidia.com", of_type + "'mig'"),
    ]


@needs_upstream
def test_every_upstream_example_is_allocated(cluster, scheduler):
    cluster.start_controller_manager()
    scheduler("--scheduler-name", "default-scheduler")
    cluster.create(example_hardware())
    paths, expected = sorted((UPSTREAM / "examples" / "dra").glob("*.yaml")), 0
    assert paths
    for path in paths:
        manifests = [each for each in yaml.safe_load_all(path.read_text()) if each]
        cluster.create(manifests)
        expected += sum(
            each.get("spec", {}).get("replicas", each["kind"] == "Pod") for each in manifests
        )

        def all_bound(expected=expected, path=path):
            pods = cluster.list("Pod")
            waiting = [each["status"] for each in pods if "nodeName" not in each["spec"]]
            assert (len(pods), waiting) == (expected, []), path.name
            return True

        cluster.wait_until(all_bound)
    assert all(each["status"].get("reservedFor") for each in cluster.list("ResourceClaim"))
