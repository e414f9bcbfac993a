"""Quota for each GPU model, and gangs that stay on one."""

import json
from collections import Counter

import pytest

from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from tests.support import cards, dra, interpod
from tests.support.build import GPU, gang, group, node, pod, queue
from tests.support.scene import ALL_IN_SLICES, Scene, plan

PRODUCT, GROUP = "nvidia.com/gpu.product", "volcano.sh/nodegroup-name"
ON_H100 = {"nodeSelector": {PRODUCT: "h100"}}
BY_HOST = {
    "topologyKey": "kubernetes.io/hostname",
    "maxSkew": 1,
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {},
}


def cluster(label=PRODUCT, **counts):
    return [node(f"{m}-{i}", labels={label: m}) for m, n in counts.items() for i in range(n)]


def team(name, resource=GPU, spec=None, **pools):
    """Each pool is given as {field: amount}."""
    quotas = {pool: {k: {resource: n} for k, n in given.items()} for pool, given in pools.items()}
    return queue(name, annotations={"gangline.io/pool-quotas": json.dumps(quotas)}, **spec or {})


def jobs(name, count, gpus=8, **options):
    return [pod(f"{name}-{i}", gpus=gpus, queue=name, **options) for i in range(count)]


def models(scene, prefix=""):
    return dict(Counter(on[:4] for name, on in scene.bound.items() if name.startswith(prefix)))


def settle(scene):
    while scene.run(5).reap():
        pass
    return scene


def test_a_cap_holds_in_each_pool_and_the_rest_is_open():
    scene = Scene(cluster(a100=2, h100=3), team("a", h100={"capability": 8}), jobs("a", 5)).run()
    assert models(scene) == {"a100": 2, "h100": 1}
    assert scene.engine.queues.allocated("a")[f"{GPU}@h100"] == 8000
    assert "outside a100 (its queue has quota there)" in scene.why("a-4")
    first = next(name for name, on in scene.bound.items() if on.startswith("h100"))
    assert models(scene.delete_pods(first).run()) == {"a100": 2, "h100": 1}


def test_volcanos_node_group_limits_are_caps():
    limits = {"volcano.sh/nodegroup-resource-limits": '{"h100": {"nvidia.com/gpu": "8", "cpu": 5}}'}
    work = jobs("a", 2), pod("cpu", cpu=6, queue="a")
    scene = Scene(cluster(GROUP, h100=2), queue("a", annotations=limits), work).run()
    assert models(scene) == {"h100": 1}
    assert "has 0 of its 8 nvidia.com/gpu in pool h100 left" in scene.why("a-1")
    assert "capped at 5 CPUs in pool h100" in scene.why("cpu")


@pytest.mark.parametrize("pool", ["a100", "h100"])
def test_a_pod_that_names_no_model_goes_where_its_queue_has_quota(pool):
    scene = Scene(cluster(a100=2, h100=2), team("a", **{pool: {"deserved": 16}}), jobs("a", 2))
    assert models(scene.run()) == {pool: 2}


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize("field", ["deserved", "guarantee"])
@pytest.mark.parametrize("pinned", [{}, ON_H100], ids=["any model", "h100"])
def test_a_queue_reclaims_in_the_pool_where_it_has_quota(field, pinned, limits):
    a = team("a", a100={"deserved": 8}, h100={"deserved": 8})
    scene = Scene(cluster(a100=2, h100=2), a, jobs("a", 4), limits=limits).run()
    settle(scene.apply(team("b", h100={field: 8}), jobs("b", 1, **pinned)))
    assert (models(scene, "a"), models(scene, "b")) == ({"a100": 2, "h100": 1}, {"h100": 1})


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "on the copy"])
@pytest.mark.parametrize("kept_out_by", ["anti-affinity", "a cap"])
@pytest.mark.parametrize(("cordoned", "model"), [(False, "h100"), (True, "a100")])
def test_a_job_that_has_reclaimed_in_a_pool_borrows_in_another_only_if_that_room_is_lost(
    cordoned, model, kept_out_by, limits
):
    def machine(name, **options):
        return node(f"{name}-0", labels={PRODUCT: name, "zone": "z"}, **options)

    shunned = pod("b-0", gpus=4, queue="b", on="h100-0", labels={"app": "b"})
    old = shunned, pod("b-1", gpus=4, queue="b", on="h100-0")
    capped, below = kept_out_by == "a cap", {"parent": "both"}
    new = jobs("a", 1, **{} if capped else interpod.apart(interpod.term("b", "zone")))
    queues = [team("a", spec=below, h100={"deserved": 8}), queue("b", **below)]
    queues.append(queue("both", capability={GPU: 12 if capped else 16}))
    scene = Scene(machine("a100"), machine("h100"), queues, old, new, limits=limits).run()
    assert scene.victims == ["b-0", "b-1"]
    scene.apply(machine("h100", unschedulable=cordoned)).delete(shunned).run(5)
    assert models(settle(scene), "a") == {model: 1}


def test_an_idle_guarantee_is_withheld_in_its_pool_alone():
    scene = Scene(
        cluster(a100=2, h100=2), team("b", h100={"guarantee": 8}), queue("a"), jobs("a", 4)
    )
    assert models(scene.run()) == {"a100": 2, "h100": 1}


def test_a_parents_pool_cap_holds_for_all_its_children():
    children = [queue(name, parent="t") for name in "ab"]
    work = jobs("a", 2, **ON_H100), jobs("b", 2, **ON_H100)
    scene = Scene(cluster(h100=4), team("t", h100={"capability": 16}), children, work)
    assert scene.run().running == {"a": 1, "b": 1}


def test_a_node_that_changes_its_pool_takes_its_pods_charge_along():
    scene = Scene(cluster(h100=2), team("a", h100={"capability": 8}), jobs("a", 2)).run()
    scene.apply(node(scene.bound["a-0"], labels={PRODUCT: "a100"}))
    assert len(scene.run().bound) == 2


def test_shares_and_claims_are_charged_to_their_pool():
    shared = [cards.node(f"{m}-0", 1, labels={PRODUCT: m}) for m in ("a100", "h100")]
    halves = [cards.pod(f"a-{i}", memory=8192, queue="a") for i in range(4)]
    scene = Scene(shared, team("a", h100={"capability": "500m"}), halves)
    assert models(scene.run()) == {"a100": 2, "h100": 1}
    hosts = [node(f"{m}-0", gpus=0, labels={PRODUCT: m}) for m in ("a100", "h100")]
    slices = [
        dra.device_slice(f"{m}-0", [dra.device(f"d{i}") for i in range(2)])
        for m in ("a100", "h100")
    ]
    users = [(dra.claim(f"c{i}"), pod(f"a-{i}", queue="a", **dra.using(f"c{i}"))) for i in range(4)]
    capped = team("a", "deviceclass/gpu", h100={"capability": 1})
    assert models(Scene(hosts, slices, dra.device_class(), capped, users).run()) == {
        "a100": 2,
        "h100": 1,
    }


@pytest.mark.parametrize(
    ("size", "busy", "policy", "expected"),
    [
        pytest.param(3, [], Policy(), {"h100": 3}, id="the model that holds it"),
        pytest.param(3, ["h100-0"], Policy(), {}, id="it waits rather than mix"),
        pytest.param(5, [], Policy(), {"a100": 2, "h100": 3}, id="too large for any one"),
        pytest.param(4, ["h100-0"], Policy(one_gpu_model=False), {"a100": 2, "h100": 2}, id="off"),
    ],
)
def test_a_gangs_alike_pods_stay_on_one_model(size, busy, policy, expected):
    held = [pod(f"x{on}", gpus=8, on=on) for on in busy]
    scene = Scene(cluster(a100=2, h100=3), held, gang("g", size, gpus=8), policy=policy).run()
    assert models(scene, "g") == expected
    assert expected or "its pods stay on one GPU model" in scene.why("g-0")


def test_a_gang_grows_and_is_mended_on_the_model_that_it_has():
    scene = Scene(cluster(a100=3, h100=2), gang("g", 4, minimum=2, gpus=8, on=["h100-0"])).run()
    assert models(scene) == {"h100": 2}


@pytest.mark.parametrize(
    ("size", "cordoned", "expected"),
    [
        pytest.param(2, True, {"a100": 1}, id="it waits while its own model is cordoned"),
        pytest.param(3, False, {"a100": 1, "h100": 2}, id="it mixes if no model could hold it"),
    ],
)
def test_a_gang_that_has_begun_on_one_model(size, cordoned, expected):
    first = node("a100-0", labels={PRODUCT: "a100"}, unschedulable=cordoned)
    scene = Scene(first, cluster(h100=2), gang("g", size, gpus=8, on=["a100-0"]))
    assert models(scene.run()) == expected


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["in its turn", "in slices"])
@pytest.mark.parametrize("wish", [{}, {"topologySpreadConstraints": [BY_HOST]}])
def test_room_held_on_two_models_is_given_up_once_one_model_can_hold_the_gang(limits, wish):
    urgent = gang("g", 2, gpus=8, priority=1, **wish)
    victim = pod("low", gpus=8, on="a100-0")
    scene = Scene(cluster(a100=1, h100=1), victim, urgent, limits=limits).run()
    assert scene.victims == ["low"]
    scene.apply(cluster(a100=2)).run(5).reap()
    assert models(scene.run(5)) == {"a100": 2}


def test_the_roles_of_a_gang_may_use_different_models():
    learners = gang("g", 2, minimum=4, gpus=8, **ON_H100)
    actors = [pod(f"g-actor{i}", gpus=4, cpu=40, group="g") for i in range(2)]
    assert models(Scene(cluster(a100=2, h100=2), learners, actors).run()) == {"a100": 2, "h100": 2}


def test_a_gang_spans_pools_up_to_the_cap_of_each():
    capped = team("a", a100={"capability": 8}, h100={"capability": 16})
    scene = Scene(cluster(a100=4, h100=4), capped, gang("g", 3, gpus=8, spec={"queue": "a"}))
    assert models(scene.run()) == {"a100": 1, "h100": 2}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "truncated"),
        ('{"h100": {"limit": {}}}', "unknown field `limit`"),
        ('{"h100": {"deserved": {"nvidia.com/gpu": "many"}}}', "h100.deserved"),
        ('{"": {}}', "not the value of a node label"),
    ],
)
def test_quotas_that_cannot_be_read_are_refused_by_name(text, problem):
    with pytest.raises(InvalidError, match=f"Queue q: .*pool-quotas.*{problem}"):
        plan(queue("q", annotations={"gangline.io/pool-quotas": text}))


@pytest.mark.parametrize(("group", "starts"), [("east", True), ("west", False)])
def test_unevictable_work_may_use_a_node_groups_quota_whatever_the_model(group, starts):
    queues = team("a", east={"deserved": 8}), team("b", a100={"deserved": 1}, west={"deserved": 1})
    protected = jobs("a", 1, annotations={"volcano.sh/preemptable": "false"})
    scene = Scene(node("n", labels={PRODUCT: "a100", GROUP: group}), queues, protected)
    assert bool(scene.run().bound) == starts


def test_a_gang_that_borrows_in_one_pool_goes_whole():
    a = team("a", a100={"deserved": 8}, h100={"deserved": 0})
    held = gang("a", 2, gpus=8, on=["a100-0", "h100-0"], spec={"queue": "a"})
    claimant = team("b", h100={"deserved": 8}), jobs("b", 1)
    assert Scene(cluster(a100=1, h100=1), a, held, claimant).run().victims == ["a-0", "a-1"]


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize("vetoed", [False, True], ids=["from the start", "once a veto is lifted"])
def test_the_roles_of_a_gang_reclaim_each_in_its_own_pool(vetoed, limits):
    borrowers = jobs("a", 4, annotations={"volcano.sh/preemptable": str(not vetoed).lower()})
    scene = Scene(cluster(a100=2, h100=2), queue("a"), borrowers, limits=limits).run()
    roles = [pod(f"b-{i}", gpus=8, group="b") for i in range(2)]
    roles.append(pod("b-judge", gpus=1, group="b", nodeSelector={PRODUCT: "a100"}))
    owed = team("b", h100={"deserved": 16}, a100={"deserved": 8}), group("b", 3, queue="b")
    settle(scene.apply(owed, roles))
    for name in scene.bound if vetoed else ():
        scene.update(scene.info(name), evictable=True)
    settle(scene)
    assert (models(scene, "a"), models(scene, "b")) == ({"a100": 1}, {"a100": 1, "h100": 2})


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
@pytest.mark.parametrize(
    ("models_differ", "east", "west", "size", "expected"),
    [
        (False, 16, 16, 4, {"east": 2, "west": 2}),
        (False, 8, 24, 4, {"east": 1, "west": 3}),
        (False, 16, 8, 4, {}),
        (True, 16, 16, 4, {}),  # one model could hold it, and there it is beyond quota
        (True, 24, 16, 5, {"east": 3, "west": 2}),
    ],
)
def test_alike_pods_reclaim_in_several_pools(models_differ, east, west, size, expected, limits):
    nodes = [
        node(f"{pool}-{i}", labels={GROUP: pool, PRODUCT: f"m-{pool}" if models_differ else "m"})
        for pool in ("east", "west")
        for i in range(4)
    ]
    scene = Scene(nodes, queue("a"), jobs("a", 8), limits=limits).run()
    owed = team("b", east={"deserved": east}, west={"deserved": west})
    settle(scene.apply(owed, gang("b", size, gpus=8, spec={"queue": "b"})))
    assert models(scene, "b") == expected
    assert sum(models(scene, "a").values()) == 8 - sum(expected.values())


@pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["at once", "in slices"])
def test_a_gang_waits_for_a_pod_that_leaves_one_model_rather_than_evict_on_another(limits):
    held = [pod(f"a-{i}", gpus=2, queue="a", on="h100-0") for i in range(4)]
    held += [pod("stays", gpus=4, queue="c", on="a100-0")]
    leaving = pod("leaving", gpus=4, queue="c", on="a100-0")
    queues = queue("a"), team("b", h100={"deserved": 8}), queue("c", reclaimable=False)
    scene = Scene(cluster(a100=1, h100=1), queues, held, leaving, limits=limits)
    scene.update(scene.info("leaving"), terminating=True)
    assert scene.apply(gang("g", 2, gpus=1, spec={"queue": "b"})).run().victims == []
    assert models(settle(scene), "g") == {"a100": 2}


@pytest.mark.parametrize(
    ("model", "starts"), [("h100", {"h100": 1}), ("a100", {}), ("", {"h100": 1})]
)
def test_work_that_cannot_be_evicted_borrows_no_model_that_no_queue_names(model, starts):
    options = {"annotations": {"volcano.sh/preemptable": "false"}}
    options |= {"nodeSelector": {PRODUCT: model}} if model else {}
    scene = Scene(cluster(a100=1, h100=1), team("a", h100={"deserved": 8}), jobs("a", 1, **options))
    assert models(scene.run()) == starts


def test_alike_pods_with_quota_in_two_pools_reclaim_once_a_veto_is_lifted():
    borrowers = jobs("a", 2, annotations={"volcano.sh/preemptable": "false"})
    scene = Scene(cluster(GROUP, west=1, east=1), queue("a"), borrowers).run()
    owed = team("b", west={"deserved": 8}, east={"deserved": 8})
    settle(scene.apply(owed, gang("b", 2, gpus=8, spec={"queue": "b"})))
    assert not models(scene, "b")
    for name in scene.bound:
        scene.update(scene.info(name), evictable=True)
    assert models(settle(scene), "b") == {"west": 1, "east": 1}


@pytest.mark.parametrize("each", [1, 2], ids=["for lack of nodes", "for lack of quota"])
def test_a_gang_that_must_mix_models_waits_for_the_quota_of_each(each):
    capped = team("a", a100={"capability": 8}, h100={"capability": 8})
    busy = pod("busy", gpus=8, queue="a", on="a100-0")
    scene = Scene(
        cluster(a100=each, h100=each), capped, busy, gang("g", 2, gpus=8, spec={"queue": "a"})
    )
    assert scene.run().why("g-0").startswith("QueueQuota")
    assert models(scene.delete(busy).run()) == {"a100": 1, "h100": 1}


@pytest.mark.parametrize(
    ("each", "minimum", "cpu_pods", "reason"),
    [(2, 3, 0, "NeverFits"), (1, 4, 2, "InsufficientResources")],
    ids=["too large for all its quota", "it may start with fewer of them"],
)
def test_a_gang_that_must_mix_models_is_not_told_to_wait_for_idle_quota(
    each, minimum, cpu_pods, reason
):
    queues = team("a", a100={"capability": 8}, h100={"capability": 8}), queue("b")
    members = [pod(f"g-{i}", gpus=8, group="g") for i in range(minimum)]
    members += [pod(f"g-cpu{i}", cpu=1, group="g") for i in range(cpu_pods)]
    job, busy = [group("g", minimum, queue="a"), members], jobs("b", 1, on="a100-0")
    assert (
        Scene(cluster(a100=each, h100=each), queues, busy, job).run().why("g-0").startswith(reason)
    )
