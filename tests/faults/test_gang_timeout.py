"""A gang that is only partly bound is completed, or else given back if that is safe."""

import pytest

from gangline.formats import kinds
from gangline.scheduler.gang_timeout import TIMEOUT_SECONDS
from tests.faults.actors import owned_by
from tests.faults.network import Fate, error
from tests.faults.objects import annotations_of, condition_of
from tests.faults.patches import merge
from tests.faults.world import World
from tests.support.build import gang, node, nodes, pod

STARTED = "gangline.io/gang-started"


def replaceable(**options):
    head, *members = gang("g", 2, gpus=8, **options)
    return [head, *(merge(member, owned_by("Job")) for member in members)]


def refusing(world, method, ending, status=403):
    refused = Fate(None, reply=error(status))
    world.network.rules.append(
        lambda r: refused if r.method == method and r.path.endswith(ending) else None
    )
    return world


def half_bound(manifests):
    world = refusing(World(nodes(2), manifests), "POST", "/g-1/binding").run(5)
    assert world.running == {"g": 1}
    return world


def group_of(world):
    return world.get(kinds.VOLCANO_GROUP, "g")


def test_after_a_crash_a_partial_gang_has_first_call_on_free_room():
    world = half_bound(replaceable())
    world.network.rules.clear()
    world.crash().create(pod("rival", gpus=8, priority=5, preemptionPolicy="Never"))
    assert world.run(5).running == {"g": 2}
    assert annotations_of(group_of(world))[STARTED] == "true"


def test_a_member_that_its_kubelet_rejects_is_replaced():
    world, rejections = World(nodes(2), replaceable()), iter([True])
    world.kubelets.rejects = lambda pod: next(rejections, False)
    assert world.run(2).running == {"g": 1}
    assert world.run(10).running == {"g": 2}


@pytest.mark.parametrize("crashes", [False, True], ids=["by the same process", "by the next"])
def test_a_gang_that_never_came_together_is_given_back_and_backs_off(crashes):
    world = half_bound(replaceable())
    assert annotations_of(group_of(world))[STARTED] == "false"
    if crashes:
        world.crash()
    assert world.run(TIMEOUT_SECONDS - 10).running == {"g": 1}
    assert world.run(15).running == {}
    assert "backs off" in world.why("g-0")
    assert "GangReleased" in [event["reason"] for event in world.all(kinds.EVENT)]
    world.network.rules.clear()
    assert world.run(300).running == {"g": 2}


def lose_a_member(world):
    return world.delete(node(world.bound["g-1"]), pod("g-1"))


def unrecorded():
    """The gang runs, but its group still says that it has never started."""
    world = World(nodes(2), replaceable())
    world.network.rules.append(lambda r: Fate(1, 2) if r.path.endswith("/binding") else None)
    return refusing(world.run(0.5), "PATCH", "/podgroups/g", 500)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: half_bound(gang("g", 2, gpus=8)), id="bare pods"),
        pytest.param(lambda: World(nodes(1), replaceable(on=["n0"])), id="an unknown past"),
        pytest.param(
            lambda: lose_a_member(World(nodes(2), replaceable()).run(60)), id="a gang that has run"
        ),
        pytest.param(
            lambda: lose_a_member(unrecorded().run(60)).crash(),
            id="one whose leader died before recording that",
        ),
        pytest.param(
            lambda: lose_a_member(unrecorded().cut(kinds.POD, 90).run(60)),
            id="one that ran while the watch was down",
        ),
    ],
)
def test_what_might_be_lost_for_good_is_never_deleted_and_its_group_says_what_is_wrong(make):
    world = make()
    world.network.rules[:] = world.network.rules[:1]
    assert world.run(10 * TIMEOUT_SECONDS).running == {"g": 1}
    assert world.sent("DELETE") == []
    assert condition_of(group_of(world), "Unschedulable")["message"]


def test_a_member_that_may_not_be_deleted_stays_a_member():
    world = refusing(half_bound(replaceable()), "DELETE", "/g-0").run(TIMEOUT_SECONDS + 10)
    assert len(world.sent("DELETE")) == 1
    world.network.rules.clear()
    assert world.run(TIMEOUT_SECONDS - 15).running == {"g": 2}
    assert len(world.sent("DELETE")) == 1
