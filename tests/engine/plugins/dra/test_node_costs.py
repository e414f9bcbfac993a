"""Devices that take CPU or memory from their node."""

import pytest

from tests.faults.network import Fate, error
from tests.faults.world import World
from tests.support.build import container, node, pod, priority_class
from tests.support.dra import ask, claim, device, device_class, device_slice, using
from tests.support.scene import BY_AGE, evicted, nodes_of, plan, reasons_of

NODE = node("n", memory="16Gi"), device_class()
STATUS = "nodeAllocatableResourceClaimStatuses"
SIZED = {"capacity": {"size": "3Gi"}}
SHARED = SIZED | {"allowMultipleAllocations": True}


def costs(**cost):
    return {"nodeAllocatableResources": {"memory": cost}}


def old(**mapping):
    return {"nodeAllocatableResourceMappings": {"memory": mapping}}


def offering(*fields):
    return device_slice("n", [device(f"d{i}", **each) for i, each in enumerate(fields)])


def user(name, of="c", **spec):
    """A pod that requests 2Gi in two containers, which both refer to the claim."""
    containers = [container(each, memory="1Gi") for each in "ab"]
    for each in containers:
        each["resources"]["claims"] = [{"name": "c0"}]
    return pod(name, containers=containers, **using(of), **spec)


@pytest.mark.parametrize(
    ("fields", "wanted", "cost"),
    [
        (costs(overhead={"perPod": "3Gi"}), ask(), 3),
        (costs(overhead={"perPod": "1Gi", "perContainer": "2Gi"}), ask(), 5),
        (costs(mapping={"deviceMultiplier": "2Gi"}, overhead={"perPod": "1Gi"}), ask(count=2), 6),
        (costs(mapping={"capacityKey": "size", "capacityMultiplier": 2}) | SIZED, ask(), 6),
        (old(allocationMultiplier="4Gi"), ask(count=2), 8),
        (old(capacityKey="size") | SHARED, ask(capacity={"size": "1Gi"}), 1),
    ],
)
def test_the_cost_is_booked_and_recorded_so_that_a_new_leader_counts_it(fields, wanted, cost):
    manifests, left = [NODE, offering(fields, fields), claim("c", wanted), user("p")], 14 - cost
    others = [pod("q", memory=f"{left + 1}Gi"), pod("r", memory=f"{left}Gi")]
    assert nodes_of(plan(manifests, others, policy=BY_AGE)) == {"p": "n", "r": "n"}
    world = World(manifests).run(5).crash().create(others).run(60)
    assert world.bound == {"p": "n", "r": "n"}
    (entry,) = world.pod("p")["status"][STATUS]
    assert (entry["resourceClaimName"], entry["containers"]) == ("c", ["a", "b"])
    assert ("resources" in entry) == ("nodeAllocatableResourceMappings" in fields)


def test_a_device_that_costs_more_than_the_node_has_gives_way_to_a_cheaper_one():
    dear, cheap = costs(overhead={"perPod": "32Gi"}), costs(overhead={"perPod": "14Gi"})
    (waiting,) = plan(NODE, offering(dear), claim("c"), user("p")).pending
    assert waiting.reason == "NeverFits"
    assert "too small for the memory that its devices cost" in waiting.message
    (binding,) = plan(NODE, offering(dear, cheap), claim("c"), user("p")).bindings
    assert binding.devices[0]["id"].endswith("d1")


def test_a_pod_waits_or_preempts_for_the_cost():
    cluster = (
        NODE,
        offering(costs(overhead={"perPod": "8Gi"})),
        claim("c"),
        priority_class("high", 9),
    )
    running = pod("low", memory="8Gi", on="n")
    world = World(cluster, running, user("p")).run(5)
    assert "without the memory free that its devices cost" in world.why("p")
    assert world.delete(running).run(5).bound == {"p": "n"}
    result = plan(cluster, running, user("p", priorityClassName="high"))
    assert (evicted(result), nodes_of(result)) == (["low"], {"p": "n"})


@pytest.mark.parametrize(("stated", "placed"), [("16Gi", {"p": "n"}), ("9Gi", {})])
def test_pod_level_requests_must_cover_the_cost_and_replace_it(stated, placed):
    wanted = user("p")
    wanted["spec"]["resources"] = {"requests": {"memory": stated}}
    offered = offering(costs(overhead={"perPod": "8Gi"}))
    assert nodes_of(plan(NODE, offered, claim("c"), wanted)) == placed


@pytest.mark.parametrize(
    ("fields", "waiting"),
    [(costs(mapping={"deviceMultiplier": "1Gi"}), "qr"), (costs(overhead={"perPod": "5Gi"}), "r")],
)
def test_a_mapping_serves_one_pod_and_each_pod_pays_an_overhead(fields, waiting):
    result = plan(NODE, offering(fields), claim("c"), [user(name) for name in "pqr"])
    assert "".join(reasons_of(result)) == waiting


def test_a_refused_binding_takes_the_record_back():
    world = World(NODE, offering(costs(overhead={"perPod": "1Gi"})), claim("c"), user("p"))
    refusal = Fate(None, reply=error(400))
    world.network.rules.append(lambda request: request.path.endswith("/binding") and refusal)
    world.run(5, until=lambda: STATUS in world.pod("p")["status"])
    world.run(5, until=lambda: STATUS not in world.pod("p")["status"])
    assert not world.bound
