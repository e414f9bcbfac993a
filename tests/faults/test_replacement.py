"""The room that is kept for a gang's lost member harms nobody else."""

import pytest

from gangline.model.policy import Policy
from tests.faults.actors import owned
from tests.faults.memory import remembered
from tests.faults.world import World
from tests.support import cards
from tests.support.build import gang, group, node, nodes, pod, queue

HOLD_SECONDS = Policy().restart_hold_seconds
SUCCEEDED = {"status": {"phase": "Succeeded"}}


def unattended(*manifests):
    """A running cluster whose controllers create no more pods."""
    world = World(*manifests).run(5)
    world.workloads.ended.add("owner")
    return world


def evictions(world):
    return {path.split("/")[-2] for path in world.sent("POST", "/eviction")}


def test_no_room_is_kept_for_members_that_succeed_and_are_cleaned_up_one_by_one():
    world = unattended(nodes(3), owned(gang("g", 3, gpus=8)))
    world.create(pod("new-0", gpus=8), pod("new-1", gpus=8))
    for name in ("g-0", "g-1"):
        world.patch(pod(name), SUCCEEDED).run(1).delete(pod(name)).run(1)
    assert world.running == {"g": 1, "new": 2}


def test_room_is_kept_for_a_deleted_member_that_exits_cleanly():
    world = unattended(nodes(2), owned(gang("g", 2, gpus=8))).create(pod("new", gpus=8))
    world.delete(pod("g-0"), grace=None).run(1).patch(pod("g-0"), SUCCEEDED)
    assert world.run(60).running == {"g": 1}


def test_room_that_was_cleared_for_another_job_is_not_kept():
    elastic = owned(gang("g", 3, minimum=2, gpus=8, spec={"queue": "a"}))
    world = unattended(nodes(3), queue("a"), queue("b"), elastic)
    world.kubelets.stop_seconds = 10
    world.create(pod("new", gpus=8, queue="b")).run(2)
    (victim,) = evictions(world)
    other, last = sorted(world.bound)
    world.delete(node(world.bound[other]), pod(other)).run(15)
    assert (set(world.bound), evictions(world)) == ({last, "new"}, {victim})


def test_an_overdue_job_that_waits_for_a_terminating_member_does_not_get_its_room():
    world = World(nodes(2), owned(gang("g", 2, gpus=8))).run(5).create(pod("new", gpus=8))
    assert "reserved" in world.run(4000).why("new")
    for name in ("g-0", "g-1", "g-0"):
        assert world.delete(pod(name), grace=None).run(50).running == {"g": 2}


def test_kept_room_does_not_let_the_gangs_queue_reclaim():
    others = [pod(f"b-{i}", gpus=4, queue="b") for i in range(4)]
    members = owned(gang("g", 2, gpus=8, spec={"queue": "a"}))
    world = unattended(nodes(4), queue("a"), queue("b"), members, others)
    world.create(pod("new", gpus=4, queue="a")).run(5).delete(pod("g-0")).run(60)
    assert evictions(world) == set()


def test_a_member_that_is_lost_late_has_its_full_time():
    world = unattended(nodes(3), owned(gang("g", 3, gpus=8)))
    world.create(pod("new-0", gpus=8), pod("new-1", gpus=8))
    world.delete(pod("g-0")).run(HOLD_SECONDS - 1).delete(pod("g-1"))
    assert world.run(HOLD_SECONDS - 1).running == {"g": 1, "new": 1}
    assert world.run(2).running == {"g": 1, "new": 2}


def test_a_lost_partition_does_not_close_the_rest_of_its_card():
    members = owned([cards.pod(f"g-{i}", memory=4000, group="g") for i in range(2)])
    world = unattended(cards.node("n", [cards.mig_card("c")]), group("g", 2), members)
    assert world.running == {"g": 2}
    world.delete(members[0]).run(1).create(cards.pod("new", memory=4000))
    assert world.run(10).running == {"g": 1, "new": 1}


@pytest.mark.parametrize("seconds", [1, HOLD_SECONDS + 1])
def test_nothing_is_remembered_of_a_gang_that_lost_a_member(seconds):
    members = owned([cards.pod(f"g-{i}", memory=4000, group="g") for i in range(2)])
    world = unattended(cards.node("n"), group("g", 2), members).delete(members[0]).run(seconds)
    world.delete(members[1], group("g", 2)).run(60)
    assert list(remembered(world.core)) == []
