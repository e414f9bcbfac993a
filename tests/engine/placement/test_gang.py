import itertools
import random
import re

import pytest

from gangline.engine.placement import search
from tests.support.build import (
    coscheduled,
    flatten,
    gang,
    group,
    node,
    nodes,
    pod,
    priority_class,
    queue,
)
from tests.support.scene import Scene, nodes_of, plan, reasons_of


def tasks(minimum, task_minimums, **sizes):
    pods = [
        pod(f"{task}-{i}", gpus=gpus, group="g", task=task)
        for task, (count, gpus) in sizes.items()
        for i in range(count)
    ]
    return [group("g", minimum, minTaskMember=task_minimums), *pods]


@pytest.mark.parametrize(
    ("job", "bound", "reason"),
    [
        pytest.param(gang("g", 2, gpus=4), 2, None, id="a gang that fits binds whole"),
        pytest.param(gang("g", 3, gpus=4), 0, "NeverFits", id="one pod short binds nothing"),
        pytest.param(
            gang("g", 3, gpus=4, minimum=2),
            2,
            "InsufficientResources",
            id="an elastic gang binds what fits",
        ),
        pytest.param(gang("g", 2, gpus=4, minimum=0), 2, None, id="a minimum of zero is one"),
        pytest.param(
            gang("g", 1, gpus=4, minimum=2), 0, "GangIncomplete", id="it waits for its pods"
        ),
        pytest.param(gang("g", 2, gpus=4)[1:], 0, "GroupMissing", id="and for its group"),
        pytest.param(
            [
                *gang("g", 1, gpus=1, minimum=2),
                pod("g-1", group="g", schedulingGates=[{"name": "a/b"}]),
            ],
            0,
            "SchedulingGated",
            id="a gated member holds all",
        ),
        pytest.param(
            tasks(2, {"ps": 1}, worker=(2, 4), ps=(1, 9)),
            0,
            "NeverFits",
            id="a task's minimum must be met",
        ),
        pytest.param(
            tasks(2, {"ps": 3}, worker=(2, 4)), 2, None, id="unless the minimums exceed minMember"
        ),
        pytest.param(coscheduled("g", 2, 2), 2, None, id="a coscheduling gang binds whole"),
        pytest.param(coscheduled("g", 3, 3), 0, "NeverFits", id="or not at all"),
        pytest.param(
            coscheduled("g", 2, 2, spec={"minResources": {"cpu": "65"}}),
            0,
            "InsufficientResources",
            id="its minResources must be free",
        ),
    ],
)
def test_gang_on_one_node(job, bound, reason):
    result = plan(node("n"), job)
    assert len(result.bindings) == bound
    assert set(reasons_of(result).values()) == ({reason} if reason else set())


def test_task_minimums_come_before_extra_pods():
    result = plan(node("n"), tasks(2, {"ps": 1, "worker": 1}, worker=(4, 2), ps=(1, 4)))
    assert sorted(nodes_of(result)) == ["ps-0", "worker-0", "worker-1"]


def test_interleaved_gangs_never_split_the_cluster():
    first, second = gang("a", 4, gpus=8), gang("b", 4, gpus=8)
    scene = Scene(nodes(4))
    for pair in zip(first, second, strict=True):
        scene.apply(pair).run()
    assert scene.running == {"a": 4}
    assert scene.why("b-0").startswith(
        "InsufficientResources: the gang needs 4 pods together and 0 fit"
    )
    assert scene.delete(first).run().running == {"b": 4}


def test_priority_comes_from_the_groups_class_even_a_late_one():
    scene = Scene(gang("a", 1, gpus=8), gang("b", 1, gpus=8, spec={"priorityClassName": "high"}))
    assert scene.run().apply(priority_class("high", 10), node("n")).run().running == {"b": 1}


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_mixed_sizes_are_placed_in_every_order(order):
    objects = [
        node("a", cpu=53),
        node("b", cpu=31),
        pod("small", cpu=30, group="g"),
        pod("large", cpu=50, group="g"),
    ]
    scene = Scene(group("g", 2), [objects[i] for i in order]).run()
    assert scene.bound == {"small": "b", "large": "a"}


def test_a_gang_that_lost_a_member_has_first_call_on_the_node():
    scene = Scene(nodes(4), pod("lone", gpus=8, schedulingGates=[{"name": "a/b"}]))
    scene.run(10).apply(gang("g", 4, gpus=8)).run()
    lost = scene.bound["g-0"]
    scene.apply(node(lost, unschedulable=True)).delete_pods("g-0")
    scene.apply(pod("g-0", gpus=8, group="g"), pod("lone", gpus=8)).run()
    assert scene.apply(node(lost)).run().running == {"g": 4}


def test_groups_left_behind_hold_nothing():
    scene = Scene(node("n", cpu=8))
    for i in range(20):
        job = gang(f"j{i}", 1, cpu=1, spec={"minResources": {"cpu": "1"}})
        assert scene.apply(job).run().running == {f"j{i}": 1}
        scene.delete(job[1:]).run()
    assert scene.engine.queues.allocated("default") == {}


def test_a_gang_that_cannot_fit_blocks_nobody():
    scene = Scene(node("a"), node("b", gpus=1), gang("g", 10, gpus=1)).run().run(3600)
    assert scene.apply(pod("lone", gpus=1)).run().running == {"lone": 1}
    assert "even when empty its nodes hold only 9" in scene.why("g-0")
    assert not scene.ledger.nominations


def test_a_freed_node_wakes_only_the_first_of_many_alike():
    scene = Scene(node("n"), [pod(f"p-{i}", gpus=8) for i in range(200)]).run()
    scene.decisions = 0
    scene.delete_pods(*scene.bound).run()
    assert scene.running == {"p": 1}
    assert scene.decisions <= 3


def test_freed_room_that_is_too_small_wakes_nobody():
    scene = Scene(node("n"), pod("a", gpus=1, on="n"), pod("b", gpus=1, on="n"))
    scene.apply([pod(f"p-{i}", gpus=8, cpu=i + 1) for i in range(20)]).run()
    scene.decisions = 0
    assert scene.delete_pods("a").run().decisions == 0


def test_jobs_that_can_never_fit_sleep_until_a_large_enough_node_comes():
    scene = Scene(node("n"), [pod(f"p-{i}", gpus=9, cpu=i + 1) for i in range(20)]).run()
    scene.decisions = 0
    for i in range(3):
        scene.apply(node(f"small-{i}")).run(1)
    assert scene.decisions == 20, "their messages count the nodes again, once"
    assert scene.run(3600).run(3600).decisions == 40, "and once more for those that came since"
    assert scene.apply(node("n", labels={"a": "b"})).run(3600).decisions == 40
    assert scene.apply(node("large", gpus=16)).run().running == {"p": 1}


@pytest.mark.parametrize(
    ("sizes", "cordoned", "why"),
    [
        ((4, 8, 8), 0, "NeverFits: .* have 16 nvidia.com/gpu, and its pods need 20 nvidia.com/gpu"),
        ((0, 5, 5, 6), 0, "NeverFits: .* need 16 nvidia.com/gpu in pieces that do not fit them"),
        ((4, 8, 8), 1, r"NodesDraining: .* 1 more node draining \(cordoned\)"),
        ((8, 8, 8), 1, r"NodesDraining: .* only 2 like p0; 1 more node draining \(cordoned\)"),
        ((8, 8, 8, 8), 1, r"NeverFits: .* only 2 like p0; 1 more node draining \(cordoned\)"),
    ],
)
def test_a_gang_larger_than_its_nodes_is_told_so(sizes, cordoned, why):
    pods = [pod(f"p{i}", gpus=gpus, group="g") for i, gpus in enumerate(sizes)]
    cluster = [nodes(2), nodes(cordoned, "c", unschedulable=True)]
    assert re.fullmatch(why, Scene(cluster, group("g", len(pods)), pods).run().why("p0"))


def test_a_mixed_gang_that_can_never_fit_does_not_block_a_fifo_queue():
    head = [group("a", 3), [pod(f"a-{i}", gpus=8, cpu=1 + i % 2, group="a") for i in range(3)]]
    scene = Scene(nodes(2), queue("default", dequeueStrategy="fifo"), head, pod("b", gpus=8))
    assert scene.run().running == {"b": 1}
    assert scene.apply(nodes(4)).run().running == {"a": 3, "b": 1}


def test_running_out_of_steps_is_not_called_cannot_fit(monkeypatch):
    monkeypatch.setattr(search, "_BACKTRACK_PODS", 0)
    pods = [pod(f"p{i}", gpus=gpus, group="g") for i, gpus in enumerate((2, 7, 7))]
    assert set(reasons_of(plan(nodes(2), group("g", 3), pods)).values()) == {"PlacementNotFound"}


def test_a_failure_in_one_decision_rolls_back_and_spares_the_rest(monkeypatch):
    scene = Scene(nodes(2), gang("a", 2, gpus=4), pod("b", gpus=8))
    fill = search.fill

    def fail_after_booking(pod_sets, *args):
        fill(pod_sets, *args)
        monkeypatch.undo()
        raise RuntimeError

    monkeypatch.setattr(search, "fill", fail_after_booking)
    with pytest.raises(RuntimeError):
        scene.run()
    assert scene.run().bound == {"b": "n0"}
    assert scene.why("a-0").startswith("InternalError")
    assert scene.run(61).running == {"a": 2, "b": 1}


def most_that_fit(room, pods):
    """By trying every node, and none, for every pod."""
    if not pods:
        return 0
    (gpus, cpu, zone), *rest = pods
    best = most_that_fit(room, rest)
    for i, (has_gpus, has_cpu, has_zone) in enumerate(room):
        if best < len(pods) and gpus <= has_gpus and cpu <= has_cpu and zone in (None, has_zone):
            left = [*room[:i], (has_gpus - gpus, has_cpu - cpu, has_zone), *room[i + 1 :]]
            best = max(best, 1 + most_that_fit(left, rest))
    return best


@pytest.mark.parametrize("seed", range(8))
def test_a_gang_is_placed_whenever_brute_force_can(seed):
    rng = random.Random(seed)
    answers = set()
    for _ in range(60):
        room = [
            (rng.randint(2, 8), rng.randint(4, 16), rng.choice("ab"))
            for _ in range(rng.randint(1, 4))
        ]
        kinds = [
            (rng.randint(0, 5), rng.randint(1, 8), rng.choice([None, None, "a", "b"]))
            for _ in range(4)
        ]
        pods = [rng.choice(kinds) for _ in range(rng.randint(1, 6))]
        minimum = rng.choice([len(pods), rng.randint(1, len(pods))])
        manifests = list(
            flatten(
                [
                    group("g", minimum),
                    [
                        node(f"n{i}", gpus=g, cpu=c, labels={"zone": z})
                        for i, (g, c, z) in enumerate(room)
                    ],
                    [
                        pod(
                            f"p{i}", gpus=g, cpu=c, group="g", nodeSelector={"zone": z} if z else {}
                        )
                        for i, (g, c, z) in enumerate(pods)
                    ],
                ]
            )
        )
        rng.shuffle(manifests)
        scene = Scene(manifests).run()
        fits = most_that_fit(room, pods) >= minimum
        answers.add(fits)
        assert len(scene.bound) >= minimum if fits else not scene.bound, (room, pods, minimum)
        assert all(column.min() >= 0 for column in scene.ledger.free.values())
    assert answers == {True, False}


def test_a_hard_topology_on_a_cluster_with_no_domains_says_what_is_missing():
    job = gang("g", 2, gpus=1, spec={"networkTopology": {"highestTierAllowed": 2}})
    assert Scene(nodes(2), job).run().why("g-0") == (
        "NetworkTopology: the gang needs room for 2 pods in one network domain; "
        "no HyperNode or topology label covers a node"
    )


@pytest.mark.parametrize(("size", "gpus"), [(2, 8), (3, 8), (1, 9)])
def test_jobs_that_share_a_verdict_each_read_of_their_own_pods(size, gpus):
    jobs = [gang(name, size, gpus=gpus) for name in ("one", "two")]
    result = plan(nodes(2), pod("old", gpus=1, on="n0"), jobs)
    named = {(p.job, *re.findall(r"(one|two)-\d", p.message)) for p in result.pending}
    assert named == {("default/one", "one"), ("default/two", "two")}
