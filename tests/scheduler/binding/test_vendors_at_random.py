"""Whatever is asked of whichever vendor, no card is overbooked and a restart reads it all back."""

import random

import pytest

from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from gangline.formats import kinds
from gangline.model.policy import Policy
from tests.faults.world import World
from tests.support import build, cards, vendors

NPU = "huawei.com/Ascend910C"
# A node, and for each resource the amounts to choose from. None leaves it out.
VENDORS = {
    "mig": (
        cards.node("n", [cards.mig_card("a"), cards.mig_card("b"), cards.card("c")]),
        {build.GPU: [1, 1, 2], cards.MEMORY: [100, 9000, 16000]},
    ),
    "ascend": (vendors.ascend_node("910C", [0] * 8), {NPU: [1, 2], f"{NPU}-memory": [None, 100]}),
    "vastai": (vendors.vastai_node("aabbccdd"), {"vastaitech.com/va": [1, 2, 3]}),
    "kunlun": (vendors.kunlun_node(), {"kunlunxin.com/xpu": [1, 2, 4]}),
    "xpu": (
        vendors.xpu_node(),
        {"kunlunxin.com/vxpu": [1, 2], "kunlunxin.com/vxpu-memory": [None, 100, 30000]},
    ),
    "mthreads": (
        vendors.mthreads_node(),
        {
            "mthreads.com/vgpu": [1],
            "mthreads.com/sgpu-memory": [2, 32],
            "mthreads.com/sgpu-core": [None, 4],
        },
    ),
    "sgpu": (
        vendors.sgpu_node([1, 1, 2]),
        {
            "metax-tech.com/sgpu": [1, 2],
            "metax-tech.com/vcore": [10, 60],
            "metax-tech.com/vmemory": [4, "20Gi"],
        },
    ),
    "enflame": (
        vendors.enflame_node(),
        {"enflame.com/drs-gcu": [None, None, 1], "enflame.com/gcu-memory": [4, 20000]},
    ),
    "neuron": (vendors.neuron_node(), {"aws.amazon.com/neuroncore": [1, 1, 2, 6]}),
}


def fills(world):
    (node,) = world.core.engine.ledger.plugin(GpuSharePlugin).occupancy.at.values()
    return [(f.card, f.load, sorted(f.spans), f.marks, f.unmapped) for f in node.fills.values()]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("vendor", VENDORS)
def test_no_card_is_overbooked_and_the_annotations_say_all_that_is_held(vendor, seed):
    dice, (host, choices) = random.Random(seed), VENDORS[vendor]

    def some(prefix, counts):
        asks = [{k: dice.choice(v) for k, v in choices.items()} for _ in range(dice.choice(counts))]
        asks = [{name: str(n) for name, n in ask.items() if n} for ask in asks]
        return [build.container(f"{prefix}{i}", resources=ask) for i, ask in enumerate(asks)]

    pods = [
        build.pod(f"p{i}", initContainers=some("i", (0, 0, 1)), containers=some("c", (1, 1, 2)))
        for i in range(10)
    ]
    world = World(host, pods, policy=Policy(reservations=0))
    world.kubelets.start_seconds = 10_000  # init containers keep their shares
    booked = fills(world.run(1))
    world.run(3500)  # each lock expires in turn
    assert world.bound
    assert not any("BindFailed" in event["message"] for event in world.all(kinds.EVENT))
    assert booked == fills(world) == fills(world.crash().run(20))
    for card, load, spans, _, unmapped in fills(world):
        slices = [first + i for first, size in spans for i in range(size)]
        assert not unmapped
        assert len(slices) == len(set(slices))
        assert load.slots <= card.slots
        assert load.memory_mib <= card.memory_mib
        assert spans or load.cores <= card.cores
