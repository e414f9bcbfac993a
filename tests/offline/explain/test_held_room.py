"""What `explain` says of room that is held for a restart, and of spares."""

import pytest

from gangline.formats import kinds
from gangline.formats.documents import Document
from gangline.model.policy import Policy
from gangline.model.runs import RunRules
from gangline.offline.explain.answer import explain
from gangline.offline.loading.load import load
from tests.faults.world import START, World
from tests.support.build import gang, nodes, pod, window
from tests.support.moves import movable

KINDS = kinds.NODE, kinds.POD, kinds.VOLCANO_GROUP, kinds.ROOM_HOLD, kinds.NODE_WINDOW


def explained(world, name):
    documents = [Document("test", "", body) for kind in KINDS for body in world.all(kind)]
    return explain(load(documents, world.policy, world.now), name, world.now)


@pytest.fixture
def restarting():
    """Half of each node is held for `a`, whose owner is slow, and `big` wants a whole one."""
    group, *pods = gang("a", 2, gpus=4, on=["n0", "n1"])
    world = World(nodes(2), group, [movable(each) for each in pods]).run(5)
    world.workloads.delays["a"] = 100
    world.delete(pods).run(5)
    return world.create(pod("big", gpus=8), window("w", START, START + 9000, "n9")).run(5)


def test_a_job_is_told_where_room_is_held_for_it(restarting):
    assert "room is held for it on n0, n1" in explained(restarting, "a").notes


def test_held_room_is_neither_pods_to_move_nor_a_promise_of_a_start(restarting):
    result = explained(restarting, "big")
    assert "room is held" in result.message
    assert (result.in_the_way, result.expected_start) == (None, None)


def test_a_gang_is_told_of_its_spares():
    policy = Policy(rules=RunRules(spare_nodes=1))
    world = World(nodes(3), gang("a", 2, gpus=8, on=["n0", "n1"]), policy=policy).run(20)
    assert explained(world, "a").notes == ["its queue's spares are n2"]
