"""Binding volumes when time passes and things go wrong. No volume controller runs here."""

import pytest

from gangline.formats import kinds
from tests.faults.world import World
from tests.support.build import GPU, node, nodes, pod, queue
from tests.support.storage import (
    DRIVER,
    SELECTED_NODE,
    bound,
    claim,
    members,
    storage_class,
    volume,
)

CLASSES = [storage_class("local"), storage_class("fast", driver=DRIVER)]
A, B, FREE = claim("a", "local"), claim("b", "fast"), volume("v", "local", on="n0")


def requests(world):
    """Which claim the free volume is offered to, and which node the other claim names."""
    offered = (world.get(kinds.VOLUME, "v", "") or {"spec": {}})["spec"].get("claimRef", {})
    meta = (world.get(kinds.VOLUME_CLAIM, "b") or {"metadata": {}})["metadata"]
    return offered.get("name"), meta.get("annotations", {}).get(SELECTED_NODE)


def waiting():
    world = World(nodes(2), CLASSES, A, B, FREE, members("ab", gpus=8)).run(5)
    world.create(pod("next", gpus=8)).run(5)
    assert (requests(world), world.bound) == (("a", "n1"), {})
    return world


def finish(world, name, **options):
    made, done = bound(name, **options)
    fields = {"metadata": done["metadata"], "spec": {"volumeName": f"pv-{name}"}}
    world.create(made).patch(done, fields)


def nominated(world):
    return [world.pod(name)["status"].get("nominatedNodeName") for name in ("g-0", "g-1")]


def test_the_node_is_named_while_the_binding_waits_and_not_after_it_is_called_off():
    world = waiting()
    assert nominated(world) == ["n0", "n1"]
    assert world.why("g-0").startswith("PreparingToBind: it has room on n0")
    assert nominated(world.delete(B).run(10)) == [None, None]
    assert "PreparingToBind" not in world.why("g-0") + world.why("g-1")
    assert not world.core.preparing


def test_after_ten_minutes_the_requests_are_taken_back_and_the_room_is_free():
    world = waiting()
    assert not world.run(585).bound
    assert list(world.run(10).bound) == ["next"]
    assert requests(world) == (None, None)


@pytest.mark.parametrize(
    "mishap",
    [
        pytest.param(lambda world: world.delete(FREE), id="the volume is deleted"),
        pytest.param(lambda world: world.delete(B), id="a claim is deleted"),
        pytest.param(lambda world: world.delete(node("n1")), id="a node is deleted"),
        pytest.param(lambda world: world.delete(pod("g-1")), id="a member is deleted"),
    ],
)
def test_a_mishap_ends_the_wait_at_once(mishap):
    world = waiting()
    mishap(world)
    assert list(world.run(10).bound) == ["next"]
    assert requests(world) == (None, None)


def test_a_volume_made_out_of_the_nodes_reach_stops_the_gang():
    world = waiting()
    finish(world, "b", on="n9")
    assert list(world.run(10).bound) == ["next"]
    assert requests(world)[0] is None


def test_a_new_leader_carries_on_with_the_same_requests():
    world = waiting()
    world.delete(pod("next")).crash()
    world.run(120)
    assert (requests(world), len(world.sent("PATCH", "/b"))) == (("a", "n1"), 1)
    finish(world, "a", on="n0")
    finish(world, "b", on="n1")
    assert world.run(5).bound == {"g-0": "n0", "g-1": "n1"}


def test_a_gang_on_several_nodes_asks_once_for_the_claim_that_it_shares():
    shared = claim("b", "fast", mode="ReadWriteMany")
    world = World(nodes(3), CLASSES, shared, members("bbb", gpus=8)).run(5)
    assert (len(world.sent("PATCH", "/b")), world.bound) == (1, {})
    finish(world, "b")
    assert len(world.run(5).bound) == 3


def test_a_pod_without_its_claim_says_why_it_waits_when_its_capped_queue_then_breaks():
    team, own = queue("team", capability={GPU: 8}), queue("a", parent="team")
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "missing"}}]
    world = World(nodes(1), team, own, pod("p", gpus=1, queue="a", volumes=volumes)).run(0.1)
    world.patch(own, {"spec": {"weight": -1}})
    assert world.run(10).why("p").startswith("QueueBroken")
