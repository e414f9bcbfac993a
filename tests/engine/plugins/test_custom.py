import pytest

from gangline.model.policy import Policy
from tests.support import workloads
from tests.support.build import GPU, gang, node, nodes, pod
from tests.support.policies import custom, with_policy
from tests.support.scene import ALL_IN_SLICES, Scene, nodes_of, plan

EAST, WEST = {"region": "east"}, {"region": "west"}
both_ledgers = pytest.mark.parametrize("limits", [None, ALL_IN_SLICES], ids=["live", "copy"])


def same_region(pod, node):
    wanted = pod.annotations.get("region") or pod.group.annotations.get("region")
    return wanted in (None, node.annotations.get("region")) or f"not in {wanted}"


def regions(**more):
    return with_policy(**{"annotations": ["region"], "filter": same_region} | more)


def two_regions():
    return [node("e", annotations=EAST), node("w", annotations=WEST)]


def annotated(manifests, annotations):
    group, *pods = manifests
    group["metadata"].setdefault("annotations", {}).update(annotations)
    return [group, *pods]


@both_ledgers
def test_pods_of_one_shape_do_not_share_a_verdict_if_a_policy_tells_them_apart(limits):
    scene = Scene(two_regions(), policy=regions(), limits=limits)
    for name, region in (("a", "north"), ("b", "west"), ("c", "east")):
        scene.apply(pod(name, gpus=1, annotations={"region": region})).run(1)
    assert scene.bound == {"b": "w", "c": "e"}
    assert scene.why("a") == (
        "RefusedByPolicy: no node fits: 2 nodes refused by policy site (not in north)"
    )
    assert not scene.engine.refusal(scene.info("a")).new_nodes_help


@both_ledgers
@pytest.mark.parametrize("edited", ["pod", "group", "node", "configuration"])
def test_an_edit_to_what_a_policy_reads_starts_a_refused_job(edited, limits):
    north = {"region": "north"}
    job = annotated(gang("a", 1, gpus=1), north)
    scene = Scene(two_regions(), job, policy=regions(), limits=limits).run()
    assert scene.bound == {}
    if edited == "pod":
        scene.apply(pod("a-0", gpus=1, group="a", annotations=WEST))
    elif edited == "group":
        scene.apply(annotated(job, WEST))
    elif edited == "node":
        scene.apply(node("w", annotations=north))
    else:
        scene.engine.configure(regions(filter=lambda _, n: n.annotations["region"] == "west"))
    assert scene.run(5).bound == {"a-0": "w"}


@both_ledgers
def test_nothing_is_evicted_from_a_node_that_a_policy_refuses(limits):
    running = [pod("cheap", gpus=8, on="e"), pod("dear", gpus=8, on="w", priority=5)]
    urgent = pod("urgent", gpus=8, priority=10, annotations=WEST)
    scene = Scene(two_regions(), running, urgent, policy=regions(), limits=limits).run()
    assert scene.victims == ["dear"]


def test_alike_pods_and_nodes_share_one_call_which_outlasts_other_changes():
    calls = []
    policy = regions(filter=lambda *views: calls.append(views) or same_region(*views))
    cluster = [nodes(20, "e", annotations=EAST), nodes(20, "w", annotations=WEST)]
    scene = Scene(cluster, annotated(gang("a", 8, gpus=8), WEST), policy=policy).run()
    scene.apply(node("w20", annotations=WEST), annotated(gang("b", 8, gpus=8), WEST)).run()
    assert {name[0] for name in scene.bound.values()} == {"w"}
    assert (len(scene.bound), len(calls)) == (16, 2)


def test_a_policy_sees_what_it_declares_and_nothing_else():
    seen = []
    first = custom(labels=["a"], annotations=["b"], filter=lambda *v: not seen.extend(v))
    second = custom("other", labels=["c"], annotations=["c"], score=lambda *_: 0)
    meta = {"labels": {"a": "1", "c": "3"}, "annotations": {"b": "2", "c": "4"}}
    waiting = pod("p", gpus=2, cpu="500m", task="worker", priority=7, **meta)
    plan(node("n", **meta), waiting, policy=Policy(custom=(first, second)))
    its_pod, its_node = seen
    for view in seen:
        assert (dict(view.labels), dict(view.annotations)) == ({"a": "1"}, {"b": "2"})
        with pytest.raises(LookupError, match="'c' is not in the policy's `labels`"):
            view.labels.get("c")
    assert (its_pod.queue, its_pod.priority, its_pod.task) == ("default", 7, "worker")
    assert (its_pod.requests["cpu"], its_pod.requests[GPU]) == (0.5, 2)
    assert its_node.allocatable["memory"] == 512 * 2**30


def test_a_workloads_gang_has_its_annotations():
    job = workloads.pytorch_job("a", 1, annotations=WEST)
    cluster = nodes(2, "e", annotations=EAST), nodes(2, "w", annotations=WEST)
    assert set(nodes_of(plan(cluster, job, policy=regions())).values()) == {"w0", "w1"}


def test_nothing_is_kept_without_a_policy():
    scene = Scene(two_regions(), pod("a", annotations=WEST)).run()
    assert scene.info("a").pod.marks is None
    assert [each.marks for each in scene.ledger.nodes.at if each] == [None, None]


@pytest.mark.parametrize(("weight", "chosen"), [(0, "e"), (5, "w")])
@pytest.mark.parametrize("size", [1, 2])
def test_a_score_outweighs_packing_by_its_weight(weight, chosen, size):
    def score(_, node):
        return 100 * (node.annotations["region"] == "west")

    policy = with_policy(annotations=["region"], score=score, weight=weight)
    old = pod("old", gpus=4, on="e"), pod("older", gpus=2, on="e")
    result = plan(two_regions(), old, gang("a", size, gpus=2 // size), policy=policy)
    assert set(nodes_of(result).values()) == {chosen}


def by_deadline():
    return with_policy(labels=["due"], order=lambda job: int(job.pod.labels["due"]))


def test_jobs_go_by_priority_then_by_the_policy_and_last_if_it_fails():
    scene = Scene(node("n"), pod("first", gpus=8, on="n", priority=9), policy=by_deadline())
    for name, due, more in (
        ("broken", "soon", {}),
        ("late", "3", {}),
        ("early", "2", {"namespace": "other"}),
        ("urgent", "4", {"priority": 1}),
    ):
        scene.apply(pod(name, gpus=8, labels={"due": due}, **more)).run(1)
    started = []
    for _ in range(4):
        started += scene.delete_pods(*scene.bound).run(1).bound
    assert started == ["urgent", "early", "late", "broken"]


@both_ledgers
@pytest.mark.parametrize(("due", "passes"), [("1", True), ("3", False)])
def test_only_an_earlier_job_takes_reserved_room(due, passes, limits):
    large = gang("large", 2, gpus=8, labels={"due": "2"})
    scene = Scene(nodes(2), pod("old", gpus=8, on="n0"), large, policy=by_deadline(), limits=limits)
    assert scene.run().run(600).info("large-0").job.reservation
    scene.apply(pod("small", gpus=1, labels={"due": due})).run(1)
    assert ("small" in scene.bound) is passes


def test_an_order_can_be_turned_on_and_off_while_jobs_wait():
    policy = by_deadline()
    waiting = [pod(name, gpus=8, labels={"due": due}) for name, due in ("a3", "b2", "c1")]
    scene = Scene(node("n"), pod("old", gpus=8, on="n"), waiting, policy=policy).run()
    scene.engine.configure(Policy())
    assert list(scene.run().delete_pods("old").run().bound) == ["a"]
    scene.engine.configure(policy)
    assert list(scene.run().delete_pods("a").run().bound) == ["c"]


@both_ledgers
def test_a_filter_that_raises_holds_up_only_its_pod_which_is_tried_again(limits):
    broken = {"a"}

    def fragile(pod, _):
        return 1 / (pod.labels["name"] not in broken) > 0

    pods = [pod(name, gpus=1, labels={"name": name}) for name in "ab"]
    policy = with_policy(labels=["name"], filter=fragile)
    scene = Scene(node("n"), pods, policy=policy, limits=limits).run()
    assert list(scene.bound) == ["b"]
    assert "1 node closed as policy site failed (ZeroDivisionError: division by" in scene.why("a")
    broken.clear()
    assert sorted(scene.run(61).bound) == ["a", "b"]


@pytest.mark.parametrize("hook", ["filter", "score", "order"])
def test_other_failures_hold_up_nothing(hook):
    policy = with_policy(ignorable=True, **{hook: lambda *_: None})
    assert nodes_of(plan(node("n"), gang("a", 1, gpus=1), policy=policy)) == {"a-0": "n"}
    (problem,) = policy.problems()
    assert problem.startswith(f"policy site: 1 call of {hook} failed")


def test_a_reason_for_each_node_makes_a_short_message():
    host = "kubernetes.io/hostname"
    policy = with_policy(labels=[host], filter=lambda _, node: node.labels[host])
    (pending,) = plan(nodes(9), pod("a"), policy=policy).pending
    assert pending.message.endswith("site (n2); 6 nodes refused otherwise by policy site")
