"""An init container's cards and MIG instances pass to the containers after it."""

import json

import pytest

from gangline.engine.plugins.gpushare.plugin import GpuSharePlugin
from tests.support import build
from tests.support.cards import ALLOCATED, card, container, mig_card, node, pod
from tests.support.scene import Scene, plan

SIDECAR = {"restartPolicy": "Always"}


def serving(inits, apps, name="p", **options):
    """Each container is its memory, or else the arguments and fields for `container`."""

    def some(prefix, asks):
        asks = [ask if isinstance(ask, tuple) else ((1, ask), {}) for ask in asks]
        return [container(f"{prefix}{i}", *ask, **more) for i, (ask, more) in enumerate(asks)]

    return build.pod(name, initContainers=some("i", inits), containers=some("a", apps), **options)


def given(result, field="id"):
    assert not result.pending, result.pending
    return " ".join(device[field] for device in result.bindings[0].devices)


@pytest.mark.parametrize("policy", ["", "spread", "topology-aware"])
@pytest.mark.parametrize(
    ("inits", "apps", "together"),
    [
        pytest.param([500], [20000, 30000], [0, 1], id="the first container, not the largest"),
        pytest.param([500, 600], [20000, 30000], [0, 1, 2], id="through another init container"),
        pytest.param([500, ((1, 20000), SIDECAR)], [30000], [0, 1], id="a sidecar is an heir"),
        pytest.param([30000], [100], [0, 1], id="both move to the card on which both fit"),
    ],
)
def test_an_init_container_gets_the_card_of_the_next(inits, apps, together, policy):
    shared = node("n", [card("a", 21000), card("b", 40960), card("c", 40960)])
    wishes = {"hami.io/gpu-scheduler-policy": policy}
    cards = given(plan(shared, serving(inits, apps, annotations=wishes))).split()
    assert len({cards[i] for i in together}) == 1


def test_it_takes_another_card_if_no_card_suits_both():
    shared = node("n", [card("a", 1000), card("b", 9000, devcore=50)])
    assert given(plan(shared, serving([8000], [((1, 500, 80), {})]))) == "b a"


@pytest.mark.parametrize(
    ("inits", "apps", "profiles", "instances"),
    [
        pytest.param([30000], [30000], "7g.40gb 7g.40gb", 1, id="equal"),
        pytest.param([100], [30000], "7g.40gb 7g.40gb", 1, id="a smaller init container"),
        pytest.param([30000], [100], "7g.40gb 7g.40gb", 1, id="a larger one"),
        pytest.param([9000, 100], [100, 100], "2g.10gb 2g.10gb 2g.10gb 1g.5gb", 2, id="several"),
        pytest.param([((2, 100), {})], [100], "1g.5gb 1g.5gb 1g.5gb", 2, id="more than its heir"),
        pytest.param([((1, 100), SIDECAR), 100], [], "1g.5gb 1g.5gb", 2, id="beside a sidecar"),
    ],
)
def test_under_mig_it_shares_the_instance(inits, apps, profiles, instances):
    result = plan(node("n", [mig_card("a")]), serving(inits, apps or [((), {})]))
    assert given(result, "profile") == profiles
    assert [fill.shares for fill in result.cards] == [instances]


def adopted(name, inits, apps, *places):
    """HAMi fits each init container alone, so its instances can repeat and overlap."""
    instances = [
        {"containerIndex": i, "gpuUUID": "a", "profile": "p", "placement": {"start": s, "size": n}}
        for i, (s, n) in enumerate(places)
    ]
    annotations = {
        ALLOCATED: "a,NVIDIA,4864,15:;" * len(places),
        "hami.io/vgpu-mig-allocations": json.dumps(instances),
    }
    return serving(inits, apps, name, on="n", annotations=annotations)


@pytest.mark.parametrize(
    ("old", "free"),
    [
        pytest.param([adopted("o", [100], [100], (6, 1), (6, 1))], 6, id="one instance"),
        pytest.param([adopted("o", [100], [100], (5, 2), (6, 1))], 5, id="overlapping"),
        pytest.param([adopted(n, [], [100], (6, 1)) for n in "xy"], 5, id="two pods on one"),
        pytest.param([adopted("o", [], [100, 100], (6, 1), (6, 1))], 0, id="forged"),
    ],
)
def test_adopted_pods_leave_the_rest_of_the_card_usable(old, free):
    scene = Scene(node("n", [mig_card("a")]), old, [pod(f"p-{i}", 1, 100) for i in range(7)])
    lost, carry_out = [], scene.carry_out

    def bind(decision):
        lost.extend(map(scene.ledger.plugin(GpuSharePlugin).lost_card, decision.placed))
        carry_out(decision)

    scene.carry_out = bind
    assert scene.run().running.get("p", 0) == free
    assert not any(lost)
