"""Only the pods that a new node would start say Unschedulable."""

import pytest

from gangline.formats import kinds
from tests.engine.placement.test_pools import ON_H100, PRODUCT, jobs, team
from tests.faults.world import World
from tests.support.build import GPU, gang, node, pod, queue

CAPPED = queue("a", capability={GPU: 16})
IN_A = {"queue": "a"}


def reasons(world):
    conditions = {
        pod["metadata"]["name"]: pod["status"].get("conditions", ())
        for pod in (world.get(kinds.POD, e.pod.name) for e in world.core.ledger.pods.values())
    }
    return {name: each[0].get("reason") for name, each in conditions.items() if each}


def asking(world):
    return sorted(name for name, reason in reasons(world).items() if reason == "Unschedulable")


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param([CAPPED, jobs("a", 5)], ["a-0", "a-1"], id="lone pods"),
        pytest.param([queue("a"), jobs("a", 3)], ["a-0", "a-1", "a-2"], id="no limit"),
        pytest.param(
            [CAPPED, gang("big", 3, gpus=8, spec=IN_A), pod("z", gpus=8, queue="a")],
            ["z"],
            id="a gang above the capability",
        ),
        pytest.param(
            [CAPPED, gang("g", 4, minimum=1, gpus=8, spec=IN_A), pod("z", gpus=8, queue="a")],
            ["g-0", "z"],
            id="spare pods come last",
        ),
        pytest.param(
            [
                queue("top", capability={GPU: 8}),
                [[queue(name, parent="top"), jobs(name, 1)] for name in "ab"],
            ],
            ["a-0"],
            id="a parent's limit",
        ),
        pytest.param(
            [
                team("a", h100={"capability": 8}),
                jobs("a", 3, **ON_H100),
                pod("z", gpus=8, queue="a"),
            ],
            ["a-0", "z"],
            id="a pool with no nodes",
        ),
    ],
)
def test_waiting_jobs_are_counted_in_order_against_hard_limits(objects, expected):
    world = World(node("small", gpus=1, labels={PRODUCT: "t4"}), objects).run(30)
    assert asking(world) == expected
    assert set(reasons(world).values()) <= {"Unschedulable", "QueueQuota"}
    writes = [path for path in world.sent("PATCH") if "/pods/" in path]
    assert len(writes) == len(set(writes)) == len(world.core.ledger.pods)


def test_the_next_pod_asks_for_a_node_once_quota_is_left_for_it():
    world = World(node("small", gpus=1), CAPPED, jobs("a", 4)).run(10)
    world.delete(pod("a-0"))
    assert asking(world.run(10)) == ["a-1", "a-2"]
