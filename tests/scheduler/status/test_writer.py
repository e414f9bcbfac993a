"""Whose status it is to write, and when a change is worth an Event."""

import pytest

from gangline.formats import kinds
from tests.faults.actors import RUNS_FOR
from tests.faults.world import World
from tests.support.build import GPU, gang, group, hypernode, nodes, pod, queue


def phase(world, name):
    return world.get(kinds.VOLCANO_GROUP, name).get("status", {}).get("phase")


def shared(scheduler, **options):
    theirs = gang("theirs", 2, gpus=8, on=["n0", "n1"], schedulerName=scheduler, **options)
    rack = hypernode("rack", 1, nodes=["n0"])
    return World(nodes(3), queue("default"), rack, theirs, group("empty", 2))


def test_beside_an_incumbent_only_our_own_pods_and_groups_are_written_to():
    world = shared("batch").create(pod("waits", gpus=9, schedulerName="batch"))
    world.create(gang("ours", 2, gpus=4)).run(300)
    assert phase(world, "ours") == "Running"
    assert {path.rpartition("/")[2] for path in world.sent("PATCH")} == {"ours"}


def test_a_scheduler_name_that_nobody_serves_holds_up_no_other_group():
    world = World(nodes(1), gang("copied", 1, schedulerName="batch"), group("empty", 2)).run(5)
    assert (phase(world, "copied"), phase(world, "empty")) == (None, "Inqueue")


def test_an_empty_group_is_admitted_once_the_incumbents_pods_have_ended():
    world = shared("batch", annotations={RUNS_FOR: "100"})
    assert phase(world.run(90), "empty") is None
    assert phase(world.run(90), "empty") == "Inqueue"
    assert phase(world, "theirs") is None


@pytest.mark.parametrize(("scheduler", "gpus"), [("default-scheduler", None), ("gangline", "16")])
def test_with_no_other_batch_scheduler_queues_and_empty_groups_are_ours(scheduler, gpus):
    world = shared(scheduler).run(5)
    assert phase(world, "empty") == "Inqueue"
    assert world.get(kinds.QUEUE, "default")["status"]["allocated"].get(GPU) == gpus
    assert world.get(kinds.HYPERNODE, "rack")["status"]["nodeCount"] == 1


def test_a_group_that_was_left_alone_is_reported_on_as_soon_as_it_has_our_pods():
    world = shared("batch").run(200).create(gang("empty", 2, gpus=4)[1:])
    assert phase(world.run(3), "empty") == "Running"


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [(kinds.POD, "g-0", "FailedScheduling"), (kinds.VOLCANO_GROUP, "g", "Unschedulable")],
)
def test_a_new_cause_gets_an_event_and_a_new_wording_of_the_old_one_does_not(kind, name, reason):
    def message():
        return world.get(kind, name)["status"]["conditions"][0]["message"]

    def events():
        own = (e for e in world.all(kinds.EVENT) if e["involvedObject"]["name"] == name)
        return [event["message"] for event in own if event["reason"] == reason]

    world = World(nodes(1), gang("g", 2, gpus=4, spec={"queue": "late"})).run(10)
    first = message()
    world.create(late := queue("late", capability={GPU: "2"})).run(10)
    second = message()
    world.patch(late, {"spec": {"capability": {GPU: "3"}}}).run(10)
    assert message() != second
    assert events() == [first, second]
