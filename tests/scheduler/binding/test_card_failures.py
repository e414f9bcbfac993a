"""A card that keeps failing its pods is chosen last, for a while."""

import pytest

from gangline.formats import kinds
from tests.faults.world import World
from tests.support.cards import ALLOCATED, node, pod

FAILED = {"metadata": {"annotations": {"hami.io/bind-phase": "failed"}}}


def start(world, name, fails_on):
    """Returns the card that a new pod gets. The device plugin fails it on one card."""
    world.create(pod(name, 1, 1000))
    world.run(1)
    card = world.pod(name)["metadata"]["annotations"][ALLOCATED].partition(",")[0]
    if card == fails_on:
        world.patch(world.pod(name), FAILED)
    world.patch(world.pod(name), {"status": {"phase": "Failed"}})
    world.run(1)
    return card


@pytest.mark.parametrize(
    ("nodes", "instead"),
    [
        pytest.param([node("n", 2)], "n-1", id="another card"),
        pytest.param([node("n"), node("o")], "o-0", id="another node"),
        pytest.param([node("n")], "n-0", id="the only card is still tried"),
    ],
)
def test_the_fourth_pod_goes_elsewhere_and_the_card_is_forgiven_later(nodes, instead):
    world = World(*nodes)
    assert [start(world, f"p{i}", "n-0") for i in range(5)] == ["n-0"] * 3 + [instead] * 2
    warned = [e for e in world.all(kinds.EVENT) if e["reason"] == "CardKeepsFailing"]
    assert [e["involvedObject"]["name"] for e in warned] == ["n"]
    world.run(610)
    assert start(world, "later", "") == "n-0"


def test_a_pod_that_fails_by_itself_is_not_held_against_its_card():
    world = World(node("n", 2))
    assert {start(world, f"p{i}", "") for i in range(5)} == {"n-0"}
