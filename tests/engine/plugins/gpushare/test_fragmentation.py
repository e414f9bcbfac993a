import random
from collections import Counter

import pytest

from tests.support import build
from tests.support.cards import card, node, pod
from tests.support.scene import Scene, nodes_of, plan

MODELS = ("A10", "T4", "L4")


def running(on, count, name="old", **amounts):
    return [pod(f"{name}-{on}-{i}", on=on, **amounts) for i in range(count)]


def test_a_share_leaves_the_gap_that_the_usual_pod_needs():
    # Best fit would take the card with 50% free, and leave 20% that nobody wants.
    held = [
        pod(f"old-{on}", percent=percent, on="n", holds=f"{on},NVIDIA,{percent * 100},0:;")
        for on, percent in (("a", 50), ("b", 20))
    ]
    elsewhere = [node("full", 4), running("full", 8, percent=50)]
    shared = node("n", [card("a", 10000), card("b", 10000)])
    (binding,) = plan(shared, held, elsewhere, pod("p", percent=30)).bindings
    assert binding.devices[0]["id"] == "b"


def test_a_whole_gpu_leaves_the_block_that_the_usual_pod_needs():
    nodes = [build.node("four", gpus=4), build.node("five", gpus=5), build.node("full")]
    assert nodes_of(plan(nodes, running("full", 2, gpus=4), pod("p"))) == {"p": "five"}


def test_a_pod_without_gpus_leaves_them_the_cpus_that_they_need():
    nodes = [build.node("lean", gpus=4, cpu=32), build.node("rich", gpus=4, cpu=64)]
    usual = [build.node("full"), running("full", 8, cpu=8)]
    assert nodes_of(plan(nodes, usual, build.pod("p", cpu=16))) == {"p": "rich"}


def test_a_pod_that_takes_any_model_spares_the_one_that_others_insist_on():
    nodes = [node(name, [card(name, type=f"NVIDIA {name}")]) for name in ("a10", "t4")]
    insisting = running("full", 1, annotations={"nvidia.com/use-gputype": "A10"})
    assert nodes_of(plan(nodes, node("full"), insisting, pod("p"))) == {"p": "t4"}


def of_model(name, model, cards=4, **options):
    listed = [card(f"{name}-{i}", type=f"NVIDIA {model}") for i in range(cards)]
    return node(name, listed, **options)


def naming(model):
    return {"annotations": {"nvidia.com/use-gputype": model}}


@pytest.mark.parametrize(("t4s", "a10s", "expected"), [(4, 32, "a10"), (32, 4, "t4")])
def test_of_two_models_in_equal_demand_a_pod_spares_the_rarer(t4s, a10s, expected):
    free = [of_model("t4", "T4"), of_model("a10", "A10")]
    busy = [of_model("old-t4", "T4", t4s), of_model("old-a10", "A10", a10s)]
    for each in busy:
        each["spec"] = {"taints": [{"key": "busy", "effect": "NoSchedule"}]}
    insisting = [running(f"old-{model}", 2, **naming(model)) for model in ("t4", "a10")]
    assert nodes_of(plan(free, busy, insisting, pod("p"))) == {"p": expected}


@pytest.mark.parametrize("seed", range(8))
def test_no_card_is_overbooked_and_a_restart_decides_the_same(seed):
    draw = random.Random(seed)
    nodes = [
        of_model(f"n{i}", draw.choice(MODELS), draw.choice((1, 2, 4)), cpu=draw.choice((16, 64)))
        for i in range(6)
    ]
    nodes.append(build.node("plain", gpus=2))
    scene, manifests = Scene(nodes), {}

    def arrival(name):
        shares = {"memory": draw.choice((2000, 7000, 11000)), "cores": draw.choice((0, 30, 100))}
        amounts = shares if draw.random() < 0.8 else {}
        amounts |= naming(draw.choice(MODELS)) if draw.random() < 0.3 else {}
        return pod(name, draw.choice((1, 1, 2)), cpu=draw.choice((1, 6)), **amounts)

    for i in range(60):
        manifests[f"p{i}"] = arrival(f"p{i}")
        scene.apply(manifests[f"p{i}"]).run()
        leaving = draw.sample(sorted(manifests), draw.random() < 0.5)
        for name in {*leaving, *(set(manifests) - set(scene.bound))}:
            scene.delete(manifests.pop(name))
        used = Counter()
        for info in scene.ledger.pods.values():
            for device in (one for grant in info.booking.grants for one in grant.devices()):
                used[device["id"], 16384] += device["memoryMiB"]
                used[device["id"], 100] += device["cores"]
        assert all(amount <= most for (_, most), amount in used.items())

    restarted = Scene()
    for info in reversed(scene.ledger.pods.values()):
        restarted.engine.put_pod(info.pod)
    restarted.apply(reversed(nodes))
    for i in range(5):
        probe = arrival(f"probe{i}")
        probe["metadata"]["uid"] = f"probe{i}"
        one, other = (s.apply(probe).run().info(f"probe{i}").pod for s in (scene, restarted))
        assert (one.node, one.grants) == (other.node, other.grants)

    for uid in list(scene.ledger.pods):
        scene.engine.remove_pod(uid)
    assert scene.engine.queues.allocated("default") == {}
    whole = [pod(f"w{i}") for i in range(scene.engine.queues.capacity[build.GPU] // 1000)]
    assert len(scene.apply(whole).run().bound) == len(whole)
