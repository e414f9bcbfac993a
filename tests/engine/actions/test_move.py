"""Pods are moved for a job only if that starts it, and every one of them gets other room."""

import itertools

import pytest
from msgspec.structs import replace

from gangline.engine import HeldRoom
from gangline.formats import wire
from gangline.model.policy import Policy, ResourceScore
from tests.engine.placement.test_pools import PRODUCT, team
from tests.support import cards, dra, storage
from tests.support.build import (
    GPU,
    budget,
    gang,
    group,
    hypernode,
    node,
    nodes,
    pod,
    queue,
    window,
)
from tests.support.moves import MOVABLE, defragmenting, movable, movable_gang, small
from tests.support.scene import ALL_IN_SLICES, START, Scene, evicted, nodes_of, plan

BIG = pod("big", gpus=8)
HOST = "kubernetes.io/hostname"
RACKS = [hypernode("r0", 1, nodes=["n0", "n1"]), hypernode("r1", 1, nodes=["n2", "n3"])]
IN_A_RACK = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}
OFF = {"gangline.io/defragment": "false"}
HOURLY = {"gangline.io/checkpoint-interval": "1h"}
both_ways = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])


def fixed(on, gpus=1, **options):
    return pod(f"fixed-{on}", gpus=gpus, on=on, **options)


def aged(manifest, minutes):
    return manifest | {
        "status": {"phase": "Running", "startTime": wire.timestamp(START - 60 * minutes)}
    }


def apart_from(app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": HOST}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def moves_of(result):
    return {move.pod.partition("/")[2]: move.to for move in result.moves}


def held(scene):
    places = scene.engine.upkeep(HeldRoom).places.values()
    return {name: place.node for each in places for name, place in each.items()}


def case(name, manifests, moves, policy=None):
    return pytest.param(manifests, moves, policy or defragmenting(), id=name)


def two(*more, **options):
    """`a` keeps `big` off n0, and could go to n1."""
    return [nodes(2), small("a", "n0", **options), fixed("n1"), BIG, *more]


CASES = [
    case("one pod in the way", two(), {"a": "n1"}),
    case("off by default", two(), {}, Policy()),
    case("not marked", two(annotations={MOVABLE: "false"}), {}),
    case(
        "no controller",
        [nodes(2), fixed("n0", annotations={MOVABLE: "true"}), fixed("n1"), BIG],
        {},
    ),
    case("not preemptable", two(annotations={"volcano.sh/preemptable": "false"}), {}),
    case(
        "a budget is spent", two(budget("b", {"app": "a"}, minAvailable=1), labels={"app": "a"}), {}
    ),
    case(
        "minimum run time",
        [nodes(2), aged(small("a", "n0"), 5), fixed("n1"), BIG],
        {},
        defragmenting({"min_run_seconds": 600}),
    ),
    case("its group is missing", two(group="g"), {}),
    case("its group is sound", two(group("g", 1), group="g"), {"a": "n1"}),
    case("its queue is closed", two(queue("q") | {"status": {"state": "Closed"}}, queue="q"), {}),
    case("its queue opts out", two(queue("q", annotations=OFF), queue="q"), {}),
    case("its queue is not reclaimable", two(queue("q", reclaimable=False), queue="q"), {}),
    case("another queue's pod", two(queue("q"), queue="q"), {"a": "n1"}),
    case(
        "the job's queue opts out",
        two(queue("default", annotations=OFF), queue("q"), queue="q"),
        {},
    ),
    case(
        "a queue opts in",
        two(queue("default", annotations={"gangline.io/defragment": "true"})),
        {"a": "n1"},
        Policy(),
    ),
    case(
        "a job that never preempts", [*two()[:3], pod("big", gpus=8, preemptionPolicy="Never")], {}
    ),
    case("the job lacks quota", two(queue("default", capability={GPU: "9"})), {}),
    case("quota is just enough", two(queue("default", capability={GPU: "10"})), {"a": "n1"}),
    case("too few cards are free", [nodes(2), small("a", "n0"), fixed("n1", 8), BIG], {}),
    case(
        "a job with no cards",
        [nodes(2), small("a", "n0", cpu=1), fixed("n1", cpu=1), pod("big", cpu=64)],
        {},
    ),
    case(
        "no hole is large enough",
        [nodes(3), small("a", "n0", 4), fixed("n1", 6), fixed("n2", 6), BIG],
        {},
    ),
    case(
        "only one of two has room",
        [
            nodes(4),
            small("a", "n0", 2),
            small("b", "n0", 2),
            fixed("n1", 6),
            fixed("n2", 7),
            fixed("n3", 7),
            BIG,
        ],
        {},
    ),
    case(
        "the fewest cards",
        [nodes(3), small("a", "n0", 2), small("b", "n1"), fixed("n2", 5), BIG],
        {"b": "n2"},
    ),
    case(
        "the least unsaved work",
        [
            nodes(3),
            aged(small("a", "n0"), 600),
            aged(small("b", "n1", 2, annotations=HOURLY), 601),
            fixed("n2", 5),
            BIG,
        ],
        {"b": "n2"},
    ),
    case(
        "too much unsaved work",
        [nodes(2), aged(small("a", "n0"), 20), fixed("n1"), BIG],
        {},
        defragmenting(max_lost_seconds=600),
    ),
    case(
        "a service loses nothing",
        [
            nodes(2),
            aged(movable(pod("a", gpus=1, on="n0"), kind="ReplicaSet"), 20),
            fixed("n1"),
            BIG,
        ],
        {"a": "n1"},
        defragmenting(max_lost_seconds=600),
    ),
    case(
        "more pods than the rate allows", two(small("b", "n0")), {}, defragmenting(pods_per_hour=1)
    ),
    case(
        "a dearer pod if the cheapest is pinned",
        [
            nodes(3),
            small("a", "n0", nodeSelector={HOST: "n0"}),
            small("b", "n1", 2),
            fixed("n2", 6),
            BIG,
        ],
        {"b": "n2"},
    ),
    case(
        "a taint",
        [
            node("n0"),
            node("n1", taints=[{"key": "t", "effect": "NoSchedule"}]),
            small("a", "n0"),
            BIG,
        ],
        {},
    ),
    case(
        "anti-affinity",
        [
            nodes(3),
            small("a", "n0", affinity=apart_from("x")),
            fixed("n1", 7, labels={"app": "x"}),
            fixed("n2"),
            BIG,
        ],
        {"a": "n2"},
    ),
    case("a window", two(window("w", START + 3600, START + 7200, "n1")), {}),
    case(
        "a local volume", two(storage.bound("data", on="n0"), volumes=storage.mounting("data")), {}
    ),
    case(
        "a volume that another node can reach",
        two(storage.bound("data", mode="ReadWriteOncePod"), volumes=storage.mounting("data")),
        {"a": "n1"},
    ),
    case(
        "a gang moves whole",
        [nodes(3), movable_gang("g", ["n0", "n1"], gpus=2), fixed("n1", 4), fixed("n2", 7), BIG],
        {"g-0": "n1", "g-1": "n1"},
    ),
    case(
        "a gang with an unmarked member",
        [
            nodes(2),
            movable_gang("g", ["n0", "n1"], gpus=1)[:2],
            pod("g-1", gpus=1, on="n1", group="g"),
            BIG,
        ],
        {},
    ),
    case(
        "a spare member moves alone",
        [nodes(2), movable_gang("g", ["n0", "n1"], gpus=2, minimum=1), fixed("n1"), BIG],
        {"g-0": "n1"},
    ),
    case(
        "a gang stays in one rack",
        [
            nodes(4),
            RACKS,
            movable_gang("g", ["n0", "n1"], gpus=4, spec=IN_A_RACK),
            fixed("n1", 4),
            fixed("n2", 4),
            fixed("n3", 8),
            BIG,
        ],
        {},
    ),
    case(
        "a rack is cleared",
        [nodes(4), RACKS, small("a", "n0"), fixed("n2", 7), gang("big", 2, gpus=8, spec=IN_A_RACK)],
        {"a": "n2"},
    ),
    case(
        "moving comes before preempting",
        [nodes(2), small("a", "n0", 2), fixed("n1"), pod("big", gpus=8, priority=9)],
        {"a": "n1"},
    ),
]


@pytest.mark.parametrize(("manifests", "moves", "policy"), CASES)
def test_what_moves(manifests, moves, policy):
    result = plan(manifests, policy=policy)
    assert (moves_of(result), evicted(result)) == (moves, sorted(moves))
    assert bool(nodes_of(result)) == bool(moves)


@pytest.mark.parametrize(("manifests", "moves", "policy"), [c for c in CASES if c.values[1]])
def test_a_search_in_the_background_finds_the_same(manifests, moves, policy):
    scene = Scene(manifests, policy=policy, limits=ALL_IN_SLICES).run()
    assert (held(scene), scene.victims) == (moves, sorted(moves))


@pytest.mark.parametrize(("in_pool", "moves"), [(0, {}), (1, {"a": "n1"})])
def test_a_successor_needs_quota_in_its_new_pool(in_pool, moves):
    machines = [node("n0", labels={PRODUCT: "h100"}), node("n1", labels={PRODUCT: "a100"})]
    quota = team("q", h100={"capability": 8}, a100={"capability": in_pool})
    result = plan(
        machines, quota, small("a", "n0", queue="q"), fixed("n1"), BIG, policy=defragmenting()
    )
    assert moves_of(result) == moves


@both_ways
@pytest.mark.parametrize(("other", "moves"), [(8000, {"a": "n1"}), (9000, {})])
def test_a_share_moves_to_a_card_with_room(other, moves, limits):
    sharer = movable(cards.pod("a", 1, 8000, on="n0", holds="n0-0,NVIDIA,8000,0:;"))
    stays = cards.pod("b", 1, other, on="n1", holds=f"n1-0,NVIDIA,{other},0:;")
    machines = cards.node("n0"), cards.node("n1")
    scene = Scene(machines, sharer, stays, cards.pod("big"), policy=defragmenting(), limits=limits)
    assert held(scene.run()) == moves
    scene.reap()
    scene.apply(cards.pod("thief", 1, 8000)).run()
    assert ("big" in scene.bound, "thief" in scene.bound) == (bool(moves), not moves)


def test_a_pod_with_a_claim_gets_other_devices():
    def holder(name, on):
        claim = dra.allocated(dra.claim(name), on, "d0", pods=[(name, f"uid-{name}")])
        claim["metadata"]["ownerReferences"] = [
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "name": name,
                "uid": f"uid-{name}",
                "controller": True,
            }
        ]
        user = pod(name, on=on, **dra.using(name))
        user["metadata"]["uid"] = f"uid-{name}"
        return [claim, movable(user) if name == "a" else user]

    slices = [dra.device_slice(on, [dra.device("d0"), dra.device("d1")]) for on in ("n0", "n1")]
    big = dra.claim("big", dra.ask(count=2)), pod("big", priority=1, **dra.using("big"))
    late = dra.claim("late"), pod("late", **dra.using("late"))
    cluster = nodes(2, gpus=0), dra.device_class(), slices, holder("a", "n0"), holder("b", "n1")
    result = plan(cluster, big, late, policy=defragmenting())
    assert (moves_of(result), nodes_of(result)) == ({"a": "n1"}, {"big": "n0"})


def test_many_cheap_pods_that_cannot_move_do_not_hide_those_that_can():
    pinned = [small(f"p{i}", f"n{i}", nodeSelector={HOST: f"n{i}"}) for i in range(20)]
    free = [small(f"m{i}", f"n{i}", 2) for i in range(20, 24)]
    result = plan(nodes(24), pinned, free, gang("big", 4, gpus=8), policy=defragmenting())
    assert sorted(moves_of(result)) == ["m20", "m21", "m22", "m23"]


def moving(*more, policy=None, limits=None, **options):
    """`a` is on its way from n0 to the last free card of n1."""
    cluster = nodes(2), small("a", "n0", **options), fixed("n1", 7), BIG, more
    scene = Scene(cluster, policy=policy or defragmenting(), limits=limits).run()
    assert held(scene) == {"a": "n1"}
    return scene


@both_ways
def test_the_successor_gets_the_room_and_nobody_else(limits):
    scene = moving(limits=limits).apply(pod("thief", gpus=1)).run(1)
    scene.reap()
    scene.run(1).apply(small("a-2", None)).run(1)
    assert scene.bound == {"fixed-n1": "n1", "big": "n0", "a-2": "n1"}
    assert not held(scene)


@both_ways
def test_an_early_successor_waits_for_its_quota_and_evicts_nobody(limits):
    scene = moving(queue("default", capability={GPU: "16"}), limits=limits, priority=9)
    scene.apply(small("a-2", None, priority=9)).run(1)
    assert "room is held for it" in scene.why("a-2")
    scene.reap()
    assert scene.run(1).bound == {"fixed-n1": "n1", "big": "n0", "a-2": "n1"}
    assert scene.victims == ["a"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("early", [False, True], ids=["after the old pods", "before them"])
def test_successors_of_several_sizes_each_take_their_own_place(order, early):
    def members(run, on, order):
        sizes = [1, 1, 2]
        return [small(f"g-{run}{i}", on, sizes[i], group="g") for i in order]

    running = group("g", 2), members("old", "n0", range(3)), fixed("n1", 6), fixed("n2", 6)
    policy = replace(defragmenting(), resource_scores=(ResourceScore(5, spread={GPU: 1}),))
    scene = Scene(nodes(3), running, BIG, policy=policy).run()
    assert len(scene.victims) == 3
    if not early:
        scene.reap()
    for successor in members("new", None, order):
        scene.apply(successor).run(1)
    scene.reap()
    assert scene.run(1).running == {"fixed": 2, "big": 1, "g": 3}


def test_held_room_that_is_taken_costs_no_disruption_budget():
    scene = Scene(nodes(2), small("a", "n0"), fixed("n1"), BIG, policy=defragmenting()).run()
    scene.reap()
    scene.run().apply(budget("all", {}) | {"status": {"disruptionsAllowed": 1}})
    assert "first" in scene.apply(pod("first", gpus=7, priority=9)).run().run(5).bound
    assert scene.apply(pod("second", gpus=8, priority=9)).run().victims == ["a", "big"]


def test_a_reservation_does_not_keep_the_successor_from_its_room():
    scene = moving(policy=replace(defragmenting(), reserve_after_seconds=0))
    scene.reap()
    scene.run(1).apply(
        pod("next", gpus=8, priority=1, preemptionPolicy="Never", nodeSelector={HOST: "n1"})
    )
    assert "reserved" in scene.run(1).why("next")
    assert scene.apply(small("a-2", None)).run(1).bound["a-2"] == "n1"


def test_the_hold_ends_if_no_successor_comes():
    scene = moving().apply(pod("other", gpus=1))
    scene.reap()
    assert "other" not in scene.run(300).bound
    assert scene.run(31).bound["other"] == "n1"


def test_a_refused_eviction_ends_the_hold_and_spends_no_rate():
    scene = Scene(two(), policy=defragmenting(pods_per_hour=1))
    (victim,) = scene.engine.decide(START).victims
    scene.engine.reprieve(victim, START + 30)
    assert not held(scene.run(1))
    assert held(scene.run(30)) == {"a": "n1"}


@pytest.mark.parametrize("bind_fails", [False, True])
def test_a_successor_is_not_moved_again_at_once(bind_fails):
    scene = Scene(
        nodes(3),
        small("a", "n0"),
        fixed("n2", 8),
        pod("b", gpus=7, on="n1"),
        BIG,
        policy=defragmenting(),
    ).run()
    scene.reap()
    scene.run().apply(small("a-2", None))
    if bind_fails:
        (successor,) = scene.engine.decide(scene.now).placed
        scene.engine.release(successor)
    scene.run(1).delete_pods("b", "big")
    scene.apply(fixed("n0"), pod("again", gpus=8)).run(3000)
    assert scene.victims == ["a"]
    assert scene.run(700).victims == ["a", "a-2"]


def test_the_rate_limit_spreads_moves_out():
    cluster = (
        nodes(3),
        small("a", "n0"),
        small("b", "n1"),
        fixed("n2", 6),
        BIG,
        pod("big-2", gpus=8),
    )
    scene = Scene(cluster, policy=defragmenting(pods_per_hour=1)).run()
    assert len(scene.run(3599).victims) == 1
    assert len(scene.run(2).victims) == 2


def test_a_move_waits_for_the_next_checkpoint():
    cluster = nodes(2), aged(small("a", "n0", annotations=HOURLY), 50), fixed("n1"), BIG
    scene = Scene(cluster, policy=replace(defragmenting(max_lost_seconds=60), reservations=0))
    assert not scene.run().run(599).victims
    assert scene.run(2).victims == ["a"]


@pytest.mark.parametrize("change", ["a hole opens", "the pod is marked"])
def test_a_change_that_allows_a_move_wakes_the_job(change):
    marked = change == "a hole opens"
    a = small("a", "n0", annotations={MOVABLE: str(marked)})
    scene = Scene(
        nodes(2),
        a,
        fixed("n1", 7),
        [pod("b", gpus=1, on="n1")] * marked,
        BIG,
        policy=defragmenting(),
    ).run()
    assert not scene.run(5).victims
    scene.delete_pods("b") if marked else scene.apply(small("a", "n0"))
    assert scene.run(5).victims == ["a"]
