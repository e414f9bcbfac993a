"""The native PodGroup's status, on the modelled API server: no real one here serves it."""

import json

import pytest

from gangline.formats import kinds
from gangline.model.api import Change
from tests.faults.objects import condition_of
from tests.faults.world import World
from tests.support.build import native, node, nodes, pod, priority_class

SCHEDULED = "PodGroupInitiallyScheduled"


def said(world, kind=SCHEDULED):
    condition = condition_of(world.get(kinds.NATIVE_GROUP, "g"), kind)
    return condition.get("status"), condition.get("reason")


def list_again(world, **listing):
    """The leader's next list of groups begins so. It finds them all."""
    metadata = {"resourceVersion": str(world.server.version)}
    head = listing if "forbidden" in listing else listing | {"metadata": metadata}
    world.leader.receive(kinds.NATIVE_GROUP, Change.LIST_STARTED, json.dumps(head).encode())
    world.leader.receive(kinds.NATIVE_GROUP, Change.LIST_FINISHED, b"")
    return world


@pytest.mark.parametrize(
    ("version", "kind"),
    [("v1beta1", SCHEDULED), ("v1alpha3", SCHEDULED), ("v1alpha2", "PodGroupScheduled")],
)
def test_status_is_written_in_the_version_that_is_served_and_stays_true(version, kind):
    world = list_again(World(nodes(1)).run(1), apiVersion=f"scheduling.k8s.io/{version}")
    world.create(native("g", 2, 2, spec={"version": version})).run(10)
    assert said(world, kind) == ("False", "Unschedulable")
    assert said(world.create(node("more")).run(10), kind) == ("True", "Scheduled")
    writes = world.sent("PATCH", "/podgroups/g/status")
    assert {path.split("/")[3] for path in writes} == {version}
    assert said(world.delete(pod("g-0")).run(60), kind) == ("True", "Scheduled")
    assert world.sent("PATCH", "/podgroups/g/status") == writes
    assert len(world.get(kinds.NATIVE_GROUP, "g")["status"]["conditions"]) == 1


def test_a_basic_group_is_scheduled_with_its_first_pod():
    world = World(nodes(1), native("g", 2, None)).run(10)
    assert (said(world), len(world.bound)) == (("True", "Scheduled"), 1)


def test_a_preempted_group_is_a_disruption_target_until_it_is_whole_again():
    _, *pods = members = native("g", 2, 1, spec={"disruptionMode": {"all": {}}})
    urgent = pod("urgent", gpus=8, priorityClassName="high")
    world = World(nodes(2), priority_class("high", 100), members).run(10)
    assert list(world.create(urgent).run(60).bound) == ["urgent"]
    assert said(world, "DisruptionTarget") == ("True", "PreemptionByScheduler")
    assert said(world) == ("True", "Scheduled")
    assert said(world.create(pods).run(10), "DisruptionTarget")[0] == "False"


def test_a_pod_says_so_when_the_role_lacks_its_group_and_others_are_scheduled():
    world = list_again(World(nodes(2)).run(1), forbidden=True)
    world.create(native("g", 1, 1)[1:], pod("lone")).run(10)
    assert "may not list and watch podgroups.scheduling.k8s.io" in world.why("g-0")
    assert list(world.bound) == ["lone"]
    assert list_again(world).run(10).why("g-0").endswith("does not exist")
