"""An opportunistic pod, through the whole scheduler."""

import pytest

from gangline.formats import keys, kinds
from tests.faults.world import World
from tests.support.build import group, nodes, pod


@pytest.mark.parametrize("failover", [False, True])
def test_it_gives_the_room_back_whatever_it_edits(failover):
    big = [
        group("big", 2, annotations={"volcano.sh/sla-waiting-time": "1s"}),
        *(pod(f"big-{i}", group="big", gpus=8) for i in range(2)),
    ]
    world = World(nodes(2), pod("old", gpus=8, on="n0"), big).run(10)
    world.create(
        pod("plain", gpus=4), pod("guest", gpus=4, annotations={keys.OPPORTUNISTIC: "true"})
    )
    assert world.run(5).bound == {"old": "n0", "guest": "n1"}
    edits = {
        keys.OPPORTUNISTIC: "false",
        keys.BACKFILLED_UNTIL: None,
        "volcano.sh/preemptable": "false",
    }
    world.patch(pod("guest"), {"metadata": {"annotations": edits}})
    assert "guest" in (world.crash() if failover else world).run(120).bound
    assert set(world.delete(pod("old")).run(60).bound) == {"big-0", "big-1"}
    assert any("opportunistically" in each["message"] for each in world.all(kinds.EVENT))
