"""Claims together with gangs, quota, topology and preemption."""

import pytest
import yaml

from gangline.sandbox.cluster import dra_nodes
from tests.support.build import (
    container,
    gang,
    group,
    hypernode,
    node,
    nodes,
    pod,
    priority_class,
    queue,
)
from tests.support.dra import (
    DRIVER,
    allocated,
    ask,
    attribute,
    claim,
    device,
    device_class,
    device_slice,
    template,
    using,
)
from tests.support.manual import block
from tests.support.scene import PASSED, Scene, evicted, nodes_of, plan, reasons_of

INDEX = attribute("index")
QUOTA = "deviceclass/gpu"
ONE = using(templates=["one"])
BACKED = "example.com/gpu"


def cluster(count=1, devices=8, **options):
    slices = [device_slice(f"n{i}", devices) for i in range(count)]
    backing = device_class(extendedResourceName=BACKED)
    return [nodes(count, gpus=0, **options), slices, backing, template("one")]


def devices_of(result):
    return {
        binding.pod.partition("/")[2]: [each["id"].partition("/")[2] for each in binding.devices]
        for binding in result.bindings
    }


def message(result):
    return result.pending[0].message


def running(name, *devices, on="n0", request=None, sharers=(), result=None, **options):
    """Bound pods and the claim that they hold, with their names for UIDs."""
    names = [name, *sharers]
    pods = [pod(each, on=on, **using(name), **options) for each in names]
    for each in pods:
        each["metadata"]["uid"] = each["metadata"]["name"]
    wanted = claim(name, request or ask(count=len(devices)))
    consumers = [(each, each) for each in names]
    return [allocated(wanted, on, *devices, pods=consumers, **result or {}), *pods]


def test_no_device_is_given_twice():
    result = plan(cluster(10), [pod(f"p{i}", **ONE) for i in range(100)])
    given = [(binding.node, *binding.devices[0]["id"].split("/")) for binding in result.bindings]
    assert len(set(given)) == len(given) == 80
    assert all((driver, pool) == (DRIVER, on) for on, driver, pool, _ in given)
    assert list(reasons_of(result).values()) == ["InsufficientResources"] * 20
    assert "10 nodes without 1 device of class gpu free" in message(result)


def test_pods_fill_one_node_before_the_next():
    assert set(nodes_of(plan(cluster(3), [pod(f"p{i}", **ONE) for i in range(8)])).values()) == {
        "n0"
    }


def test_a_gang_gets_all_its_devices_or_none():
    result = plan(cluster(2, devices=2), gang("a", 3, **ONE), gang("b", 3, **ONE))
    assert sorted(nodes_of(result)) == ["a-0", "a-1", "a-2"]


def test_a_gang_backtracks_over_the_devices_of_its_pods():
    # Whichever pod goes first, the device that it would take is the wrong one for some other.
    wants = {
        "a": [0, 1],
        "b": [0, 2],
        "c": [0, 3],
        "d": [1, 2],
        "e": [4, 5],
        "f": [4, 6],
        "g": [5, 6],
    }
    wants |= {"h": [3, 7]}
    claims = [claim(name, ask(f"{INDEX} in {indices}")) for name, indices in wants.items()]
    members = [pod(name, group="g", **using(name)) for name in wants]
    given = devices_of(plan(cluster(), claims, group("g", 8), members))
    assert sorted(each for (each,) in given.values()) == [f"n0/gpu-{i}" for i in range(8)]
    assert all(int(given[name][0][-1]) in indices for name, indices in wants.items())


@pytest.mark.parametrize("cpus", [(1, 2), (2, 1)])
def test_a_gang_that_shares_a_claim_goes_where_all_its_pods_fit(cpus):
    machines = [node(f"n{i}", gpus=0, cpu=cpu) for i, cpu in enumerate(cpus)]
    result = plan(cluster(2), machines, claim("c"), gang("g", 2, cpu=1, **using("c")))
    roomy = f"n{cpus.index(2)}"
    assert nodes_of(result) == {"g-0": roomy, "g-1": roomy}
    assert devices_of(result) == {"g-0": [f"{roomy}/gpu-0"], "g-1": [f"{roomy}/gpu-0"]}


def test_a_claim_takes_at_most_256_pods():
    result = plan(cluster(pods=300), claim("c"), [pod(f"p{i}", **using("c")) for i in range(257)])
    assert len(result.bindings) == 256
    assert "has its most users" in message(result)


def test_an_allocated_claim_only_limits_the_nodes():
    held = allocated(claim("c", ask(of="gone")), "n1", "gpu-3")
    assert nodes_of(plan(cluster(3), held, pod("p", **using("c")))) == {"p": "n1"}


def test_devices_on_the_network_are_counted_once():
    network = device_slice(None, 2, pool="net", allNodes=True)
    result = plan(cluster(3, devices=0), network, [pod(f"p{i}", **ONE) for i in range(3)])
    assert devices_of(result) == {"p0": ["net/gpu-0"], "p1": ["net/gpu-1"]}


def test_the_node_with_the_better_alternative_wins():
    best = device_slice("n1", [device("best", {"index": 99}), device("idle", {"index": 99})])
    wanted = claim("c", [ask(f"{INDEX} == 99"), ask()])
    result = plan(cluster(3), best, running("r", "gpu-0"), wanted, pod("p", **using("c")))
    assert devices_of(result) == {"p": ["n1/best"]}


def test_a_gang_finds_the_rack_that_has_its_devices():
    racks = [hypernode("a", 1, nodes=["n0", "n1"]), hypernode("b", 1, nodes=["n2", "n3"])]
    hard = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
    result = plan(
        cluster(4, devices=1), racks, running("r", "gpu-0"), gang("g", 2, spec=hard, **ONE)
    )
    assert sorted(nodes_of(result).values()) == ["n2", "n3"]


def owned(manifest, uid):
    manifest["metadata"]["ownerReferences"] = [{"uid": uid, "controller": True}]
    return manifest


DELETED = claim("c")
DELETED["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
SICK = {"key": "sick", "effect": "NoSchedule"}
WAITS = {
    "no claim": ([], "ResourceClaimNotReady", "claim default/c does not exist"),
    "claim being deleted": ([DELETED], "ResourceClaimNotReady", "is being deleted"),
    "no class": ([claim("c", ask(of="tpu"))], "DeviceClassMissing", "class tpu"),
    "no class for an unused alternative": (
        [claim("c", [ask(), ask(of="tpu")])],
        "DeviceClassMissing",
        "class tpu",
    ),
    "bad field": ([claim("c", ask(count=-1))], "Invalid", "exactly.count"),
    "bad syntax": ([claim("c", ask("1 +"))], "Invalid", "does not compile: Syntax error"),
    "failing selector": ([claim("c", ask(f"{attribute('x')} == 1"))], "Invalid", "n0/gpu-0"),
    "failing on another node only": (
        [device_slice("n1", [device("bare")]), claim("c", ask(f"{INDEX} == 1"))],
        "Invalid",
        "n1/bare",
    ),
    "too many": ([claim("c", ask(count=9))], "NeverFits", "without 9 devices of class gpu"),
    "incomplete pool": (
        [device_slice("n0", of=2), device_slice("n1", of=2), claim("c")],
        "NeverFits",
        "pool gpu.example.com/n0 has 1 of its 2 slices",
    ),
    "tainted": (
        [[device_slice(n, [device("d", taints=[SICK])]) for n in ("n0", "n1")], claim("c")],
        "NeverFits",
        "untainted",
    ),
    "unsupported device": (
        [[device_slice(n, [device("d", onlyFor="us")]) for n in ("n0", "n1")], claim("c")],
        "NeverFits",
        "onlyFor, which is not supported",
    ),
    "constraint": (
        [claim("c", ask(count=2), constraints=[{"matchAttribute": f"{DRIVER}/index"}])],
        "NeverFits",
        "2 nodes without devices of matching gpu.example.com/index",
    ),
}


@pytest.mark.parametrize(("objects", "reason", "words"), WAITS.values(), ids=WAITS)
def test_a_pod_says_why_it_waits_and_others_go_on(objects, reason, words):
    result = plan(cluster(2), objects, pod("p", **using("c")), pod("other", cpu=1))
    assert reasons_of(result) == {"p": reason}
    assert words in message(result)


@pytest.mark.parametrize(
    ("noted", "waits"),
    [
        ({"resourceClaimName": "c"}, "was made for another pod"),
        ({}, None),
        (None, "has not been made from template missing"),
    ],
)
def test_a_claim_from_a_template_is_found_in_the_status(noted, waits):
    statuses = [] if noted is None else [{"name": "c0", **noted}]
    user = pod("p", **using(templates=["missing"])) | {
        "status": {"resourceClaimStatuses": statuses}
    }
    result = plan(cluster(), owned(claim("c"), "another"), user)
    assert waits in message(result) if waits else devices_of(result) == {"p": []}


def test_two_entries_for_one_claim_take_one_device():
    assert devices_of(plan(cluster(), claim("c"), pod("p", **using("c", "c")))) == {
        "p": ["n0/gpu-0"]
    }


# Extended resources


def test_an_extended_resource_comes_from_the_plugin_where_there_is_one_and_else_from_the_class():
    plugged = node("plugged", gpus=0, resources={BACKED: "2"})
    pods = [pod(f"p{i}", resources={BACKED: "2"}) for i in range(3)]
    result = plan(cluster(devices=3), plugged, pods)
    given = {binding.node: len(binding.devices) for binding in result.bindings}
    assert given == {"plugged": 0, "n0": 2}
    assert list(reasons_of(result).values()) == ["InsufficientResources"]


def test_claims_and_extended_resources_share_the_devices():
    implicit = {"deviceclass.resource.kubernetes.io/gpu": "1"}
    pods = [pod("a", **ONE), pod("b", resources=implicit), pod("c", resources={BACKED: "1"})]
    assert devices_of(plan(cluster(devices=2), pods)) == {"a": ["n0/gpu-0"], "b": ["n0/gpu-1"]}


def test_an_init_container_adds_only_what_the_others_lack():
    first = container("first", resources={BACKED: "3"})
    result = plan(cluster(), pod("p", resources={BACKED: "2"}, initContainers=[first]))
    assert len(devices_of(result)["p"]) == 3


# Quota


def capped(**capability):
    return queue("default", capability=capability)


@pytest.mark.parametrize("asks", [ONE, {"resources": {BACKED: "1"}}])
def test_devices_count_toward_quota_by_class(asks):
    pods = [pod(f"p{i}", **asks) for i in range(3)]
    result = plan(cluster(), capped(**{QUOTA: "3"}), running("r", "gpu-7"), pods)
    assert reasons_of(result) == {"p2": "QueueQuota"}
    assert f"has 0 of its 3 {QUOTA} left" in message(result)


def test_a_share_counts_toward_the_quota_of_its_capacity():
    shared = device("d", capacity={"memory": "80Gi"}, allowMultipleAllocations=True)
    part = template("one", ask(capacity={"memory": "10Gi"}))
    quota = capped(**{f"memory.{QUOTA}": "25Gi"})
    result = plan(cluster(devices=[shared]), part, quota, [pod(f"p{i}", **ONE) for i in range(3)])
    assert "has 5Gi of its 25Gi of memory.deviceclass/gpu left" in message(result)
    assert len(result.bindings) == 2


def test_a_gang_pays_once_for_the_claim_that_it_shares():
    result = plan(cluster(), capped(**{QUOTA: "1"}), claim("c"), gang("g", 3, **using("c")))
    assert len(result.bindings) == 3


def test_a_shared_device_counts_once_and_is_free_only_when_both_pods_have_gone():
    held = running("a", "gpu-0", sharers=["b"])
    scene = Scene(
        cluster(devices=1)[:3], held, pod("cpu", cpu=1), claim("c"), pod("p", **using("c"))
    )

    def used():
        return scene.engine.queues.used("default", QUOTA)

    assert (sorted(scene.run().bound), used()) == (["a", "b", "cpu"], 1000)
    scene.engine.remove_pod("a")
    assert (sorted(scene.run().bound), used()) == (["b", "cpu"], 1000)
    scene.engine.remove_pod("b")
    assert (sorted(scene.run().bound), used()) == (["cpu"], 0)
    assert sorted(scene.apply(claim("a")).run().bound) == ["cpu", "p"]


# Preemption

HIGH = {"priority": 10}


def test_a_pod_takes_the_device_of_one_below_it():
    wanted = claim("c", ask(f"{INDEX} == 1"))
    low = [running(f"low{i}", f"gpu-{i}") for i in range(3)]
    result = plan(cluster(devices=3), low, wanted, pod("p", **using("c"), **HIGH))
    assert (evicted(result), devices_of(result)) == (["low1"], {"p": ["n0/gpu-1"]})


def test_a_pod_takes_the_share_of_one_below_it():
    card = device("d", capacity={"memory": "16Gi"}, allowMultipleAllocations=True)
    request = ask(capacity={"memory": "12Gi"})
    share = {"shareID": "s", "consumedCapacity": {"memory": "12Gi"}}
    low = running("low", "d", request=request, result=share)
    result = plan(cluster(devices=[card]), low, claim("c", request), pod("p", **using("c"), **HIGH))
    assert (evicted(result), devices_of(result)) == (["low"], {"p": ["n0/d"]})


def test_preemption_for_a_constraint_takes_no_more_than_it_needs():
    paired = [device(f"d{i}", {"numa": i // 2}) for i in range(4)]
    wanted = claim("c", ask(count=2), constraints=[{"matchAttribute": f"{DRIVER}/numa"}])
    holders = [running("kept", "d0", **HIGH), running("low", "d2")]
    result = plan(cluster(devices=paired), holders, wanted, pod("p", **using("c")))
    assert message(result).endswith(f"1 node without free devices of matching {DRIVER}/numa")
    result = plan(cluster(devices=paired), holders, wanted, pod("p", **using("c"), **HIGH))
    assert (evicted(result), devices_of(result)) == (["low"], {"p": ["n0/d2", "n0/d3"]})


@pytest.mark.parametrize("asks", [[ask(count=2)], [ask(), ask("true")]], ids=["one", "two"])
def test_a_gang_with_a_constraint_evicts_one_pod_for_each_of_its_own(asks):
    devices = [device(f"d{i}", {"numa": i // 4}) for i in range(8)]
    low = [running(f"n{n}-{i}", f"d{i}", on=f"n{n}") for n in range(4) for i in range(8) if i % 4]
    paired = template("pair", *asks, constraints=[{"matchAttribute": f"{DRIVER}/numa"}])
    job = gang("g", 6, spec={"priorityClassName": "high"}, **using(templates=["pair"]))
    result = plan(cluster(4, devices), low, paired, priority_class("high", 9), job)
    assert (len(result.evictions), len(result.bindings)) == (6, 6)


def test_devices_of_two_pools_can_match_each_other():
    network = device_slice(None, [device("far", {"numa": 0})], pool="net", allNodes=True)
    wanted = claim("c", ask(count=2), constraints=[{"matchAttribute": f"{DRIVER}/numa"}])
    machines = cluster(devices=[device("near", {"numa": 0})])
    assert devices_of(plan(machines, network, wanted, pod("p", **using("c")))) == {
        "p": ["n0/near", "net/far"]
    }


def test_a_queue_with_little_left_gets_the_smaller_alternative():
    either = claim("c", [ask(count=2), ask()])
    result = plan(
        cluster(), queue("q", capability={QUOTA: "1"}), either, pod("p", queue="q", **using("c"))
    )
    assert devices_of(result) == {"p": ["n0/gpu-0"]}


def test_preemption_frees_a_device_on_the_network():
    network = device_slice(None, 1, pool="n1", name="net", allNodes=True)
    picky = pod("p", nodeSelector={"kubernetes.io/hostname": "n0"}, **ONE, **HIGH)
    machines, _, *rest = cluster(2)
    result = plan(machines, rest, network, running("low", "gpu-0", on="n1"), picky)
    assert (evicted(result), nodes_of(result)) == (["low"], {"p": "n0"})


@pytest.mark.parametrize(("priority", "victims"), [(0, ["a", "b"]), (10, [])])
def test_a_shared_claim_is_freed_by_evicting_all_its_pods_or_none(priority, victims):
    held = running("a", "gpu-0", sharers=["b"])
    held[-1]["spec"]["priority"] = priority
    assert evicted(plan(cluster(devices=1), held, pod("p", **ONE, **HIGH))) == victims


def test_nothing_is_evicted_for_a_claim_that_no_controller_would_free():
    held = running("low", "gpu-0")
    del held[0]["metadata"]["finalizers"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": True}
    held[0]["metadata"]["ownerReferences"] = [owner]
    assert evicted(plan(cluster(devices=1), held, pod("p", **ONE, **HIGH))) == []


def test_a_queue_reclaims_its_share_of_the_devices():
    borrowers = [running(f"a{i}", f"gpu-{i}", queue="a") for i in range(4)]
    pods = [pod(f"b{i}", queue="b", **ONE) for i in range(4)]
    result = plan(cluster(devices=4), queue("a"), queue("b"), borrowers, pods)
    assert (len(result.evictions), len(result.bindings)) == (2, 2)


def test_a_queue_reclaims_its_share_for_a_claim_that_its_pods_share():
    borrowers = [running(f"a{i}", f"gpu-{i}", queue="a") for i in range(4)]
    for devices, victims in ((2, 2), (3, 0)):
        team = [claim("c", ask(count=devices)), gang("g", 3, spec={"queue": "b"}, **using("c"))]
        result = plan(cluster(devices=4), queue("a"), queue("b"), borrowers, team)
        assert len(result.evictions) == victims


def test_devices_in_a_shared_claim_are_reclaimed_but_not_below_a_guarantee():
    def victims(guarantee, *held):
        lender = queue("a", guarantee={"resource": {QUOTA: guarantee}})
        claims = [running(f"a{d[0]}", *d, queue="a", sharers=[f"x{d[0]}"], cpu=1) for d in held]
        return evicted(
            plan(
                cluster(devices=[*map(device, "0123")]),
                lender,
                queue("b"),
                claims,
                pod("p", queue="b", cpu=1, **ONE),
            )
        )

    assert victims("3", "0123") == []
    assert victims("3", "012", "3") == ["a3", "x3"]


def test_a_victims_device_is_free_only_once_its_claim_is_cleared_and_nobody_else_goes_meanwhile():
    low = [running(f"low{i}", f"gpu-{i}") for i in range(2)]
    scene = Scene(cluster(devices=2)[:3], low, claim("c"), pod("p", **using("c"), **HIGH)).run()
    (victim,) = scene.victims
    scene.engine.remove_pod(victim)
    scene.apply(claim("d"), pod("late", **using("d"))).run(after=5).run(after=5)
    assert scene.why("p").startswith("WaitingForVictims")
    assert (scene.victims, len(scene.bound)) == ([victim], 1)
    scene.apply(claim(victim)).run()
    assert "p" in scene.bound
    assert "late" not in scene.bound


def test_a_large_claim_is_not_starved_by_small_ones():
    small = [running(f"s{i}", f"gpu-{i}") for i in range(2)]
    scene = Scene(cluster(devices=2)[:3], small, claim("c", ask(count=2)), pod("big", **using("c")))
    scene.run().run(PASSED)
    for i in range(2):
        scene.engine.remove_pod(f"s{i}")
        scene.apply(claim(f"next{i}"), pod(f"next{i}", **using(f"next{i}"))).run(after=70)
        scene.apply(claim(f"s{i}")).run(after=1)
    assert list(scene.bound) == ["big"]


def test_the_manual_s_example_and_a_plain_gpu_pod_run_on_the_sandbox_s_devices():
    example = yaml.safe_load_all(block("gpus.md", "ResourceClaimTemplate"))
    given = devices_of(plan(list(dra_nodes(1)), list(example), pod("plain", gpus=3)))
    assert given == {
        "plain": ["node-0/gpu-2", "node-0/gpu-3", "node-0/gpu-4"],
        "trainer": ["node-0/gpu-0", "node-0/gpu-1"],
    }
